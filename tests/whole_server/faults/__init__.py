"""What goes wrong during a round, and the errors that each such thing allows."""

from . import calls, loads, obstacles
from .fault import FAULTS
from .processes import Stop

__all__ = ["FAULTS", "Stop", "calls", "loads", "obstacles"]
