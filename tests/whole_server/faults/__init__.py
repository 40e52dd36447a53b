"""The faults that are injected during a round, and the errors that each fault allows."""

from . import calls, loads, obstacles
from .fault import FAULTS
from .processes import Stop

__all__ = ["FAULTS", "Stop", "calls", "loads", "obstacles"]
