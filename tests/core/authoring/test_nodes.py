"""A `@node` function as a document's handler."""

import functools

from pydantic import BaseModel

import wf_core as wf
from tests.support.documents import ASYNC, call, document, typed, typed_document


class Summary(BaseModel):
    text: str
    confidence: float


@wf.node
def increment(number: int) -> int:
    return number + 1


def test_a_node_checks_its_payload_and_stays_an_ordinary_function():
    @wf.node
    def shout(summary: Summary) -> Summary:
        return summary.model_copy(update={"text": summary.text.upper()})

    job = typed_document(typed("shout", whole=True, payload="input.given"))
    run = ASYNC.execute(job, {"given": {"text": "a", "confidence": 1}}, [shout])
    assert run.output["shout"] == {"text": "A", "confidence": 1}
    assert "confidence" in ASYNC.execute(job, {"given": {"text": "a"}}, [shout]).error
    assert increment(1) == 2


def test_a_node_gets_its_context_and_its_defaults(runtime):
    @wf.node
    def summarise(text: str, ctx, suffix: str = "!") -> str:
        return f"{text}{suffix} {ctx.retry_count}"

    job = typed_document(typed("summarise", text="input.text"))
    assert runtime.execute(job, {"text": "a"}, [summarise]).output["summarise"] == "a! 0"


def test_a_node_may_choose_one_of_its_outcomes(runtime):
    @wf.node(outcomes=["even", "odd"])
    def parity(value: int) -> wf.NodeResult:
        return wf.NodeResult(outcome="odd" if value % 2 else "even")

    job = document(call("parity", read="input.number"))
    job["edges"] = [{"from": "parity", "outcome": o, "to": wf.END} for o in ("even", "odd")]
    assert runtime.execute(job, {"number": 3}, [parity]).trace[-1].outcome == "odd"


def test_a_wrapper_around_a_node_is_called_with_the_nodes_arguments(runtime):
    doubled = functools.wraps(increment)(lambda number: 2 * increment(number))
    job = typed_document(typed("increment", number="input.number"))
    assert runtime.execute(job, {"number": 2}, [doubled]).output["increment"] == 6
