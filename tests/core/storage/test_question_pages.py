"""Open questions are stored in pages, which cost the same however many there are."""

from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import wf_core as wf
from tests.support.sources import Stored
from tests.support.stores import MemoryStore
from wf_core.storage.question_pages import (
    OpenQuestions,
    QuestionSelection,
    QuestionWriter,
    StoredQuestion,
)


class Attachments:
    """Stands for a stored run."""

    def __init__(self):
        self.head, self.written, self.reads = SimpleNamespace(attachments={}), 0, 0

    def value(self, name, kind, default):
        data = self.head.attachments.get(name)
        self.reads += data is not None
        return default if data is None else msgspec.json.decode(data, type=kind)

    def update(self, writer, numbers, text=""):
        def show(name):
            kind, shown = "ab"[int(name) % 2], {"text": text}
            request = wf.InterruptRequest(
                name, "", "", kind, shown, [], {}, {}, [], [], float(name)
            )
            return StoredQuestion(0, request)

        for name, data in writer.update(dict.fromkeys(map(str, numbers)), show).items():
            self.written += len(data or b"")
            self.head.attachments.pop(name, None)
            if data is not None:
                self.head.attachments[name] = data


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.sampled_from([0, 1, 1, 3, 70]), st.integers(1, 9), st.booleans()), max_size=30
    )
)
@pytest.mark.slow
def test_the_pages_always_hold_what_is_open_in_order(steps):
    run, asked, count = Attachments(), [], 0
    writer = QuestionWriter(run)
    for added, closing_every, is_new_session in steps:
        asked = [n for n in asked if closing_every > 3 or n % closing_every]
        asked, count = [*asked, *range(count, count + added)], count + added
        writer = QuestionWriter(run) if is_new_session else writer
        run.update(writer, asked)

        stored = OpenQuestions(run)
        assert [int(each.id) for each in stored.requests()] == asked
        assert stored.which_are_open(list(map(str, range(count)))) == set(map(str, asked))
        wanted = QuestionSelection(lambda group: group.kind == "a", asked_after=count / 2)
        expected = [n for n in asked if n % 2 == 0 and n > count / 2]
        assert stored.count(wanted) == len(expected)
        assert [int(each.request.id) for each in stored.select(wanted, skip=3)] == expected[3:]
    run.update(writer, [])
    assert run.head.attachments == {}


def test_questions_that_come_and_go_one_by_one_are_written_a_few_times():
    run = Attachments()
    writer = QuestionWriter(run)
    for count in range(600):
        run.update(writer, range(count + 1), "x" * 2000)
    for count in range(0, 600, 10):
        run.update(QuestionWriter(run), range(count, 600), "x" * 2000)
    assert run.written < 5 * 600 * 2000


def test_finding_or_listing_a_few_reads_a_few_pages():
    run = Attachments()
    run.update(QuestionWriter(run), range(5000))
    stored = OpenQuestions(run)
    assert stored.count(QuestionSelection()) == 5000
    assert next(stored.select(QuestionSelection(), skip=4000)).request.id == "4000"
    assert stored.find(["77"])["77"].request.id == "77"
    assert run.reads == 4


def test_a_question_that_a_later_session_shows_otherwise_is_stored_again():
    def job_for(assignee):
        async def job():
            await wf.ask("check", assignees=[assignee])

        return job

    stored = Stored(MemoryStore())
    for assignee in ("legal", "finance"):
        stored.run(job_for(assignee))
        assert [each.assignees for each in OpenQuestions(stored.stored).requests()] == [[assignee]]
