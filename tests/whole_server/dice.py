"""The test's only source of randomness, which also records the features that a seed covers."""

import random


class Dice(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.offered = set()
        self.chosen = set()

    def pick(self, topic, options):
        """Returns one of the options, which are words, numbers, classes or functions.

        The fixed seeds must between them choose each option that is ever offered here.
        """
        options = list(options)
        option = self.choice(options)
        self.offered |= {feature(topic, each) for each in options}
        self.chosen.add(feature(topic, option))
        return option

    def flip(self, topic):
        return self.pick(topic, [False, True])


def feature(topic, option):
    return f"{topic}: {getattr(option, '__name__', option)}"
