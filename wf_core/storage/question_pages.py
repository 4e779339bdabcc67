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

from wf_core.questions.answers import InterruptRequest
from wf_core.storage.reader import StoredRun
from wf_core.storage.search import has_text
from wf_core.values import Json, encode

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


# Keeps the stored pages of questions in step with a run. Each question is written a few times.

_PAGE_BYTES: Final = 500_000
# So many small pages of like size become one.
_MERGED_AT: Final = 8

Changes = dict[str, bytes | None]


class QuestionWriter:
    """The pages at the end that are not full are small. Only their questions are held here."""

    def __init__(self, run: StoredRun) -> None:
        stored = OpenQuestions(run)
        is_paged = INDEX in run.head.attachments
        self._pages = {page.serial: page for page in stored.pages if is_paged}
        self._small: dict[int, list[StoredQuestion]] = {}
        self._id_lists: dict[str, dict[int, list[str]]] = {}
        self._places: dict[str, tuple[QuestionPage, int]] = {}
        # What earlier sessions stored. It stays if this one would store the same.
        self._earlier: dict[str, int] = {}
        for page in self._pages.values():
            questions = stored.questions_of(page)
            self._note(page, questions)
            for position, question in enumerate(questions):
                if page.open >> position & 1:
                    self._earlier[question.request.id] = _hash_of(question)
        self._next_serial = max(self._pages, default=0) + 1
        self._last_number = max((page.last_number for page in self._pages.values()), default=0)
        self._changes: Changes = {WHOLE_LIST: None}

    @property
    def count(self) -> int:
        return len(self._places)

    def __contains__(self, question_id: str) -> bool:
        return question_id in self._places

    def update(self, open_ids: Collection[str], show: Callable[[str], StoredQuestion]) -> Changes:
        """The attachments that change. `show` gives a question as it is stored, with no number."""
        closed = [each for each in self._places if each not in open_ids]
        new = []
        for each in open_ids:
            if each not in self._places:
                new.append(show(each))
            elif each in self._earlier and self._earlier.pop(each) != _hash_of(show(each)):
                closed.append(each)
                new.append(show(each))
        for each in closed:
            self._close(each)
        if new:
            self._add(new)
        if closed or new:
            self._changes[INDEX] = encode(list(self._pages.values())) if self._pages else None
        changes, self._changes = self._changes, {}
        return changes

    def _close(self, question_id: str) -> None:
        self._earlier.pop(question_id, None)
        page, position = self._places.pop(question_id)
        page.close(position)
        if not page.open:
            self._remove(page)

    def _remove(self, page: QuestionPage) -> None:
        del self._pages[page.serial]
        self._changes[page.name] = None
        if self._small.pop(page.serial, None) is None:
            del self._id_lists[page.name_of_ids][page.serial]
            if not self._id_lists[page.name_of_ids]:
                self._changes[page.name_of_ids] = None

    def _add(self, new: list[StoredQuestion]) -> None:
        for question in new:
            self._last_number = question.number = self._last_number + 1
        questions = []
        for page in self._pages_to_merge(new):
            held = self._small[page.serial]
            questions += [each for at, each in enumerate(held) if page.open >> at & 1]
            self._remove(page)
        for of_page, is_full in _cut(questions + new):
            page = self._pages[self._next_serial] = page_of(self._next_serial, of_page)
            self._next_serial += 1
            page.ids = None if is_full else page.ids
            self._note(page, of_page)
            self._changes[page.name] = encode(of_page)
            if is_full:
                self._changes[page.name_of_ids] = encode(self._id_lists[page.name_of_ids])

    def _pages_to_merge(self, new: list[StoredQuestion]) -> list[QuestionPage]:
        """Small pages from the end. All of them if a page gets full, so that the order holds."""
        small = [self._pages[serial] for serial in self._small]
        count = len(new) + sum(page.open.bit_count() for page in small)
        size = len(encode([*self._small.values(), new])) if count < PAGE_SIZE else _PAGE_BYTES
        if size >= _PAGE_BYTES or len(small) >= 2 * _MERGED_AT:
            return small
        last = small[1 - _MERGED_AT :]
        are_tiny = all(len(self._small[page.serial]) < _MERGED_AT for page in last)
        return last if len(last) == _MERGED_AT - 1 and are_tiny else []

    def _note(self, page: QuestionPage, questions: list[StoredQuestion]) -> None:
        ids = [question.request.id for question in questions]
        if page.ids is None:
            self._id_lists.setdefault(page.name_of_ids, {})[page.serial] = ids
        else:
            self._small[page.serial] = questions
        self._places.update(
            (each, (page, at)) for at, each in enumerate(ids) if page.open >> at & 1
        )


def _cut(questions: list[StoredQuestion]) -> Iterator[tuple[list[StoredQuestion], bool]]:
    """The questions of each page, and whether that is full."""
    page: list[StoredQuestion] = []
    size = 0
    for question in questions:
        page.append(question)
        size += len(encode(question))
        if len(page) == PAGE_SIZE or size >= _PAGE_BYTES:
            yield page, True
            page, size = [], 0
    if page:
        yield page, False


def _hash_of(question: StoredQuestion) -> int:
    return hash(encode([question.request, question.partly_hidden, question.refused]))
