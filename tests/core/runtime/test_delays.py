"""What a run says about why it is slow."""

import asyncio

import pytest

import wf_core as wf
from tests.support.paying import each_of
from wf_core import monitor
from wf_core.cli.inspecting import print_text
from wf_core.runtime import notices
from wf_core.runtime.api import Invocation


def watch(job, look, **options):
    """Run the job until `look(driver)` gives something, and give that."""

    async def main():
        session = Invocation.to_execute(wf.workflow(job), {}, (), options).open()
        async with asyncio.timeout(20), session.driving() as driver:
            running = asyncio.create_task(driver.run())
            await asyncio.sleep(0.1)
            while not (seen := look(driver)):
                await asyncio.sleep(0.01)
            driver.abort()
            await running
        return seen

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("limit", "budget", "cause"),
    [(wf.RateLimit("api", requests=1), 2, "limit"), (None, 2, "budget"), (None, 8, "max_active")],
)
def test_it_names_what_holds_the_run_back(tmp_path, limit, budget, cause):
    @wf.node(limit=limit)
    async def work(_item: int) -> None:
        await asyncio.sleep(60)

    job, limits = each_of(work, list(range(9)), max_active=4), wf.RunLimits(budget)
    seen = watch(job, lambda driver: driver.held_back_by(), limits=limits, database=tmp_path / "db")
    assert seen == [cause]


@pytest.mark.slow
def test_the_log_and_inspect_name_the_calls_in_flight_longest(
    monkeypatch, tmp_path, caplog, capsys
):
    monkeypatch.setattr(monitor, "_MIN_SECONDS_NAMED", 0.3)
    monkeypatch.setattr(notices, "LONG_CALL_SECONDS", 0.3)

    @wf.node
    async def fetch(name: str) -> None:
        await asyncio.sleep(60 if name == "stuck" else 0)

    def inspected(_driver):
        if (tmp_path / "head-1").exists():
            print_text(str(tmp_path), "", with_trace=False)
        return [
            line for line in capsys.readouterr().out.splitlines() if line.startswith("In flight")
        ]

    (line,) = watch(each_of(fetch, ["quick", "stuck"], key="."), inspected, store=tmp_path)
    assert line.startswith("In flight longest: fetch of handle › stuck, for")
    assert "In flight longest: fetch of handle › stuck" in caplog.text
    assert "quick" not in caplog.text + line
