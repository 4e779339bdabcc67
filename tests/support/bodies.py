"""Short ways to run a body, to stop it, and to resume it from its dumped form."""

import asyncio
import inspect

import wf_core as wf
from tests.support.documents import through_json


def execute(function, workflow_input=None, **options):
    """Run an `async def`. A run that fails is returned."""
    workflow = _as_workflow(function)
    return _within_limit(wf.execute_workflow_result_async(workflow, workflow_input, **options))


def resume(function, run, **options):
    workflow = _as_workflow(function)
    return _within_limit(wf.resume_workflow_result_async(workflow, through_json(run), **options))


def answer_all(function, run, payload=None, outcome="submitted", **options):
    answers = {question.id: wf.Answer(outcome, payload or {}) for question in run.interrupts}
    return resume(function, run, answers=answers, **options)


def value_of(run):
    assert (run.status, run.error) == ("completed", None)
    return run.output["value"]


def _as_workflow(function):
    """All versions of a test's function are the same workflow."""
    function.__name__ = "job"
    return wf.workflow(function)


def _within_limit(coroutine):
    async def run():
        async with asyncio.timeout(60):
            return await coroutine

    return asyncio.run(run())


def line_with(text):
    """`file:line` of the line in the calling test that ends with this comment."""
    frame = inspect.currentframe().f_back
    lines, first = inspect.getsourcelines(frame)
    number = next(n for n, line in enumerate(lines, first) if line.rstrip().endswith(f"# {text}"))
    return f"{frame.f_code.co_filename}:{number}"


class Service:
    """A paid service. `work` is its handler, and raises for the values that are `down`."""

    def __init__(self, down=(), delays=None, error=ConnectionError, **options):
        self.calls, self.keys, self.down = [], [], set(down)
        self.in_flight = self.peak = 0

        @wf.node(**options)
        async def work(value):
            self.calls.append(value)
            self.keys.append(wf.context().idempotency_key)
            self.in_flight += 1
            self.peak = max(self.peak, self.in_flight)
            await asyncio.sleep((delays or {}).get(value, 0))
            self.in_flight -= 1
            if value in self.down:
                raise error(f"{value} is down")
            return value

        self.work = work
