"""Triton defines the classes of `pb_utils` in this module, and a few models import it directly."""

from triton_python_backend_utils import *  # noqa: F403
