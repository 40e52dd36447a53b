"""A reference server with no faults, keys or caches, which shows what a request gets alone."""

import json
import shutil

from harness import Server


class Reference:
    def __init__(self, deployment):
        self.deployment = deployment
        self.repository = deployment.folder / "reference"
        self.server = None
        self.answers = {}

    def ask(self, model, edition, question):
        """Returns the unstreamed answer on OpenAI's API, from the given edition of the model."""
        name = f"{model.name}_edition{edition}"
        body = question.body | {"model": name}
        key = json.dumps(body)
        if key not in self.answers:
            self.load(name, model, edition)
            status, answer = self.server.call(question.path, body)
            assert status == 200, answer
            self.answers[key] = answer
        return self.answers[key]

    def load(self, name, model, edition):
        folder = self.repository / name / "1"
        if not folder.exists():
            shutil.copytree(self.deployment.folder / model.name, folder)
            file, content = model.file(self.deployment, 1, edition)
            (folder / file).write_bytes(content)
            self.start().grpc.load_model(name)

    def start(self):
        if not self.server:
            flags = [
                "--model-control-mode=explicit",
                "--enable-prefix-caching=false",
                "--threads=1",
            ]
            env = self.deployment.new_machine("reference-machine")
            self.server = Server(self.deployment.folder, self.repository, flags, env)
            self.server.wait_until_listening()
        return self.server

    def close(self):
        if self.server:
            self.server.close()
