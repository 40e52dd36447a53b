"""The base class for a kind of model: its files, its questions and its right answers."""

import os


class Model:
    """A subclass draws its features in `__init__`, and is listed in `scenario.MODELS`."""

    # A few words by which failures are grouped.
    kind = ""
    versions = (1,)
    # The models that this one calls.
    steps = ()
    is_decoupled = False
    is_stateful = False
    is_python = False
    is_remote = False
    # Whether the model's files have editions, which give different answers.
    has_editions = True
    # The most places that one call can take in any queue.
    weight = 1

    def __init__(self, dice, site):
        self.site = site
        self.name = f"{site.name}_{type(self).__name__.lower()}{len(site.models)}"
        self.config = ""

    @classmethod
    def fits(cls, site):
        """Returns whether the site has the models from which such a model is made."""
        return True

    def write(self, deployment):
        folder = self.folder(deployment)
        for version in self.versions:
            (folder / str(version)).mkdir(parents=True)
        if self.config:
            (folder / "config.pbtxt").write_text(self.config)
        if self.has_editions:
            self.write_edition(deployment, 0)

    def write_edition(self, deployment, edition):
        """Replaces each version's file atomically. The edition None is a file that cannot load."""
        for version in self.versions:
            name, content = self.file(deployment, version, edition or 0)
            draft = deployment.folder / "draft"
            draft.write_bytes(b"(broken" if edition is None else content)
            os.replace(draft, self.folder(deployment) / str(version) / name)

    def file(self, deployment, version, edition):
        """Returns the name and the bytes of the file that an edition changes."""
        raise NotImplementedError

    def question(self, dice):
        raise NotImplementedError

    def read(self, call):
        """Returns the call's responses as a list of plain values, the same for every route."""
        raise NotImplementedError

    def expected(self, call, version, earlier, editions, reference):
        """Returns what `read` should return, after the `earlier` questions of the sequence."""
        raise NotImplementedError

    def reported_version(self, version):
        """Returns the version that a response should name, or None if that is not defined."""
        return version or self.versions[-1]

    def folder(self, deployment):
        return deployment.repository(self.site) / self.name

    def parts(self):
        return [self, *(part for step in self.steps for part in step.parts())]

    def has_python(self):
        return any(part.is_python for part in self.parts())

    def shares_a_part_with(self, other):
        return not set(self.parts()).isdisjoint(other.parts())

    def draw_versions(self, dice):
        if dice.flip("several versions"):
            self.versions = (1, 2)
            self.config += "version_policy { all {} }\n"

    def draw_cache(self, dice):
        if dice.flip(f"response cache for {type(self).__name__}"):
            self.config += "response_cache { enable: true }\n"
