"""Exports that are imported when first used, so that importing a package costs nothing."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def lazy_exports(owner: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A module's `__getattr__`. `homes` lists the names that each module, or package, supplies."""
    home_of = {name: home for home, names in homes.items() for name in names.split()}

    def load(name: str) -> Any:
        if name not in home_of:
            raise AttributeError(f"module {owner!r} has no attribute {name!r}")
        home = import_module(home_of[name], owner)
        is_there = name in vars(home) or (home.__name__ != owner and hasattr(home, name))
        value = getattr(home, name) if is_there else import_module(f"{home.__name__}.{name}")
        setattr(sys.modules[owner], name, value)
        return value

    return load
