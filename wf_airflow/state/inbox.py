"""Answers on their way to a task. The server adds them to its state store, and it only reads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from msgspec import Struct

from wf_core import RunStore
from wf_core.platform import Answered, encode, parse

# The XCom in which the server puts the number of answers, for the trigger to watch.
ANSWER_COUNT_XCOM: Final = "wf_answers"
_INDEX: Final = "answers"
_PAGE_BYTES: Final = 32_000


class _Index(Struct):
    run_id: str
    count: int = 0
    pages: int = 0


class Position(Struct, array_like=True, frozen=True):
    """So many answers have been read, the last of which was for this question."""

    count: int = 0
    last_id: str = ""


class Inbox:
    """The answers that the server has taken for one run.

    Pages of answers, and an index that is written last and makes them count.
    """

    def __init__(self, state: RunStore, run_id: str) -> None:
        self.count = 0
        self.position = Position()
        self._state = state
        self._run_id = run_id
        self._page = 0
        self._before_page = 0

    def read_new(self) -> list[Answered]:
        """The answers that this object has not given yet."""
        index = self._index()
        if index.count <= self.count:
            return []
        pages = [self._read_page(number) for number in range(self._page, index.pages)]
        answers, skipped = [answer for page in pages for answer in page], self._before_page
        # Only the last page may still grow, so the next read begins there.
        self._page, self._before_page = index.pages - 1, skipped + len(answers) - len(pages[-1])
        new, self.count = answers[self.count - skipped : index.count - skipped], index.count
        self.position = Position(self.count, new[-1].id)
        return new

    def has_more_than(self, count: int) -> bool:
        return self._index().count > count

    def read_after(self, position: Position) -> list[Answered]:
        """The answers that follow. Only the last pages are read, if the position is in them."""
        index = self._index()
        answers: list[Answered] = []
        wanted = index.count - position.count
        for number in reversed(range(index.pages)):
            answers[:0] = self._read_page(number)
            # An inbox that Airflow has emptied since has other answers at that position.
            if 0 <= wanted < len(answers) and answers[-wanted - 1].id == position.last_id:
                return answers[len(answers) - wanted :]
        return answers

    def add(self, answers: list[Answered]) -> int:
        """Store new answers.

        The caller holds the task instance's lock. Gives the number of answers in all.
        """
        index = self._index()
        number = max(index.pages - 1, 0)
        page = self._read_page(number) if index.pages else []
        size = len(encode(page))
        for answer in answers:
            if size > _PAGE_BYTES:
                self._state.write(f"{_INDEX}-{number}", encode(page))
                number, page, size = number + 1, [], 0
            page.append(answer)
            size += len(encode(answer))
        self._state.write(f"{_INDEX}-{number}", encode(page))
        self._state.write(
            _INDEX, encode(_Index(self._run_id, index.count + len(answers), number + 1))
        )
        return index.count + len(answers)

    def edit(self, change: Callable[[Answered], Answered]) -> None:
        """The caller holds the task instance's lock."""
        for number in range(self._stored_index().pages):
            page = self._read_page(number)
            if (changed := list(map(change, page))) != page:
                self._state.write(f"{_INDEX}-{number}", encode(changed))

    def remove(self) -> None:
        for number in range(self._stored_index().pages):
            self._state.delete(f"{_INDEX}-{number}")
        self._state.delete(_INDEX)

    def _index(self) -> _Index:
        """This run's index.

        Answers to a run that was started over count for nothing.
        """
        index = self._stored_index()
        return index if index.run_id == self._run_id else _Index(self._run_id)

    def _stored_index(self) -> _Index:
        data = self._state.read(_INDEX)
        return _Index("") if data is None else parse(data, _Index, "The task's inbox")

    def _read_page(self, number: int) -> list[Answered]:
        data = self._state.read(f"{_INDEX}-{number}") or b""
        return parse(data, list[Answered], "The task's inbox")
