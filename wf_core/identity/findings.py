"""What a look at a callable gives. `carried.py` has the rules."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from wf_core.values import MISSING, Json

# How the name of a fingerprint's part starts, if that part is a constant.
CONSTANT: Final = "the constant "
# The part that changes when the code reads other carried values than before.
CARRIED_NAMES: Final = "which carried values it reads"


class Other(NamedTuple):
    """A value that does not count. One that the code changes has its `place`, and `read`."""

    value: object
    place: object = None
    read: Callable[[], object] | None = None


class Uncounted(dict[str, Other]):
    """What a callable has that does not count, by its name."""

    def first_difference(self, earlier: Uncounted) -> str | None:
        """The name of a value that is now not what an earlier callable had."""
        for name in () if self is earlier else {**self, **earlier}:
            own, other = self.get(name, _ABSENT), earlier.get(name, _ABSENT)
            now = own.value if own.read is None else own.read()
            if (own.place is None or own.place != other.place) and not _is_equal(now, other.value):
                return name
        return None


_ABSENT: Final = Other(MISSING)


@dataclass(frozen=True)
class Carried:
    """What a callable carries, as a run knows it.

    :param digests: A digest of each value that counts, by its name. `identity` stands for all.
    :param given: Those values that are as good as arguments, and so are shown in the trace.
    """

    identity: bytes = b""
    digests: dict[str, str] = field(default_factory=dict)
    given: Json = field(default_factory=dict)
    uncounted: Uncounted = field(default_factory=Uncounted)


NOTHING_CARRIED: Final = Carried()


@dataclass(frozen=True)
class Fingerprint:
    """What a cached handler's entries are bound to.

    :param carried: A digest of all that it carries.
    :param code: A digest of its code, its constants and its result's model.
    :param parts: A digest of each of those by its name, so that a stop can say what was edited.
    :param files: The files and paths that it carries, whose content counts too.
    """

    carried: str = ""
    code: str = ""
    parts: dict[str, str] = field(default_factory=dict, compare=False)
    uncounted: Uncounted = field(default_factory=Uncounted, compare=False)
    files: tuple[object, ...] = field(default=(), compare=False)


# For what is all in its arguments: a question, or a request to a model.
NO_FINGERPRINT: Final = Fingerprint()


def _is_equal(value: object, other: object) -> bool:
    with suppress(Exception):  # An array, for one, has no single answer.
        return value is other or (type(value) is type(other) and (value == other) is True)
    return False
