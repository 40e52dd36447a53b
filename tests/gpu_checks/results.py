"""Prints the result of each check, as a line that the runner counts."""

import importlib.util
import traceback

PASSED, FAILED, SKIPPED = "passed   ", "FAILED   ", "SKIPPED  "


class SkippedError(Exception):
    """Says why a check cannot be made on this machine."""


def check(title, function, *arguments):
    """Calls `function`, and reports whether it raised. It may return a remark for the report."""
    try:
        remark = function(*arguments)
    except SkippedError as reason:
        print(f"{SKIPPED}{title}, because {reason}")
    except Exception:
        print(f"{FAILED}{title}\n{traceback.format_exc()}")
    else:
        print(f"{PASSED}{title}{f': {remark}' if remark else ''}")


def has(title, *packages):
    """Returns whether the packages are installed. If not, it reports `title` as skipped."""
    missing = [name for name in packages if not importlib.util.find_spec(name)]
    if missing:
        print(f"{SKIPPED}{title}, because Python lacks {', '.join(missing)}")
    return not missing
