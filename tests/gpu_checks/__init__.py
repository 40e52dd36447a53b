"""The parts of `tests/gpu`, which checks a built Despina on a real GPU without a network.

`runner` starts each part in a process of its own. A part is a module with a function `run(setup)`,
which reports each check through `results`. The package needs NumPy, and some parts need PyTorch,
transformers and ml-dtypes. It must not import `harness`, which needs much more.
"""
