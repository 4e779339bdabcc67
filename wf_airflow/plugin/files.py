"""Serves the files that questions show. A file is found only by way of a question that has it."""

from dataclasses import replace
from typing import Annotated, Any, Final
from urllib.parse import quote

from fastapi import APIRouter, Query, Response

from wf_airflow.plugin import access
from wf_airflow.plugin.access import OWN, Task, User, needs
from wf_airflow.server.database import RefusedError, transaction
from wf_airflow.server.questions import questions_of
from wf_airflow.server.runs import TaskRun, require_run, retry_read
from wf_airflow.state.encryption import Encryption
from wf_core.platform import FILE_MARK, decode, name_of_file, shown_files

router = APIRouter()

# A browser runs no script of these in an `img` or an `audio`. Others are sent as plain bytes.
_SHOWN_TYPES: Final = frozenset(
    {
        *(f"image/{kind}" for kind in ("png", "jpeg", "gif", "webp", "avif", "bmp", "svg+xml")),
        *(
            f"audio/{kind}"
            for kind in ("mpeg", "mp4", "ogg", "wav", "x-wav", "flac", "aac", "webm")
        ),
    }
)
# Should a browser open one as a page after all, it has no origin, no script and no network.
_POLICY: Final = "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"


@router.get(
    f"{OWN}{access.TASK_PATH}/file",
    dependencies=needs(access.READ_QUESTIONS),
    include_in_schema=False,
)
def file_of_question(
    task: Task,
    user: User,
    checksum: str,
    part: Annotated[str, Query(pattern=r"^(|pages|\d{1,4})$")] = "",
    question: str = "",
    row: Annotated[int | None, Query(ge=0, lt=10**15)] = None,
) -> Response:
    """`question` is an open one, and `row` the place of an answered one in the trace."""
    if row is not None and not access.may(user, access.READ_RUN, task.dag_id):
        raise RefusedError(403, "You may not read this task. Ask an administrator for that.")

    def read() -> Response:
        shown: Any = None
        if row is None:
            asking = questions_of(session, task)
            run, found = asking.run, asking.open.find([question]).get(question)
            shown = found and [found.request.payload, found.request.draft]
        elif (
            traced := (run := require_run(session, task)).trace().row_at(row)
        ) and traced.question:
            shown = [decode(traced.resolved_input), decode(traced.question.draft)]
        file = next((each for each in shown_files(shown) if each[FILE_MARK] == checksum), None)
        data = None if file is None else _stored(run, name_of_file(checksum, part))
        if file is None or data is None:
            raise RefusedError(404, "The run has no copy of this file, or its question has closed.")
        return _response(data, file["name"], file["media_type"], part)

    with transaction() as session:
        return retry_read(read)


def _stored(run: TaskRun, name: str) -> bytes | None:
    for stored in (run.stored, *run.upstream_runs()):
        if (entry := stored.find_named(name)) is not None:
            with_key = replace(stored, stores=replace(stored.stores, privacy=Encryption()))
            return with_key.named_blob(entry)
    return None


def _response(data: bytes, name: str, media_type: str, part: str) -> Response:
    if part:
        media_type = "image/jpeg" if part.isdecimal() else "application/json"
    elif media_type not in _SHOWN_TYPES:
        media_type = "application/octet-stream"
    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}",
        "Content-Security-Policy": _POLICY,
        "Cross-Origin-Resource-Policy": "same-origin",
    }
    return Response(data, 200, headers, media_type)
