"""The `into=` of a loop: it writes the folder on a thread, and stops the run if it cannot."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeVar

from wf_core.bodies.host import Host
from wf_core.bodies.loops.items import CHUNK_BYTES, Codec, StoredItem
from wf_core.bodies.scope import Line, at_line
from wf_core.data.files import FileError, format_of, url_opener, without_password
from wf_core.data.finding import is_read_with
from wf_core.data.folder import OutputFolder
from wf_core.data.writing import Result, Table
from wf_core.errors import RuleError, StoreError, WorkflowExecutionError, type_and_text
from wf_core.journal.keys import digest_of
from wf_core.journal.records import LoopFact
from wf_core.machine.stops import Stop, StopReason
from wf_core.retrying import is_permanent, with_retries
from wf_core.values import Json, encode

log = logging.getLogger(__name__)

T = TypeVar("T")


def table_for(url: str, codec: Codec) -> Table:
    """Raises `RuleError` if the results cannot be written there."""
    kind = format_of(url)
    if kind is None:
        raise RuleError(
            f"into is {without_password(url)}. Name a folder that ends in .parquet, .jsonl or .csv."
        )
    try:
        return Table(kind, codec.hint)
    except FileError as error:
        raise RuleError(str(error)) from None


def fact_of_finish(loop_id: str) -> str:
    """The fact which says with what results a loop has finished its folder."""
    return f"{loop_id} finished"


class LoopOutput:
    """The folder of one loop. `target` changes whenever its files must be written anew."""

    def __init__(
        self, host: Host, url: str, table: Table, codec: Codec, loop_id: str, line: Line
    ) -> None:
        self.target = digest_of(f"{url} {table.columns}".encode())
        self._host = host
        self._url = url
        self._table = table
        self._codec = codec
        self._line = line
        self._owner = f"{host.context.run_id} {loop_id}"
        self._fact = fact_of_finish(loop_id)
        self._claim_fact, self._place = f"{loop_id} claimed", digest_of(url.encode())

    @property
    def was_finished(self) -> bool:
        """Whether an earlier session has finished it, with any results."""
        return self._host.context.journal.facts.get(self._fact, "").startswith(self.target)

    async def is_finished(self, digest: str) -> bool:
        """Whether it was finished with these results. A later run may have replaced them since."""
        if self._host.context.journal.facts.get(self._fact) != f"{self.target} {digest}":
            return False
        if await self._attempt(lambda: self._folder.is_taken()):
            message = f"{without_password(self._url)} now has a later run's files, which are kept."
            log.warning("%s", at_line(self._line, message))
            return True
        return await self._attempt(lambda: self._folder.is_whole())

    async def require_not_read(self, folders: Sequence[str]) -> None:
        """Raises `RuleError` if the loop's source has read this folder, or one around it."""

        def is_read() -> bool:
            return is_read_with(*url_opener.get()(self._url), folders)

        if len(folders) and await self._attempt(is_read):
            raise RuleError(
                "into would replace the files that it reads. Name a folder outside those, or "
                "read a glob that leaves it out."
            )

    async def reserve(self, parts: int) -> None:
        await self._take(lambda: self._folder.reserve(parts))

    async def claim(self, parts: int, never_written: Collection[int] = ()) -> set[int]:
        return await self._take(lambda: self._folder.claim(parts, never_written))

    async def _take(self, operation: Callable[[], T]) -> T:
        context = self._host.context
        was_ours = context.journal.facts.get(self._claim_fact) == self._place

        def take() -> T:
            if was_ours and self._folder.is_taken():
                raise FileError(
                    "a later run has taken it, and would lose its files. Move the folder away, or "
                    "give each run its own."
                )
            return operation()

        result = await self._attempt(take)
        if not was_ours:
            context.record(LoopFact(self._claim_fact, self._place))
        return result

    async def write(self, number: int, read: Callable[[], Iterator[StoredItem]]) -> None:
        def batches() -> Iterator[list[Result]]:
            batch, size = [], 0
            for item in read():
                batch.append(
                    Result(item.index, item.as_json(), functools.partial(self._codec.restore, item))
                )
                size += len(item.output)
                if size >= CHUNK_BYTES:
                    yield batch
                    batch, size = [], 0
            yield batch

        def chunks() -> Iterator[bytes]:
            try:
                yield from self._table.encode(batches)
            except (RuleError, TypeError, ValueError, AttributeError) as error:
                raise FileError(f"a result does not fit the return hint ({error}).") from error

        await self._attempt(lambda: self._folder.write_part(number, chunks()))

    async def finish(self, failures: Callable[[], Iterable[Json]], digest: str) -> None:
        def lines() -> Iterator[bytes]:
            return (encode(failure) + b"\n" for failure in failures())

        await self._attempt(lambda: self._folder.finish(lines()))
        self._host.context.record(LoopFact(self._fact, f"{self.target} {digest}"))

    def report(self) -> None:
        """Count it among the folders that the run has written."""
        self._host.context.stats.outputs.append(without_password(self._url))

    @functools.cached_property
    def _folder(self) -> OutputFolder:
        files, path = url_opener.get()(self._url)
        return OutputFolder(files, path, self._table.kind, self._owner)

    async def _attempt(self, operation: Callable[[], T]) -> T:
        def is_final(error: Exception) -> bool:
            return isinstance(error, FileError) or is_permanent(error) or self._host.is_closed

        def warn(error: Exception) -> None:
            log.warning("%s failed, and is tried again. %s", shown, type_and_text(error)[1])

        host, shown = self._host, without_password(self._url)
        try:
            return await host.on_thread(
                lambda: with_retries(operation, host.options.retry_seconds, is_final, warn)
            )
        except StoreError:
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, FileError) else f"{error!r}. Fix that."
            message = f"{shown} cannot be written: {cause} No result is lost: a resume writes them."
            failure = WorkflowExecutionError(at_line(self._line, message))
            host.stop(Stop(StopReason.OUTPUT_FAILED, str(failure)))
            raise failure from None
