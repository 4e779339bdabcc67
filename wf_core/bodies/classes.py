"""Finds a class by its stored name. Only classes that exist already count: nothing is imported."""

from __future__ import annotations

import sys
from typing import Any, Final

# A module, and a qualified name in it.
ClassName = tuple[str, str]

# Marks the classes that `exceptions.py` makes, which have the name of another.
STAND_IN: Final = "__wf_stand_in__"
# Airflow and `wf` make up a name for a file that they run, and Python calls it `__main__`.
_MADE_UP: Final = ("unusual_prefix_", "_wf_", "__main__")


def name_of_class(cls: type) -> ClassName:
    return cls.__module__, cls.__qualname__


def find_classes(name: ClassName, base: type) -> list[type]:
    """The subclasses of `base` with this name, oldest first.

    There are several if a function makes them, as botocore does for each client.
    """
    module, qualified = name
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and issubclass(found, base):
        return [found]
    classes: dict[type, None] = {base: None}
    for cls in (pending := [base]):
        subclasses: list[type] = type.__subclasses__(cls)
        new = [subclass for subclass in subclasses if subclass not in classes]
        classes.update(dict.fromkeys(new))
        pending += new
    named = [c for c in classes if c.__qualname__ == qualified and STAND_IN not in vars(c)]
    same = [cls for cls in named if cls.__module__ == module]
    return same or [
        c for c in named if module.startswith(_MADE_UP) or c.__module__.startswith(_MADE_UP)
    ]
