"""Runs the benchmark of the speed targets. It fails only if something could not be measured."""

import shlex

import gpu_speed

from .results import check


def measure(setup):
    variables = [f"{name}={value}" for name, value in setup.stand_in.items()]
    command = shlex.join(["env", *variables, setup.binary, "serve"])
    plan = gpu_speed.TRIAL if setup.stand_in else gpu_speed.FULL
    assert gpu_speed.run(command, setup.folder, plan), "some rows could not be measured"


def run(setup):
    check("measuring the targets", measure, setup)
