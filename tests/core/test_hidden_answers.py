"""A document's answer may have hidden fields, as its input may."""

import pytest

from tests.support.documents import ask, call, document

SCHEMA = {"type": "object", "properties": {"name": {}, "pin": {"trace": False}}}


@pytest.mark.parametrize(("source", "read"), [(".", "state.got.pin"), ("pin", "state.got")])
def test_a_field_that_the_answers_schema_hides_is_used_but_not_traced(runtime, source, read):
    question = ask("ask", read=None, resume_schema=SCHEMA)
    question["resume"] = [{"source": source, "target": "state.got"}]
    steps = question, call("use", read=read)
    job = document(*steps, state={"got": {}})
    used = []
    handlers = {"use": lambda payload, _ctx: used.append(payload["value"])}
    run = runtime.execute(job, {}, handlers)
    run = runtime.resume(job, run, handlers, resume_payload={"name": "Ada", "pin": "made-up-pin"})

    assert used == ["made-up-pin"]
    assert "made-up-pin" not in repr(run.trace)
    assert "Ada" in repr(run.trace)
