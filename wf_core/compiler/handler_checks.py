"""Mistakes in the handlers that a caller passes, which are found before any call is made."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from difflib import SequenceMatcher
from typing import Final

from wf_core.errors import InvalidWorkflowError
from wf_core.handlers.marks import Handler
from wf_core.values.annotations import read_signature

_FAKE_AFFIX: Final = re.compile(r"^_*(fake|mock|stub)_|_(fake|mock|stub)$")


def refuse_misspelt(given: Collection[str], built_in: Collection[str], called: set[str]) -> None:
    """Refuse a handler whose name nearly matches one that the workflow has.

    A fake that misses its name would let the real, paid handler run instead.
    """
    not_replaced = [name for name in built_in if name not in given]
    for name in given:
        for real in () if name in called else not_replaced:
            if is_near_miss(name, real):
                raise InvalidWorkflowError(
                    f'No step calls the handler "{name}", so the workflow\'s own "{real}" would '
                    f'run. Pass it as "{real}" to replace that one, or leave it out.'
                )


def is_near_miss(name: str, real: str) -> bool:
    """One slip of the keyboard apart, whatever the letter case and the separators."""
    one = re.sub(r"[\W_]", "", _FAKE_AFFIX.sub("", name.lower()))
    other = re.sub(r"[\W_]", "", real.lower())
    if abs(len(one) - len(other)) > 1:
        return False
    shared = sum(block.size for block in SequenceMatcher(None, one, other).get_matching_blocks())
    return one == other or (shared >= 2 and max(len(one), len(other)) - shared <= 1)


def refuse_batches(handlers: Mapping[str, Handler]) -> None:
    for name, handler in handlers.items():
        if handler.callee is not None and handler.callee.batch:
            raise InvalidWorkflowError(
                f'The handler "{name}" has batch, which only an `async def` workflow can use. '
                "Write the workflow so, or give this step a handler without batch."
            )


def refuse_wrong_signatures(handlers: Mapping[str, Handler]) -> None:
    for name, handler in handlers.items():
        try:
            signature = read_signature(handler.call, follow_wrapped=False)
        except (TypeError, ValueError):  # Python does not know the signature of every callable.
            continue
        try:
            signature.bind("payload", "ctx")
        except TypeError:
            raise InvalidWorkflowError(
                f'The handler "{name}" takes ({", ".join(signature.parameters)}), but it is called '
                "with (payload, ctx). Give it those two parameters, or mark it @node."
            ) from None
