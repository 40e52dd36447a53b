"""Draws everything that a seed decides. Drawing a scenario starts no process and writes no file."""

from dataclasses import dataclass, field

from .calling_models import Caller
from .dice import Dice
from .ensembles import Ensemble
from .faults import FAULTS, Stop
from .onnx_models import Onnx
from .python_models import Decoupled, Python
from .remote_models import RemoteEncoder, RemoteLanguageModel, RemoteTensors
from .sequence_models import OnnxSequence, PythonSequence
from .text_models import Encoder, LanguageModel
from .traffic import Traffic

# A site draws its models in layers, and each may be made from those before. A layer is the least
# and the most models, and their classes. A class that is listed twice is twice as likely.
MODELS = {
    "back": [
        (2, 3, [Onnx]),
        (1, 2, [Python, Python, Decoupled]),
        (1, 2, [OnnxSequence, PythonSequence, PythonSequence]),
        (1, 1, [LanguageModel, LanguageModel, Encoder]),
        (0, 1, [Caller]),
        (2, 3, [Ensemble]),
    ],
    "front": [
        (1, 1, [Onnx, Onnx, OnnxSequence]),
        (3, 4, [RemoteTensors]),
        (1, 2, [RemoteLanguageModel, RemoteEncoder]),
        (1, 2, [Ensemble]),
    ],
}
LANES = 3
ROUNDS_WITH_FAULTS = 4


@dataclass(eq=False)
class Site:
    """A repository and what serves it: one server, or two workers behind a gateway."""

    name: str
    form: str
    # The site for whose models this one has remote models.
    behind: "Site | None" = None
    models: list = field(default_factory=list)

    @property
    def is_cluster(self):
        return self.form == "cluster"

    @property
    def is_on_demand(self):
        return self.form == "on-demand"


@dataclass
class Round:
    """Callers who run side by side, each with a list of tasks, and the faults that they meet."""

    callers: list
    faults: list

    def tasks(self):
        own = [task for tasks in self.callers for task in tasks]
        return own + [task for fault in self.faults for task in fault.tasks]

    def calls(self):
        return [call for task in self.tasks() for call in task.calls]


class Scenario:
    def __init__(self, seed):
        self.seed = seed
        self.dice = dice = Dice(seed)
        self.keys = [f"key-{letter}" for letter in "abc"[: dice.pick("keys", [0, 2, 3])]] or [None]
        self.sites = [Site("back", dice.pick("back site", ["explicit", "on-demand", "cluster"]))]
        if self.sites[0].is_cluster:
            self.router = dice.pick("router", ["kv", "round-robin"])
            self.roles = ["worker", dice.pick("second worker's role", ["worker", "prefill"])]
        if dice.flip(f"remote models before a site that is {self.sites[0].form}"):
            self.sites.append(Site("front", "explicit", behind=self.sites[0]))
        for site in self.sites:
            self.draw_models(site)
        self.models = [model for site in self.sites for model in site.models]
        self.traffic = Traffic(dice, self.keys)
        self.rounds = [self.draw_round([])]
        self.rounds += [self.draw_round(self.draw_faults()) for _ in range(ROUNDS_WITH_FAULTS)]
        self.rounds += [self.draw_round([]), self.draw_round([Stop(self)])]
        # The stand-in GPUs of the text models, which have an instance on each. They are slow, and
        # so most scenarios have none.
        self.gpus = dice.pick("GPUs", 7 * [0] + [1, 2])

    def draw_models(self, site):
        for least, most, classes in MODELS[site.name]:
            for _ in range(self.dice.randint(least, most)):
                if fitting := [each for each in classes if each.fits(site)]:
                    site.models.append(self.dice.pick("model", fitting)(self.dice, site))

    def draw_faults(self):
        classes = []
        for _ in range(self.dice.randint(1, 2)):
            fitting = [each for each in FAULTS if each.fits(self) and each not in classes]
            classes.append(self.dice.pick("fault", fitting))
        return [each(self) for each in classes]

    def draw_round(self, faults):
        """Draws a round.

        A calm round calls every model, and a round with faults mostly calls the models that its
        faults reach.
        """
        models = self.dice.sample(self.models, len(self.models))
        if faults:
            reached = [model for model in models if any(each.reaches(model) for each in faults)]
            models = self.dice.choices(reached, k=2 * LANES) + models[:LANES]
            self.dice.shuffle(models)
        # Fewer keys get more lanes, so that there is always a crowd.
        lanes = [[] for _ in range(LANES if len(self.keys) > 1 else 2 * LANES)]
        for at, model in enumerate(models * (1 if len(self.keys) > 1 else 2)):
            lanes[at % len(lanes)].append(self.traffic.tasks(model))
        callers = [list(tasks) for lane in lanes for tasks in zip(*lane, strict=True)]
        for fault in faults:
            for tasks in callers:
                for task in tasks:
                    fault.single_out(task, self.dice)
        return Round(callers, faults)
