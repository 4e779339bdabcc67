"""What a body sees of a failure, and what a retry makes again."""

import asyncio
import json
import sys
import traceback
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, ValidationError

import wf_core as wf
from tests.support.bodies import Service, execute, line_with, resume, value_of


class Response:
    text = "overloaded"


class ApiError(Exception):
    def __init__(self, response, *, status_code):
        super().__init__(response)
        self.response, self.status_code = response, status_code

    def __str__(self):
        return f"{self.status_code}: {self.response.text}"

    @property
    def reason(self):
        return self.response.text


class ServerError(ApiError):
    pass


def caught_live_and_replayed(error):
    seen = []

    @wf.node
    async def fail():
        raise error

    async def job():
        try:
            await fail()
        except Exception as caught:
            seen.append(caught)

    run = execute(job)
    assert resume(job, run).status == "completed"
    return seen


def test_a_failure_is_of_its_own_class_with_its_message_and_json_attributes():
    for error in caught_live_and_replayed(ServerError(Response(), status_code=503)):
        assert isinstance(error, ServerError)
        assert (str(error), error.status_code, error.reason) == (
            "503: overloaded",
            503,
            "overloaded",
        )
        assert error.response.text == "overloaded"
        with pytest.raises(AttributeError, match="Read its headers inside the handler"):
            _ = error.response.headers


class User:
    class NotFound(Exception):
        pass


class Order:
    class NotFound(Exception):
        pass


@dataclass(frozen=True)
class Declined(Exception):
    code: int


@pytest.mark.parametrize("cls", [User.NotFound, Order.NotFound, Declined])
@pytest.mark.slow
def test_nested_and_frozen_classes_are_found(cls):
    assert list(map(type, caught_live_and_replayed(cls(1)))) == [cls, cls]


def test_of_classes_that_a_library_makes_under_one_name_each_catches_the_failure():
    made = [type("Throttled", (OSError,), {}) for _ in range(2)]
    assert [isinstance(error, made[0]) for error in caught_live_and_replayed(made[0]())] == [
        True
    ] * 2


def invalid():
    class Row(BaseModel):
        count: int

    try:
        Row(count="many")
    except ValidationError as error:
        return error


@pytest.mark.parametrize(
    ("error", "read"),
    [
        (KeyError("a"), lambda e: (type(e), e.args, str(e))),
        (FileNotFoundError(2, "gone", "/a"), lambda e: (type(e), e.errno, e.filename, str(e))),
        (
            UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
            lambda e: (isinstance(e, UnicodeDecodeError), str(e)),
        ),
        (
            ExceptionGroup("both", [KeyError(1), OSError("x")]),
            lambda e: (str(e), repr(e.exceptions)),
        ),
        (invalid(), lambda e: (type(e), [(f["loc"], f["msg"]) for f in e.errors()])),
    ],
    ids=["key", "os", "unicode", "group", "pydantic"],
)
def test_well_known_exceptions_keep_what_code_reads_of_them(error, read):
    assert list(map(read, caught_live_and_replayed(error))) == [read(error)] * 2


def test_a_class_that_is_not_imported_is_replaced_by_its_nearest_base():
    @wf.node
    async def fail():
        raise ServerError(Response(), status_code=503)

    async def job():
        try:
            await fail()
        except ApiError as error:
            return [type(error).__name__, str(error)]

    dumped = json.dumps(wf.dump_run_state(execute(job)))
    renamed = dumped.replace(f'["{__name__}", "ServerError"]', '["this", "Gone"]')
    assert value_of(resume(job, wf.load_run_state(json.loads(renamed)))) == [
        "ApiError",
        "503: overloaded",
    ]
    assert "this" not in sys.modules


def test_a_failure_comes_after_the_retries_and_exit_does_not_end_the_process():
    attempts = []

    @wf.node(retry=1)
    async def leave():
        attempts.append(wf.context().retry_count)
        sys.exit(3)

    async def job():
        try:
            await leave()
        except RuntimeError as error:
            return str(error)

    assert (value_of(execute(job)), attempts) == ("the handler called exit(3)", [0, 1])


def with_fallback(service):
    async def item(name):
        try:
            return await service.work(f"large {name}")
        except ConnectionError:
            return await service.work(f"small {name}")

    return item


def test_a_caught_failure_stands_and_a_retried_item_makes_all_its_failed_calls_again():
    service = Service(down=["large a", "large b", "small b"])

    async def job():
        done = await wf.foreach(list("ab"), with_fallback(service), on_error="collect")
        return done.results

    run = resume(job, execute(job))
    assert (value_of(run), len(service.calls)) == (["small a"], 4)
    service.down.clear()
    assert value_of(resume(job, run)) == ["small a"]
    run = resume(job, run, retry_failed=True)
    assert (value_of(run), service.calls[4:]) == (["small a", "large b"], ["large b"])


def test_a_failure_that_is_caught_in_a_retry_stands_afterwards():
    service = Service(down=["large b", "small b"])

    async def job():
        return (await wf.foreach(list("ab"), with_fallback(service), on_error="skip")).results

    run = execute(job)
    service.down.remove("small b")
    run = resume(job, run, retry_failed=True)
    service.down.clear()
    assert value_of(resume(job, run, retry_failed=True)) == ["large a", "small b"]


def test_a_failed_run_retries_what_failed_it_and_keeps_a_fallback_that_worked():
    service = Service(down=["large a", "large b", "small b"])

    async def job():
        return [await with_fallback(service)(name) for name in "ab"]

    run = execute(job)
    assert 'failed at step "work": ConnectionError: small b is down' in run.error
    service.down.clear()
    assert value_of(resume(job, run)) == ["small a", "large b"]


def test_a_fallback_before_a_loop_stands_when_the_loop_fails():
    service = Service(down=["large a", "small a 2"])

    async def job():
        try:
            model = await service.work("large a")
        except ConnectionError:
            model = "small a"
        return (await wf.foreach(range(3), lambda n: service.work(f"{model} {n}"))).count

    run = execute(job)
    service.down.clear()
    assert (value_of(resume(job, run)), service.calls[4:]) == (3, ["small a 2"])


def test_gather_raises_the_same_one_of_two_failures_on_a_resume():
    service = Service(down=["slow", "quick"], delays={"slow": 0.02})

    async def job():
        try:
            await asyncio.gather(service.work("slow"), service.work("quick"))
        except ConnectionError as error:
            await asyncio.sleep(0.05)
            return str(error)

    run = execute(job)
    assert [value_of(run), value_of(resume(job, run))] == ["quick is down"] * 2


def test_a_failure_in_a_task_that_nothing_awaits_fails_its_item():
    service, tasks = Service(down=[1]), []

    async def item(number):
        tasks.append(asyncio.create_task(service.work(number)))

    async def job():
        return [f["message"] for f in (await wf.foreach([0, 1], item, on_error="skip")).failures]

    assert value_of(execute(job)) == ["1 is down"]


def test_a_run_that_fails_for_errors_that_it_has_gathered_retries_them():
    service = Service(down=[0])

    async def job():
        results = await asyncio.gather(*map(service.work, range(3)), return_exceptions=True)
        if any(isinstance(result, Exception) for result in results):
            raise ValueError("some have failed")
        return results

    run = resume(job, execute(job))
    service.down.clear()
    assert (value_of(resume(job, run)), service.calls) == ([0, 1, 2], [0, 1, 2, 0, 0])


def test_one_retry_is_enough_after_an_outage_that_failed_every_call_in_flight():
    service = Service(down=range(8), delays={n: 0.005 * n for n in range(8)})

    async def job():
        return (await wf.foreach(range(12), service.work, max_active=8)).results

    run = execute(job)
    assert (run.status, len(service.calls)) == ("failed", 8)
    service.down.clear()
    assert value_of(resume(job, run)) == list(range(12))


def test_a_bodys_own_exception_fails_its_item_with_a_traceback():
    async def item(number):
        return 1 / number  # here

    async def job(on_error: str):
        done = await wf.foreach([1, 0], item, on_error=on_error)
        return done.failures

    (failure,) = value_of(execute(job, {"on_error": "collect"}))
    assert failure == {
        "index": 1,
        "frame_id": "root:item:1",
        "node_id": "item",
        "error_type": "ZeroDivisionError",
        "message": "division by zero",
        "item": 0,
    }
    with pytest.raises(wf.WorkflowExecutionError, match='item 1 of "item"') as raised:
        wf.execute_workflow(wf.workflow(job), {"on_error": "fail"})
    last = traceback.extract_tb(raised.value.__cause__.__traceback__)[-1]
    assert f"{last.filename}:{last.lineno}" == line_with("here")


def test_a_failed_item_whose_code_is_fixed_goes_on_with_no_call_repeated():
    service, is_fixed = Service(), False

    async def item(number):
        return await service.work(number) / (number or is_fixed)

    async def job():
        return (await wf.foreach([1, 0], item, on_error="collect")).count

    run, is_fixed = execute(job), True
    assert (value_of(run), value_of(resume(job, run)), service.calls) == (1, 2, [1, 0])


def test_stop_run_is_not_caught_by_a_body():
    @wf.node
    async def refuse():
        raise wf.StopRun("the key is revoked")

    async def job():
        try:
            await refuse()
        except Exception:
            return "caught"

    async def stopping():
        await wf.foreach([1], raising, on_error="collect", max_failures=5)

    async def raising(_):
        raise wf.StopRun("the key is revoked")

    for function in (job, stopping):
        assert "stopped it: the key is revoked" in execute(function).error


class Shop:
    """Reserves seats, and releases them."""

    def __init__(self):
        self.held, self.keys, self.pay = set(), [], Service(down=["b"])

        @wf.node
        async def reserve(name: str) -> str:
            self.keys.append(wf.context().idempotency_key)
            self.held.add(seat := f"{name}{len(self.keys)}")
            return seat

        @wf.node(undoes=reserve)
        async def release(seat: str) -> None:
            self.held.remove(seat)

        self.reserve, self.release = reserve, release

    async def book(self, name):
        seat = await self.reserve(name)
        try:
            await self.pay.work(name)
        except ConnectionError:
            await self.release(seat)
            raise
        return seat


@pytest.mark.parametrize("in_loop", [True, False])
def test_a_retry_goes_back_to_before_an_undone_call_with_a_new_key(in_loop):
    shop, service = Shop(), Service()

    async def item(name):
        await service.work(f"before {name}")
        return await shop.book(name)

    async def job():
        if in_loop:
            return (await wf.foreach(list("ab"), item, on_error="collect")).results
        return [await item("a"), await item("b")]

    run = resume(job, execute(job), retry_failed=True)
    assert shop.held == {"a1"}
    shop.pay.down.clear()
    run = resume(job, run, retry_failed=True)
    assert value_of(resume(job, run, retry_failed=True)) == ["a1", "b4"]
    assert (shop.held, len(set(shop.keys)), len(service.calls)) == ({"a1", "b4"}, 4, 2)


def test_only_the_undone_one_of_concurrent_reservations_is_made_again():
    shop = Shop()

    async def job():
        results = await asyncio.gather(*map(shop.book, "abc"), return_exceptions=True)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    run = execute(job)
    shop.pay.down.clear()
    assert value_of(resume(job, run)) == ["a1", "b4", "c3"]
    assert shop.pay.calls == ["a", "b", "c", "b"]


def test_what_one_loop_reserved_and_another_released_is_reserved_again():
    shop = Shop()

    async def job():
        seats = (await wf.foreach(list("xy"), shop.reserve)).results
        try:
            await shop.pay.work("b")
        except ConnectionError:
            await wf.foreach(seats, shop.release)
            raise
        return seats

    run = execute(job)
    shop.pay.down.clear()
    assert (value_of(resume(job, run)), shop.held) == (["x3", "y4"], {"x3", "y4"})


def test_a_later_reservation_that_was_not_released_is_not_made_again():
    shop = Shop()

    async def job():
        first, second = await shop.reserve("x"), await shop.reserve("y")
        try:
            await shop.pay.work("b")
        except ConnectionError:
            await shop.release(first)
            raise
        return [first, second]

    run = execute(job)
    shop.pay.down.clear()
    assert (value_of(resume(job, run)), shop.held) == (["x3", "y2"], {"x3", "y2"})
