"""What a callable carries is a part of its call, and only what can be trusted to stay the same."""

import asyncio
import dataclasses
import functools
import io
import logging
import string
import threading
from datetime import date
from pathlib import PurePath

import pytest
from pydantic import BaseModel, Field, SecretStr

import wf_core as wf
from tests.support.bodies import answer_all, execute, line_with, value_of
from wf_core.identity.carried import Inspector
from wf_core.identity.code import reading_of

paid = []


@pytest.fixture(autouse=True)
def _nothing_paid():
    paid.clear()


def pay(what):
    paid.append(str(what))
    return str(what)


def closure(value):
    async def fetch() -> str:
        return pay(value)

    return fetch


def closure_of_helper(value):
    def helper():
        return pay(value)

    def fetch() -> str:
        return helper()

    return fetch


def closure_without_source(value):
    names = {"pay": pay}
    exec("def make(value):\n def fetch():\n  return pay(value)\n return fetch", names)
    return names["make"](value)


async def fetch(value, suffix: str = "") -> str:
    return pay(value)


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Shop:
    def __init__(self, value):
        self.value = self.__private = value
        self.settings = Settings(value)

    def method(self) -> str:
        return pay(self.value)

    def by_helper(self) -> str:
        return pay(value_in(self))

    def by_property(self) -> str:
        return pay(self.shown)

    def by_private_name(self) -> str:
        return pay(self.__private)

    def by_inner_object(self) -> str:
        return pay(dataclasses.astuple(self.settings)[0])

    @passing_on
    def decorated(self) -> str:
        return pay(self.value)

    @wf.node
    async def handler(self) -> str:
        return pay(self.value)

    def __call__(self) -> str:
        return pay(self.value)

    @property
    def shown(self):
        return self.value


class Branch(Shop):
    def method(self) -> str:
        return super().method()


@dataclasses.dataclass(slots=True)
class Settings:
    value: object


def value_in(shop):
    return shop.value


KINDS = {
    "closure": closure,
    "closure as a handler": lambda value: wf.node(closure(value)),
    "closure of a helper": closure_of_helper,
    "closure without source": closure_without_source,
    "lambda": lambda value: lambda: pay(value),
    "partial": lambda value: wf.node(functools.partial(fetch, value)),
    "partial by name": lambda value: wf.node(functools.partial(fetch, value=value)),
    "callable object": Shop,
    "inherited method": lambda value: Branch(value).method,
    **{
        name: lambda value, name=name: getattr(Shop(value), name)
        for name in vars(Shop)
        if not name.startswith("_") and name != "shown"
    },
}


def job_of(*callables):
    async def job():
        results = [await wf.call(each) for each in callables]
        await wf.ask("go on")
        return results

    return job


def after_edit(before, after):
    return value_of(answer_all(job_of(*after), execute(job_of(*before))))


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_each_callable_keeps_its_own_result_when_their_order_changes(make):
    assert after_edit([make("a"), make("b")], [make("b"), make("a")]) == ["b", "a"]
    assert paid == ["a", "b"]


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_a_callable_that_carries_another_value_is_called_again_and_the_log_names_it(make, caplog):
    assert after_edit([make("a")], [make("b")]) == ["b"]
    assert "is not the one that was recorded" in caplog.text
    assert "value" in caplog.text.partition("recorded:")[2][:70] or "private" in caplog.text


@pytest.mark.parametrize(
    "values", [(1, 2), (1, 1.0), (date(2030, 1, 1), date(2030, 1, 2)), (("a",), ("b",))], ids=str
)
def test_numbers_and_other_values_that_cannot_change_count_as_text_does(values):
    callables = list(map(closure, values))
    assert after_edit(callables, callables[::-1]) == list(map(str, values[::-1]))


def test_the_text_that_a_librarys_object_was_made_with_counts_for_its_method():
    def bound(text):
        return string.Template(text).substitute, PurePath(text).as_posix

    assert after_edit([*bound("a"), *bound("b")], [*bound("b"), *bound("a")]) == [*"bbaa"]


def test_a_closure_that_is_made_anew_in_a_retry_loop_is_one_callable():
    async def job():
        url, headers = "a", {"accept": "text"}
        for _ in range(3):

            async def get() -> str:
                pay(url)
                raise ConnectionError(headers)  # noqa: B023

            with pytest.raises(ConnectionError):
                await wf.call(get)
            headers = dict(headers)
        await wf.ask("go on")

    assert answer_all(job, execute(job)).status == "completed"
    assert paid == ["a"] * 3


def calling(helper):
    def fetch() -> str:
        return pay(helper())

    return fetch


def holding(name):
    def make(value):
        client = type("Client", (), {})()
        setattr(client, name, value)

        def fetch() -> str:
            return pay(vars(client))

        return fetch

    return make


@pytest.mark.parametrize(
    ("make", "one", "other", "name"),
    [
        (closure, ["a"], ["b"], "value"),
        (closure, io.StringIO(), io.StringIO(), "value"),
        (closure, SecretStr("a"), SecretStr("b"), "value"),
        (holding("api_key"), "a", "b", "client.api_key"),
        (calling, lambda: "a", lambda: "b", "the code of <lambda>()"),
    ],
)
def test_two_callables_that_a_resume_could_not_tell_apart_stop_before_the_second(
    make, one, other, name
):
    async def job():
        await wf.call(make(one))
        await wf.call(make(other))  # here

    error = execute(job).error
    assert f"{line_with('here')}: this call of fetch() differs" in error
    assert f"only in {name}, " in error
    assert len(paid) == 1


def test_two_callables_may_differ_in_their_locks():
    async def job():
        return [await wf.call(closure(threading.Lock())) for _ in range(2)]

    assert len(value_of(execute(job))) == 2


@pytest.mark.parametrize(
    ("make", "one", "other"),
    [
        (closure, ["a"], ["b"]),
        (closure, {"a": 1}, {"a": 2}),
        (closure, SecretStr("a"), SecretStr("b")),
        (holding("api_key"), "a", "b"),
        (lambda v: lambda: pay(len(v)), {"Authorization": "a"}, {"Authorization": "b"}),
        (lambda v: lambda: pay(len(v)), {"a": 1, "b": 2}, {"b": 2, "a": 1}),
        (lambda v: wf.node(functools.partial(send, password=v)), "a", "b"),
    ],
)
def test_a_held_collection_or_a_replaced_secret_repeats_nothing(make, one, other):
    after_edit([make(one)], [make(other)])
    assert len(paid) == 1


async def send(password: str) -> str:
    return pay("sent")


@pytest.mark.parametrize("make", [KINDS["lambda"], KINDS["partial"]], ids=["lambda", "partial"])
def test_a_list_counts_for_a_lambda_and_a_partial(make):
    assert after_edit([make(["a"])], [make(["b"])]) == ["['b']"]


def test_a_number_counts_although_its_name_is_like_a_secrets():
    make = holding("max_tokens")
    assert after_edit([make(1)], [make(2)]) == ["{'max_tokens': 2}"]


def test_a_platform_may_name_more_secrets():
    assert Inspector().carried_by(holding("pin")("1234")).digests.keys() >= {"client.pin"}
    assert "client.pin" not in Inspector(["pin"]).carried_by(holding("pin")("1234")).digests


def bump(stats):
    stats.calls += 1


@dataclasses.dataclass
class Stats:
    calls: int = 0

    def add(self):
        self.calls += 1

    def __enter__(self):
        self.calls += 1

    def __exit__(self, *_):
        pass


class Tallying:
    calls = 0

    def __init__(self):
        self.stats, self.unread, self.seen = Stats(), object().__hash__(), {}

    def directly(self, number: int) -> int:
        self.calls += 1
        return int(pay(number + 0 * self.calls))

    def on_its_class(self, number: int) -> int:
        type(self).calls += 1
        return int(pay(number + 0 * self.calls))

    def by_alias(self, number: int) -> int:
        stats = self.stats
        stats.calls += 1
        logging.debug("%s", stats)
        return int(pay(number))

    def by_helper(self, number: int) -> int:
        bump(self.stats)
        logging.debug("%s", self.stats)
        return int(pay(number))

    def by_method(self, number: int) -> int:
        self.stats.add()
        return int(pay(number + 0 * self.stats.calls))

    def by_with(self, number: int) -> int:
        with self.stats:
            return int(pay(number))

    def in_a_dict(self, number: int) -> int:
        self.seen[number] = self.seen.get(number, 0) + 1
        return int(pay(number))

    @passing_on
    def decorated(self, number: int) -> int:
        self.calls += 1
        return int(pay(number + 0 * self.calls))


def tally_in_closure():
    count = 0

    def work(number: int) -> int:
        nonlocal count
        count += 1
        return int(pay(number + 0 * count))

    return work


def tally_in_partial():
    def work(log, number: int) -> int:
        log.append(number)
        return int(pay(number))

    return functools.partial(work, [])


def tally_without_source():
    names = {"pay": pay}
    exec(
        "class Made:\n calls = 0\n def __init__(self): self.seen = {}\n"
        " def work(self, number):\n  self.calls += 1\n  self.seen[number] = self.calls\n"
        "  return int(pay(number + 0 * self.calls))",
        names,
    )
    return names["Made"]().work


TALLIES = {
    "closure": tally_in_closure,
    "partial": tally_in_partial,
    "without source": tally_without_source,
    **{
        name: lambda name=name: getattr(Tallying(), name)
        for name in vars(Tallying)
        if not name.startswith("_") and name != "calls"
    },
}


@pytest.mark.parametrize("make", TALLIES.values(), ids=TALLIES)
def test_a_tally_repeats_nothing_on_a_resume_or_in_the_cache(make, tmp_path):
    def job_with(function, numbers):
        work = wf.node(cache=3600)(function)

        async def job():
            results = [await wf.call(work, number) for number in numbers]
            await wf.ask("go on")
            return results

        return job

    options = {"database": tmp_path / "cache"}
    run = execute(job_with(make(), [1, 2, 3]), **options)
    assert value_of(answer_all(job_with(make(), [1, 2, 3]), run)) == [1, 2, 3]
    execute(job_with(make(), [3, 2, 1]), **options)
    assert paid == ["1", "2", "3"]


def test_what_another_handler_of_the_object_sets_does_not_count():
    class Api:
        cursor = None

        @wf.node
        async def open(self) -> None:
            self.cursor = "first"

        @wf.node
        async def read(self) -> str:
            return pay(self.cursor)

    async def job():
        await (api := Api()).open()
        result = await api.read()
        await wf.ask("go on")
        return result

    assert value_of(answer_all(job, execute(job))) == "first"
    assert paid == ["first"]


def test_a_value_that_the_body_changes_between_two_calls_tells_them_apart():
    def job_with(values):
        async def job():
            shop, results = Shop(""), []
            for shop.value in values:
                results.append(await shop.handler())
            await wf.ask("go on")
            return results

        return job

    assert value_of(answer_all(job_with("ba"), execute(job_with("ab")))) == ["b", "a"]


class Customer(BaseModel):
    phone: str = Field(json_schema_extra={"trace": False})


def test_the_trace_shows_what_a_lambda_reads_but_no_hidden_or_held_value():
    async def job(customer: Customer):
        url = "shown"
        await wf.call(lambda: len(url + customer.phone))
        await wf.call(lambda: len(str(customer)))
        await wf.call(closure("held"))
        await wf.call(Shop("held").by_helper)

    trace = execute(job, {"customer": {"phone": "5550100"}}).trace
    inputs = [entry.resolved_input for entry in trace]
    assert inputs[0] == {"url": "shown"}
    assert "5550100" not in repr(inputs)
    assert "held" not in repr(inputs)


def test_two_lambdas_on_one_line_are_told_apart_by_their_code():
    async def job():
        a, b = "a", "b"
        first, second = lambda: pay(a + b), lambda: pay(b + a)
        return await asyncio.gather(wf.call(first), wf.call(second))

    assert value_of(execute(job)) == ["ab", "ba"]


def test_code_has_the_same_digest_in_every_version_of_python():
    def work(row, limit=7):
        return [f"{row['url']!r:>{limit}}" for _ in row["links"][1:] if len(row) < 3], {"a": b""}

    assert reading_of(work.__code__).digest == "138222a80805f7949095b258"


def test_source_that_is_not_that_of_the_running_code_is_not_read(tmp_path):
    def code_of(number):
        names = {}
        exec(compile(f"def work():\n    return {number}\n", file, "exec"), names)
        return names["work"].__code__

    file = tmp_path / "deployed.py"
    file.write_text("def work():\n    return 1\n")
    assert reading_of(code_of(1)).has_source
    assert not reading_of(code_of(2)).has_source
    assert reading_of(code_of(2)).digest != reading_of(code_of(3)).digest


def test_a_hidden_field_of_a_model_that_the_body_has_made_is_not_shown_for_a_lambda():
    async def job():
        customer = Customer(phone="5550100")
        await wf.call(lambda: len(customer.phone))

    assert "5550100" not in repr(execute(job).trace)


def test_the_log_does_not_show_an_argument_that_is_named_like_a_secret(caplog):
    after_edit(*([functools.partial(send, password=text)] for text in ("hunter2", "hunter3")))
    assert "password differs" in caplog.text
    assert "hunter" not in caplog.text
