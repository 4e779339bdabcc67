"""A file in an agent's prompt, and as a tool's result."""

import asyncio

import pytest
from pydantic_ai import BinaryContent

import wf_core as wf
from tests.support.agents import Script
from tests.support.bodies import answer_all, execute, value_of
from tests.support.paying import DAY
from wf_core.ai import Durability
from wf_core.values.files import found_in


def what_it_sees(messages):
    found = found_in(messages, BinaryContent)
    return " ".join(f"{each.identifier} {each.media_type} {each.data.decode()}" for each in found)


def test_the_model_gets_the_bytes_and_the_run_keeps_only_a_reference(tmp_path):
    (tmp_path / "a.png").write_text("picture" * 1000)
    script = Script(lambda messages: what_it_sees(messages)[:23])
    agent = script.agent()

    async def job():
        result = await agent.run(["Read this", wf.File(tmp_path / "a.png")])
        await wf.ask("go on")
        return result.output

    run = execute(job)
    (tmp_path / "a.png").unlink()
    assert value_of(answer_all(job, run)) == "a.png image/png picture"
    assert (script.requests, len(str(wf.dump_run_state(run))) < 7000) == ([0], True)


@pytest.mark.parametrize("options", [{}, {"durable": False}])
def test_a_tool_may_return_a_file_or_new_bytes(tmp_path, options):
    (tmp_path / "a.pdf").write_text("A")
    agent = Script([("fetch", {})], [("approved", {})], what_it_sees).agent()

    @agent.tool_plain(**options)
    async def fetch() -> list[wf.File]:
        return [wf.File(tmp_path / "a.pdf"), wf.File(b"B", "b.png")]

    @agent.tool_plain(requires_approval=True)
    def approved() -> str:
        return "fine"

    async def job():
        return (await agent.run("Look")).output

    run = answer_all(job, execute(job), outcome="approve")
    assert value_of(run) == "a.pdf application/pdf A b.png image/png B"


def test_the_cache_knows_a_prompt_s_file_by_its_content(tmp_path):
    script = Script(what_it_sees)
    agent, outputs = script.agent(durability=Durability(cache=DAY)), []
    for night, text in enumerate("AAB"):
        (folder := tmp_path / str(night)).mkdir()
        (folder / "a.png").write_text(text)

        async def job():
            return (await agent.run([wf.File(folder / "a.png")])).output[-1]

        outputs.append(value_of(execute(job, database=f"sqlite:///{tmp_path}/cache.db")))
    assert (outputs, script.requests) == ([*"AAB"], [0, 0])


def test_outside_a_run_the_model_gets_the_bytes_too():
    running = Script(what_it_sees).agent().run([wf.File(b"B", "b.png")])
    assert asyncio.run(running).output == "b.png image/png B"
