"""A call's result as the journal holds it: `{"value": …}`.

Its hint restores it. With no hint, the exact form is stored too, under `exact`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, Final

from pydantic import BaseModel

from wf_core.bodies.classes import find_class, stored_name
from wf_core.errors import RuleError
from wf_core.values import Json
from wf_core.values.conversion import ANY_STORABLE, Conversion
from wf_core.values.exact import exact_form
from wf_core.values.hints import Hint
from wf_core.values.rebuilding import UnknownClassError, rebuild

VALUE: Final = "value"
_EXACT: Final = "exact"


def store_result(hint: Hint | None, returned: object) -> Json:
    if hint is not None:
        return {VALUE: hint.store(returned, "result")}
    conversion = Conversion(ANY_STORABLE)
    converted = conversion.run(returned, "result")
    if conversion.was_json:
        return {VALUE: converted}
    stored_name(type(returned))
    return {VALUE: converted, _EXACT: exact_form(returned)}


def restore_result(hint: Hint | None, output: Json) -> Any:
    """Raises `RuleError` if the output does not fit. It may be changed on the way."""
    if hint is not None:
        return hint.restore(output[VALUE], "result")
    if _EXACT not in output:
        return output[VALUE]
    try:
        return rebuild(output[_EXACT], frozenset(_classes_in(output[_EXACT])))
    except UnknownClassError:
        raise RuleError(
            "the result has a class that is not imported, or that has changed. Give its function "
            "a return hint."
        ) from None


def _classes_in(form: Any) -> Iterator[type]:
    if isinstance(form, dict) and isinstance(form.get("class"), str) and "is" in form:
        cls = find_class(form["module"], form["class"], object)
        is_model = cls is not None and (issubclass(cls, BaseModel) or dataclasses.is_dataclass(cls))
        if cls is not None and (is_model or form["is"] != "record"):
            yield cls
    if isinstance(form, dict | list):
        for member in form.values() if isinstance(form, dict) else form:
            yield from _classes_in(member)
