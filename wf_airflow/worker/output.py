"""Whether XCom can carry a workflow's output, which is found out before Airflow tries."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from typing import Any, Final

from wf_core.platform import Json, Parts, encode, format_path

log = logging.getLogger(__name__)

LARGE_OUTPUT_BYTES: Final = 1_000_000
_RESERVED_KEYS: Final = ("__classname__", "__id__", "__type")
_SUSPECT: Final = re.compile(rb'"__|\\u0000|\d{19}')


def fault_in_output(output: Json) -> str | None:
    encoded = encode(output)
    if len(encoded) > LARGE_OUTPUT_BYTES:
        log.warning(
            "The output is %.1f MB, and goes into Airflow's database as an XCom. Write large "
            "results to files, such as with wf.foreach(into=…), and return their paths.",
            len(encoded) / 1e6,
        )
    for path, cause in _faults(output, ("output",)) if _SUSPECT.search(encoded) else ():
        return (
            f"XCom cannot carry the output: {format_path(path)} {cause}. Encode that value as "
            "text, leave it out of the output, or set do_xcom_push=False. Then clear the task: "
            "the run is kept, and no call is repeated."
        )
    return None


def _faults(value: Any, path: Parts) -> Iterator[tuple[Parts, str]]:
    if isinstance(value, dict):
        for name, member in value.items():
            if name in _RESERVED_KEYS or "\0" in name:
                yield (*path, name), "is a key that Airflow reserves or cannot store"
            yield from _faults(member, (*path, name))
    elif isinstance(value, list):
        for index, member in enumerate(value):
            yield from _faults(member, (*path, str(index)))
    elif isinstance(value, str) and "\0" in value:
        yield path, "holds a NUL character"
    elif isinstance(value, int) and not -(2**63) <= value < 2**64:
        yield path, "is an integer of over 64 bits"
