"""Draws what callers send. All keys do the same tasks at the same time, so that they collide.

They use the same models, sequence ids and region names, and often ask the same question.
"""

import itertools

from .call import Call, Step, Task
from .routes import ROUTES, shared_stream


class Traffic:
    def __init__(self, dice, keys):
        self.dice = dice
        self.keys = keys
        self.numbers = itertools.count(1)

    def tasks(self, model):
        """Returns one task for each API key."""
        return self.sequences(model) if model.is_stateful else self.bursts(model)

    def bursts(self, model):
        dice = self.dice
        number = next(self.numbers)
        common = [model.question(dice) for _ in range(2)]
        count = dice.choice([3, 12])
        tasks = []
        for key in self.keys:
            calls = []
            for at in range(count):
                question = dice.choice(common) if dice.random() < 0.3 else model.question(dice)
                calls.append(self.call(key, model, self.version(model), question, number, at))
            tasks.append(Task(calls, waits=count == 3))
        return tasks

    def sequences(self, model):
        dice = self.dice
        number = next(self.numbers)
        is_pipelined = dice.pick("steps", ["in turn", "pipelined"]) == "pipelined"
        is_text = dice.pick("sequence id", ["number", "string"]) == "string"
        sequence_id = f"s{number}" if is_text else number
        version = self.version(model)
        # A caller who waits for each step may use the id again for a second sequence.
        lengths = (
            [dice.randint(8, 30)] if is_pipelined else [dice.randint(3, 6), dice.randint(1, 3)]
        )
        return [
            self.sequence(key, model, version, sequence_id, lengths, is_pipelined)
            for key in self.keys
        ]

    def sequence(self, key, model, version, sequence_id, lengths, is_pipelined):
        calls = []
        for length in lengths:
            for at in range(length):
                question = model.question(self.dice)
                route = shared_stream if is_pipelined else None
                call = self.call(key, model, version, question, sequence_id, len(calls), route)
                call.step = Step(sequence_id, is_start=at == 0, is_end=at == length - 1)
                calls.append(call)
                call.step.start = calls[-1 - at]
        return Task(calls, waits=not is_pipelined)

    def flood(self, model, count):
        """Returns a task in which one key makes more calls at once than a queue holds."""
        key = self.dice.choice(self.keys)
        number = next(self.numbers)
        if model.is_stateful:
            return self.sequence(key, model, None, number, [count], is_pipelined=True)
        questions = [model.question(self.dice) for _ in range(count)]
        calls = [self.call(key, model, None, each, number, at) for at, each in enumerate(questions)]
        return Task(calls, waits=False)

    def version(self, model):
        return self.dice.choice([None, *model.versions])

    def call(self, key, model, version, question, task, at, route=None):
        routes = [route for route in ROUTES if route.carries(model, question)]
        route = route or self.dice.pick("route", routes)
        name = f"c{next(self.numbers)}"
        return Call(name, key, model, version, question, route, region=f"region-{task}-{at}")
