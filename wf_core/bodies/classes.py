"""Finds a class by its stored name. Only classes that exist already count: nothing is imported."""

from __future__ import annotations

import sys
from typing import Final

# The classes that this process has stored. They win over others of the same name.
_stored: Final[dict[tuple[str, str], type]] = {}


def stored_name(cls: type) -> tuple[str, str]:
    name = cls.__module__, cls.__name__
    _stored[name] = cls
    return name


def find_class(module: str, name: str, base: type) -> type | None:
    """The subclass of `base` that has this name.

    A DAG file's module has another name in each deployment, so there the class's name is enough.
    """
    found = _stored.get((module, name)) or getattr(sys.modules.get(module), "__dict__", {}).get(
        name
    )
    if isinstance(found, type) and issubclass(found, base):
        return found
    classes: list[type] = [base]
    seen = set(classes)
    for cls in classes:
        subclasses: list[type] = type.__subclasses__(cls)
        new = [subclass for subclass in subclasses if subclass not in seen]
        seen.update(new)
        classes += new
    for cls in reversed(classes):
        if cls.__name__ == name and _is_same_module(str(cls.__module__), module):
            _stored[module, name] = cls
            return cls
    return None


def _is_same_module(one: str, other: str) -> bool:
    """Airflow and `wf` make up a name for a file that they run, and Python calls it `__main__`."""
    return one == other or any(
        n.startswith(("unusual_prefix_", "_wf_", "__main__")) for n in (one, other)
    )
