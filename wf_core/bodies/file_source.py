"""`wf.read`: the rows of some files, as a source."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from typing import Any, Final

from wf_core.bodies.body import Body
from wf_core.bodies.scope import Line
from wf_core.bodies.sources import Source
from wf_core.bodies.stored_items import RowCodec
from wf_core.compiler.redaction import hidden_by_schema
from wf_core.data.columns import Columns
from wf_core.data.files import url_of
from wf_core.data.options import ReadOptions
from wf_core.data.reading import read_rows
from wf_core.data.row_model import RowModel, restore_row
from wf_core.errors import InvalidWorkflowError, RuleError
from wf_core.handlers.callees import Callee
from wf_core.values import Json
from wf_core.values.hints import Hint

# A store may fail now and then. A bad file is not tried again.
_RETRIES: Final = 3


def source_of_files(body: Body, line: Line, url: object, model: Any, given: Json) -> Source:
    try:
        options = ReadOptions(**given)
        rows = _row_model(model, options)
        columns = None if rows is None else rows.columns
        # With other fields, the files are read again, as only a model's own columns are stored.
        arguments: Json = {"url": url_of(url), "fields": columns and columns.keys}
    except (RuleError, InvalidWorkflowError) as error:
        raise body.host.mistake(line, f"wf.read cannot read so: {error}") from None
    # The options for dates and numbers change no stored row, so they cause no new reading.
    arguments |= {"encoding": options.encoding, "skip_rows": options.skip_rows}
    arguments |= {"format": options.format} if options.format else {}
    # Up to format 2, a reading with no delimiter was recorded as one with a comma.
    unset = "," if body.host.context.journal.first_version < 3 else None
    arguments["delimiter"] = options.delimiter or unset

    def read(
        url: str, fields: object, delimiter: object, encoding: str, skip_rows: int, **others: str
    ) -> Iterator[tuple[str, Json, str | None]]:
        return read_rows(url, columns, options)

    callee = Callee(
        name="read", signature=inspect.signature(read), result=None, function=read, retries=_RETRIES
    )
    return Source(body, callee, read, (), arguments, line, False, RowCodec(rows))


def rows_of_files(url: object, model: Any, given: Json) -> Iterator[Any]:
    """Outside a body, the rows are an ordinary iterator."""
    try:
        options = ReadOptions(**given)
        rows = _row_model(model, options)
        found = read_rows(url_of(url), None if rows is None else rows.columns, options)
    except RuleError as error:
        raise ValueError(f"wf.read cannot read so: {error}") from None
    return (restore_row(values, rows, origin, problem) for origin, values, problem in found)


@functools.lru_cache(maxsize=64)
def _row_model(model: Any, options: ReadOptions) -> RowModel | None:
    if model is None or model is dict:
        return None
    hint = Hint(model, "the model of wf.read")
    hidden = {path[0] for path in hidden_by_schema(hint.schema) if path}
    return RowModel(hint, Columns(hint, hidden), options)
