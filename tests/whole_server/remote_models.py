"""Remote models, each of which stands for a model of the site behind and must answer as it does."""

import shutil

from pythons import DECOUPLED, parameter

from .model import Model
from .tensor_model import TensorModel, listed
from .text_models import Encoder, LanguageModel

# The key with which the front server calls the one behind it.
REMOTE_KEY = "key-of-the-front"
TEXT_TENSORS = """\
input { name: "text_input" data_type: TYPE_STRING dims: 1 }
input { name: "stream" data_type: TYPE_BOOL dims: 1 optional: true }
input { name: "sampling_parameters" data_type: TYPE_STRING dims: 1 optional: true }
output { name: "text_output" data_type: TYPE_STRING dims: -1 }
"""


class Remote(Model):
    is_remote = True
    has_editions = False
    target_class = Model

    @classmethod
    def targets(cls, site):
        models = site.behind.models if site.behind else []
        return [model for model in models if isinstance(model, cls.target_class)]

    @classmethod
    def fits(cls, site):
        return bool(cls.targets(site))

    def __init__(self, dice, site):
        super().__init__(dice, site)
        self.target = dice.choice(self.targets(site))
        self.steps = (self.target,)
        self.is_decoupled = self.target.is_decoupled
        self.is_stateful = self.target.is_stateful
        self.weight = self.target.weight
        self.kind = "remote sequence" if self.is_stateful else "remote model"
        self.config = 'backend: "remote"\n' + parameter("model", self.target.name)
        self.config += parameter("api_key_file", "key")

    def write(self, deployment):
        super().write(deployment)
        url = deployment.entry(self.site.behind).address["gRPC"]
        (self.folder(deployment) / "config.pbtxt").write_text(self.config + parameter("url", url))
        for version in self.versions:
            (self.folder(deployment) / str(version) / "key").write_text(REMOTE_KEY)

    def question(self, dice):
        return self.target.question(dice)

    def read(self, call):
        return self.target.read(call)

    def expected(self, call, version, earlier, editions, reference):
        return self.target.expected(
            call, self.target_version(version), earlier, editions, reference
        )

    def target_version(self, version):
        return None


class RemoteTensors(Remote, TensorModel):
    target_class = TensorModel

    def __init__(self, dice, site):
        super().__init__(dice, site)
        self.pinned = None
        if dice.flip("remote model with listed tensors"):
            self.config += listed(0) + DECOUPLED * self.is_decoupled
        if len(self.target.versions) > 1:
            choice = dice.pick("remote version", ["the latest", "one", "each"])
            if choice == "one":
                self.pinned = dice.choice(self.target.versions)
                self.config += parameter("version", self.pinned)
            elif choice == "each":
                self.versions = self.target.versions
                self.config += "version_policy { all {} }\n"
                self.kind += " with versions"

    def target_version(self, version):
        return self.pinned or version

    def reported_version(self, version):
        return None if self.pinned else self.target.reported_version(version)

    def compute(self, xs, version, editions):
        return self.target.compute(xs, self.target_version(version), editions)


class RemoteLanguageModel(Remote):
    target_class = LanguageModel

    def __init__(self, dice, site):
        super().__init__(dice, site)
        self.kind = "remote language model"
        if dice.flip("remote language model with listed tensors"):
            self.config += TEXT_TENSORS + DECOUPLED
            self.kind += " with listed tensors"

    def write(self, deployment):
        super().write(deployment)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(deployment.folder / self.target.name / name, self.folder(deployment) / "1")


class RemoteEncoder(Remote):
    target_class = Encoder

    def question(self, dice):
        # Only v2 serves a remote encoder.
        question = super().question(dice)
        question.is_on_openai = False
        return question
