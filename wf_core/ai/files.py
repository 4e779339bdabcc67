"""Files in an agent's messages.

A message holds only a reference: a `BinaryContent` with no data. So a replay reads no file, and the
run stores none. The bytes are put into a copy of the messages just before a request is sent.
"""

from __future__ import annotations

import asyncio
from typing import Any, Final, TypeVar

from pydantic_ai import BinaryContent, ModelMessage, ToolReturnPart

from wf_core.ai.runs import current_run, new_run
from wf_core.bodies.calls import with_files_seen
from wf_core.bodies.file import File
from wf_core.data.contents import look_at, read_whole
from wf_core.values.files import found_in, with_replaced

T = TypeVar("T")

MAX_SENT_BYTES: Final = 50_000_000
_REFERENCE: Final = "wf_file"


async def refer_to_files_in(messages: list[ModelMessage]) -> None:
    """For what tools with `durable=False` have just returned. It is changed in place."""
    for part in messages[-1].parts if messages else ():
        if isinstance(part, ToolReturnPart):
            part.content = await as_content(part.content)


async def as_content(content: Any) -> Any:
    """With references in place of its files. Where no call is recorded, it gets their bytes."""
    if isinstance(content, str) or not found_in(content, File):
        return content
    if new_run() is None:
        whole = {id(file): await _whole(file) for file in found_in(content, File)}
        return with_replaced(content, whole)
    run = current_run()
    seen = await run.perform(lambda: with_files_seen(run.body, run.body.line, content))
    return await with_references(seen)


async def with_references(value: T) -> T:
    references = {}
    for file in found_in(value, File):
        seen = file if file._checksum else file._with(*await asyncio.to_thread(look_at, file._url))
        about = {_REFERENCE: seen._as_json()}
        references[id(file)] = _content(seen, b"", about)
    return with_replaced(value, references) if references else value


async def with_bytes(value: T) -> T:
    filled = {}
    for content in found_in(value, BinaryContent):
        about = (content.vendor_metadata or {}).get(_REFERENCE)
        # A tool's result may be built to look like this. It cannot know another file's checksum.
        if about is not None and (file := File._validate(about))._checksum:
            filled[id(content)] = await _whole(file)
    return with_replaced(value, filled) if filled else value


async def _whole(file: File) -> BinaryContent:
    purpose = "that is sent to a model. Send a part of it."
    return _content(file, await asyncio.to_thread(read_whole, file, MAX_SENT_BYTES, purpose), None)


def _content(file: File, data: bytes, about: dict[str, Any] | None) -> BinaryContent:
    content = BinaryContent(
        data, media_type=file.media_type, identifier=file.name, vendor_metadata=about
    )
    return BinaryContent.narrow_type(content)
