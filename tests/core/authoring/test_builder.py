import functools
import inspect

import pytest
from pydantic import BaseModel

import wf_core as wf
from tests.support.documents import ASYNC, through_json
from wf_core import flow, node


class Summary(BaseModel):
    text: str
    confidence: float


@node
async def fetch(url: str) -> str:
    if url == "gone":
        raise wf.PermanentError("404")
    return url.upper()


@node
def summarise(text: str, ctx, suffix: str = "!") -> Summary:
    return Summary(text=text + suffix, confidence=len(text) / 4 + ctx.retry_count)


@node
def increment(number: int) -> int:
    return number + 1


@node(outcomes=["even", "odd"])
def parity(number: int) -> wf.NodeResult:
    return wf.NodeResult(outcome="odd" if number % 2 else "even")


@flow.workflow
def digest(urls: list[str]):
    with flow.foreach(urls, max_active=16, on_error="collect") as each:
        summary = summarise(fetch(each.item))
        with flow.when(summary.confidence < 0.8):
            flow.assign(summary, flow.ask("review", summary, answer=Summary).payload)
        each.keep(summary.text)
    return {"summaries": each.results, "failures": each.failures}


def test_a_loop_with_a_question_and_collected_failures(runtime):
    run = runtime.execute(digest, {"urls": ["long", "a", "gone", "longer"]})
    assert run.interrupt.payload == {"text": "A!", "confidence": 0.25}
    done = runtime.resume(
        digest, through_json(run), resume_payload={"text": "mended", "confidence": 1}
    )
    assert done.output["summaries"] == ["LONG!", "mended", "LONGER!"]
    assert [(f["item"], f["message"]) for f in done.output["failures"]] == [("gone", "404")]


def test_a_built_workflow_is_an_ordinary_document_whose_handlers_can_be_faked():
    plain = wf.Workflow.model_validate_json(digest.model_dump_json())
    assert plain == digest
    fake = {"fetch": lambda _payload, _ctx: {"value": "fake"}}
    assert ASYNC.execute(digest, {"urls": ["x"]}, fake).output["summaries"] == ["fake!"]
    assert "unknown_node_def" in {e.code for e in wf.validate_workflow(plain, fake).errors}


def test_cycles_forks_and_outcomes_nest_as_they_read(runtime):
    @flow.workflow
    def rounds(start: int = 0):
        count, label = flow.variable(start), flow.variable(None)
        with flow.repeat() as cycle:
            flow.assign(count, increment(count))
            with flow.foreach([count, 10]) as each:
                each.keep([each.index, each.item])
            cycle.exit_when((count >= 3) & ~(count == 4))
            flow.wait(0)
        with flow.parallel():
            with flow.branch():
                higher = increment(count)
            with flow.branch():
                with flow.when(flow.outcome(parity(count)) == "odd"):
                    flow.assign(label, "odd")
                with flow.otherwise():
                    flow.assign(label, "even")
        return {"higher": higher, "label": label, "last": each.results}

    assert runtime.execute(rounds, {}).output == {
        "higher": 4,
        "label": "odd",
        "last": [[0, 3], [1, 10]],
    }
    assert runtime.execute(rounds, {"start": 5}).output["label"] == "even"


def test_each_outer_item_collects_its_own_inner_results(runtime):
    @flow.workflow
    def grid(rows: list[list[int]]):
        with flow.foreach(rows, max_active=2) as row:
            with flow.foreach(row.item, max_active=2) as cell:
                cell.keep(increment(cell.item))
            row.keep(cell.results)
        return {"rows": row.results}

    assert runtime.execute(grid, {"rows": [[1, 2], [], [3]]}).output == {"rows": [[2, 3], [], [4]]}


def python_if(n: int):
    if increment(n) > 1:  # here
        increment(n)


def python_for(urls: list[str]):
    for url in urls:  # here
        fetch(url)


def formatted(n: int):
    fetch(f"page/{n}")  # here


def misspelt(text: str):
    increment(summarise(text).confidnce)  # here


def escaped(urls: list[str]):
    with flow.foreach(urls) as each:
        page = fetch(each.item)
    summarise(page)  # here


def wrong_argument(n: int):
    increment(n, by=2)  # here


def bad_option(urls: list[str]):
    with flow.foreach(urls, max_active=0) as each:  # here
        fetch(each.item)


def whole_reply(text: str):
    flow.assign(text, flow.ask("check"))  # here


def whole_loop(urls: list[str]):
    with flow.foreach(urls) as each:
        each.keep({"page": each})  # here


def whole_list(urls: list[str]):
    fetch(urls)  # here


def nothing_kept(urls: list[str]):
    with flow.foreach(urls) as each:
        fetch(each.item)
    flow.variable(each.results)  # here


def unmarked(url: str):
    async def download(url):
        return url

    summarise(download(url))  # here


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (python_if, "flow.when"),
        (python_for, "flow.foreach"),
        (formatted, "@node"),
        (misspelt, 'Did you mean "confidence"'),
        (escaped, "keep()"),
        (wrong_argument, "'by'"),
        (bad_option, "max_active"),
        (whole_reply, ".payload"),
        (whole_loop, ".item"),
        (whole_list, "flow.foreach"),
        (nothing_kept, "keep("),
        (unmarked, "download() is not a handler"),
    ],
)
def test_a_mistake_points_at_the_users_own_line(function, remedy):
    lines, first = inspect.getsourcelines(function)
    line = first + next(number for number, text in enumerate(lines) if "# here" in text)
    with pytest.raises(wf.WorkflowExecutionError) as raised:
        flow.workflow(function)
    assert f"{__file__}:{line}: " in str(raised.value)
    assert remedy in str(raised.value)


def test_a_node_checks_its_payload_and_stays_an_ordinary_function():
    @node
    def shout(summary: Summary) -> Summary:
        return summary.model_copy(update={"text": summary.text.upper()})

    @flow.workflow
    def loud(given):
        return shout(given)

    given = {"text": "a", "confidence": 1}
    assert ASYNC.execute(loud, {"given": given}).output == {"text": "A", "confidence": 1}
    assert "confidence" in ASYNC.execute(loud, {"given": {"text": "a"}}).error
    assert increment(1) == 2


def test_a_wrapper_around_a_node_is_called_with_the_nodes_arguments(runtime):
    @flow.workflow
    def once(number: int):
        return {"result": increment(number)}

    doubled = functools.wraps(increment)(lambda number: 2 * increment(number))
    assert runtime.execute(once, {"number": 2}, [doubled]).output == {"result": 6}
