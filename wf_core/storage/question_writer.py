"""Keeps the stored pages of questions in step with a run. Each question is written a few times."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Final

from wf_core.storage.question_pages import (
    INDEX,
    PAGE_SIZE,
    WHOLE_LIST,
    OpenQuestions,
    QuestionPage,
    StoredQuestion,
    page_of,
)
from wf_core.storage.reader import StoredRun
from wf_core.values import encode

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
