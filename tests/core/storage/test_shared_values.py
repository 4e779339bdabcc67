"""Large values are stored once, and come back exactly."""

import base64
import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import wf_core as wf
from tests.support.generated import examples
from tests.support.sources import Stored, numbers
from tests.support.stores import MemoryStore
from wf_core.errors import DamagedError
from wf_core.journal.records import Called
from wf_core.storage import shared_values, writer
from wf_core.storage.background import SaveOptions
from wf_core.storage.browsing import Filter, Trace, entry_of
from wf_core.storage.privacy import Privacy
from wf_core.storage.shared_values import SharedValues, Sharing, reference_to
from wf_core.values import decode, encode_lines


def text_of(seed, length):
    return base64.b64encode(random.Random(seed).randbytes(length))[:length].decode()


def vector_of(seed):
    dice = random.Random(seed)
    return [-0.0, 5e-324, 1e22, *(dice.gauss(0, 1) for _ in range(1533))]


@pytest.fixture(autouse=True)
def _many_segments(monkeypatch):
    monkeypatch.setattr(writer, "FULL_BYTES", 30_000)
    monkeypatch.setattr(writer, "INDEX_AFTER", 3)
    monkeypatch.setattr(shared_values, "_SEGMENTS_KEPT", 2)


def repeated(parts):
    return st.builds(lambda part, times: part * times, parts, st.integers(1, 300))


FLOATS = st.floats(allow_nan=False, allow_infinity=False)
LEAVES = st.one_of(
    st.none() | st.integers() | FLOATS,
    repeated(st.text('é\t\n\0"\\[]1n', max_size=12)),
    repeated(st.lists(FLOATS | st.integers(), max_size=2)),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=20) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=20,
)


@examples(200)
@given(st.lists(VALUES, min_size=1, max_size=3))
@pytest.mark.slow
def test_any_json_comes_back_byte_for_byte(values):
    shared = SharedValues([], None, "The run")
    lines = encode_lines([["row", {"value": value}] for value in values * 2])
    for adds in (True, False):
        shortened = Sharing(shared, adds=adds).lines(lines)
        assert shared.expand(shortened) == lines
        assert all("value" in decode(line)[1] for line in shortened.splitlines())


@pytest.mark.parametrize("form", ["{prompt}", "{prompt} {number}", "{number} {prompt}"])
def test_a_prompt_is_stored_once_and_is_whole_in_every_row(form):
    prompt = "\n".join(text_of(line, 50 + line % 70) for line in range(600))

    @wf.node
    async def ask(number: int, text: str) -> int:
        return number

    async def job():
        await wf.foreach(range(100), lambda n: ask(n, form.format(prompt=prompt, number=n)))

    stored = Stored(MemoryStore())
    run = stored.run(job)
    assert stored.stored.head.size < 2 * len(prompt)
    texts = [entry.resolved_input["text"] for entry in run.trace if entry.node_id == "ask"]
    assert texts == [form.format(prompt=prompt, number=number) for number in range(100)]
    found = Trace([stored.stored]).rows(Filter(text=text_of(300, 50).upper()))
    assert [entry_of(row)["resolved_input"]["text"] for _, row in found] == texts


@pytest.mark.parametrize(
    ("length", "join"), [(1000, list), (60, list), (1000, "\n".join)], ids=["long", "short", "text"]
)
@pytest.mark.slow
def test_a_conversation_takes_room_in_step_with_its_length_also_over_resumes(length, join):
    @wf.node
    async def reply(seed: int, said: list[str] | str) -> str:
        return text_of(seed, length)

    async def talk(number):
        said = []
        for turn in range(turns):
            said.append(await reply(1000 * number + turn, join(said)))
        return len(said)

    async def job():
        await wf.foreach(range(3), talk, max_active=3)

    stored, sizes = Stored(MemoryStore()), []
    for turns in (40, 80, 120, 160):  # noqa: B007 - the body reads it
        run = stored.run(job)
        sizes.append(stored.stored.head.size)
    assert sizes[-1] < min(5 * sizes[0], 3 * 160 * (2 * length + 200))
    last = [entry for entry in run.trace if entry.node_id == "reply"][-1]
    number = int(last.frame_id[-1])
    assert last.resolved_input["said"] == join(
        text_of(1000 * number + t, length) for t in range(159)
    )


@pytest.mark.parametrize("items", [numbers, range])
@pytest.mark.slow
def test_vectors_are_stored_once_as_doubles_and_are_exactly_equal(items):
    calls = []

    @wf.node
    async def embed(number: int) -> list[float]:
        calls.append(number)
        return vector_of(number)

    async def job():
        return list((await wf.foreach(items(40), embed, max_active=4)).results)

    stored = Stored(MemoryStore())
    for _ in range(2):
        output = stored.run(job).output
        assert repr(output) == repr({"value": list(map(vector_of, range(40)))})
        assert stored.stored.head.size < 1.1 * 40 * 1536 * 8
        assert decode(stored.stored.attachment("output")) == output
    assert len(calls) == 40


def test_results_that_repeat_old_values_are_read_in_one_pass(monkeypatch):
    monkeypatch.setattr(shared_values, "_REACH", 2)
    monkeypatch.setattr(shared_values, "_SEGMENTS_KEPT", 6)
    reads = []

    class Counting(MemoryStore):
        def read(self, name):
            reads.append(name)
            return super().read(name)

    @wf.node
    async def search(number: int) -> list[str]:
        return [text_of(each, 1000) for each in (number, random.Random(number).randint(0, number))]

    async def job():
        await wf.foreach(range(600), search, max_active=20)

    stored = Stored(Counting())
    stored.run(job, saving=SaveOptions(strict=True))
    run = stored.stored
    reads.clear()
    assert sum(type(record) is Called for record in run.journal({})) == 600
    count_read, count = len(reads), len(run.segments())
    assert (count > 15, count_read < count + 5) == (True, True)


class Hiding(Privacy):
    encrypts = True

    def encrypt(self, data):
        return data[::-1]

    decrypt = encrypt

    def may_hold_secret(self, encoded):
        return b"password" in encoded

    def mask(self, value):
        return {"value": "***"} if isinstance(value, dict) else value


def test_neither_a_masked_value_nor_its_hash_is_among_the_shared_ones():
    @wf.node
    async def fetch(seed: int) -> str:
        return "password" * (seed == 1) + text_of(seed, 500)

    async def job():
        return [await fetch(0), await fetch(1)]

    stored = Stored(MemoryStore())
    stored.stores = replace(stored.stores, privacy=Hiding())
    for _ in range(2):
        assert stored.run(job).output["value"] == [text_of(0, 500), "password" + text_of(1, 500)]
    values = stored.stored.shared_values
    assert (values.count, decode(values.expand(reference_to(0)))) == (1, text_of(0, 500))


def test_a_reference_to_nothing_or_to_itself_is_damage():
    values = SharedValues([], None, "The run")
    values.add(b"key", reference_to(0))
    for number, cause in ((0, "refers to a later one"), (1, "is missing")):
        with pytest.raises(DamagedError, match=cause):
            values.expand(reference_to(number))
