"""Where Triton defines the classes, which a few models import them from."""

from triton_python_backend_utils import *  # noqa: F403
