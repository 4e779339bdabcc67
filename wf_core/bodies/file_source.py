"""`wf.read`: the rows of some files, as a source."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, Final

from wf_core.bodies.body import Body
from wf_core.bodies.scope import Line
from wf_core.bodies.sources import Source
from wf_core.bodies.stored_items import Codec
from wf_core.data.columns import Columns
from wf_core.data.files import url_of
from wf_core.data.reading import TextOptions, read_rows, restore_row
from wf_core.errors import InvalidWorkflowError, RuleError
from wf_core.handlers.callees import Callee
from wf_core.values import Json
from wf_core.values.hints import Hint

# A store may fail now and then. A bad file is not tried again.
_RETRIES: Final = 3


def source_of_files(body: Body, line: Line, url: object, model: Any, options: Json) -> Source:
    try:
        hint, columns = _model(model)
        # With other fields, the files are read again, as only a model's own columns are stored.
        arguments = {"url": url_of(url), "fields": columns and columns.keys}
        arguments |= asdict(TextOptions(**options))
    except (RuleError, InvalidWorkflowError) as error:
        raise body.host.mistake(line, f"wf.read cannot read so: {error}") from None

    def read(
        url: str, fields: object, delimiter: str, encoding: str, skip_rows: int
    ) -> Iterator[tuple[str, Json, str | None]]:
        return read_rows(url, columns, TextOptions(delimiter, encoding, skip_rows))

    callee = Callee(
        name="read", signature=inspect.signature(read), result=None, function=read, retries=_RETRIES
    )
    return Source(body, callee, read, (), arguments, line, False, Codec(hint, of_rows=True))


def rows_of_files(url: object, model: Any, options: Json) -> Iterator[Any]:
    """Outside a body, the rows are an ordinary iterator."""
    try:
        hint, columns = _model(model)
        rows = read_rows(url_of(url), columns, TextOptions(**options))
    except RuleError as error:
        raise ValueError(f"wf.read cannot read so: {error}") from None
    return (restore_row(values, hint, origin, problem) for origin, values, problem in rows)


@functools.lru_cache(maxsize=64)
def _model(model: Any) -> tuple[Hint | None, Columns | None]:
    if model is None or model is dict:
        return None, None
    hint = Hint(model, "the model of wf.read")
    return hint, Columns(hint)
