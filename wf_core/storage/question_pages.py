"""A run's open questions, as they are stored: in pages, which an index describes.

A page is never changed. The index has a bit for each of its questions, which says whether that is
still open. So listing a few questions, or finding one, reads only a few pages.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Final

from msgspec import Meta, Struct

from wf_core.questions.models import InterruptRequest
from wf_core.storage.reader import StoredRun
from wf_core.storage.search import has_text
from wf_core.values import Json

PAGE_SIZE: Final = 60
INDEX: Final = "questions-index"
# Format 1 has all the questions in this one attachment.
WHOLE_LIST: Final = "questions"
_PAGES_PER_ID_LIST: Final = 40


class StoredQuestion(Struct, array_like=True):
    """`partly_hidden` names the fields of the draft of which people see only a part.

    `refused` has the fields of the last answer, if the run could not use that.
    """

    number: int
    request: InterruptRequest
    partly_hidden: list[str] = []
    refused: Json = {}


class Group(Struct, array_like=True):
    """The questions of one page that have the same step and assignees."""

    node_id: str
    kind: str
    assignees: list[str]
    open: Annotated[int, Meta(ge=0, lt=2**PAGE_SIZE)]


class QuestionPage(Struct, array_like=True):
    """A full page has its `ids` in a list apart, which is read only to find a question."""

    serial: int
    last_number: int
    first_asked_at: float
    last_asked_at: float
    groups: list[Group]
    ids: list[str] | None = None

    @property
    def name(self) -> str:
        return f"questions-{self.serial}"

    @property
    def name_of_ids(self) -> str:
        return f"questions-ids-{self.serial // _PAGES_PER_ID_LIST}"

    @property
    def open(self) -> int:
        return sum(group.open for group in self.groups)

    def close(self, position: int) -> None:
        for group in self.groups:
            group.open &= ~(1 << position)


def page_of(serial: int, questions: list[StoredQuestion]) -> QuestionPage:
    groups: dict[tuple[str, ...], Group] = {}
    requests = [question.request for question in questions]
    for position, each in enumerate(requests):
        new = Group(each.node_id, each.kind, each.assignees, 0)
        group = groups.setdefault((each.node_id, each.kind, *each.assignees), new)
        group.open |= 1 << position
    times, ids = [each.asked_at for each in requests], [each.id for each in requests]
    last = questions[-1].number
    return QuestionPage(serial, last, min(times), max(times), list(groups.values()), ids)


@dataclass(frozen=True)
class QuestionSelection:
    """Chooses questions. Only `text` makes it read every page."""

    takes: Callable[[Group], bool] = lambda _group: True
    asked_after: float = -math.inf
    asked_before: float = math.inf
    text: str = ""


class OpenQuestions:
    """Reads the pages of one run, each at most once."""

    def __init__(self, run: StoredRun) -> None:
        self._run = run
        self.pages = run.value(INDEX, list[QuestionPage], [])
        self._read: dict[int, list[StoredQuestion]] = {}
        self._id_lists: dict[str, dict[int, list[str]]] = {}
        whole = run.value(WHOLE_LIST, list[InterruptRequest], [])
        numbered = [StoredQuestion(number, each) for number, each in enumerate(whole, 1)]
        for start in range(0, len(numbered), PAGE_SIZE):
            self._read[start] = numbered[start : start + PAGE_SIZE]
            self.pages.append(page_of(start, self._read[start]))

    def requests(self) -> list[InterruptRequest]:
        return [question.request for question in self.select(QuestionSelection())]

    def questions_of(self, page: QuestionPage) -> list[StoredQuestion]:
        """All that it was written with, closed ones too."""
        if page.serial not in self._read:
            self._read[page.serial] = self._run.value(page.name, list[StoredQuestion], [])
        return self._read[page.serial]

    def find(self, ids: Collection[str]) -> dict[str, StoredQuestion]:
        """Those of these questions that are open."""
        return {each: self.questions_of(page)[at] for each, page, at in self._locate(ids)}

    def which_are_open(self, ids: Collection[str]) -> set[str]:
        return {each for each, _, _ in self._locate(ids)}

    def leave_out(self, ids: Collection[str]) -> None:
        """Take these for closed, as they have answers that the run has not stored yet."""
        for _, page, position in self._locate(ids):
            page.close(position)

    def _locate(self, ids: Collection[str]) -> Iterator[tuple[str, QuestionPage, int]]:
        missing = set(ids)
        for page in self.pages:
            if not missing:
                return
            listed = self._ids_of(page)
            for each in missing.intersection(listed):
                position = listed.index(each)
                if page.open >> position & 1:
                    missing.remove(each)
                    yield each, page, position

    def _ids_of(self, page: QuestionPage) -> list[str]:
        if page.ids is not None:
            return page.ids
        name = page.name_of_ids
        if name not in self._id_lists:
            self._id_lists[name] = self._run.value(name, dict[int, list[str]], {})
        return self._id_lists[name].get(page.serial, [])

    def groups(self) -> Iterable[Group]:
        return (group for page in self.pages for group in page.groups if group.open)

    def count(self, wanted: QuestionSelection) -> int:
        return sum(self._matches(page, wanted).bit_count() for page in self.pages)

    def select(
        self, wanted: QuestionSelection, *, after: int = 0, skip: int = 0
    ) -> Iterator[StoredQuestion]:
        """In the order that they were stored: those whose number is above `after`, less `skip`."""
        for page in self.pages:
            matches = self._matches(page, wanted) if page.last_number > after else 0
            if matches.bit_count() <= skip:
                skip -= matches.bit_count()
                continue
            found = [q for at, q in enumerate(self.questions_of(page)) if matches >> at & 1]
            yield from (question for question in found[skip:] if question.number > after)
            skip = 0

    def _matches(self, page: QuestionPage, wanted: QuestionSelection) -> int:
        if page.last_asked_at <= wanted.asked_after or page.first_asked_at > wanted.asked_before:
            return 0
        matches = sum(group.open for group in page.groups if wanted.takes(group))
        is_in_time = (
            wanted.asked_after < page.first_asked_at and page.last_asked_at <= wanted.asked_before
        )
        if not matches or (is_in_time and not wanted.text):
            return matches
        requests = (question.request for question in self.questions_of(page))
        return matches & sum(1 << at for at, each in enumerate(requests) if _fits(each, wanted))


def _fits(request: InterruptRequest, wanted: QuestionSelection) -> bool:
    if not wanted.asked_after < request.asked_at <= wanted.asked_before:
        return False
    shown = [request.id, request.frame_id, request.kind, request.payload, request.draft]
    return has_text(shown, wanted.text)
