"""A loop from S3 to S3, with the real scheduler, `kill -9` and a browser."""

from playwright.sync_api import expect

from tests.support.browsing import Visitor
from tests.support.live import Run
from tests.support.tables import ids_in, put_rows


def test_a_loop_over_files_outlives_a_kill_and_shows_on_the_tab(airflow, browser, s3):
    paths = put_rows(s3, "night", 12_000)
    suspend = [{"try": 1, "after": 7000}]
    run = Run(airflow, "converted", refuse=[7, 9000], doubtful=[11], suspend=suspend, **paths)
    run.suspended().kill()
    questions = run.reach("deferred").questions()

    with Visitor(browser, airflow) as visitor:
        tab = visitor.open_tab(run)
        expect(tab.locator(".figures")).to_contain_text("11,999 of 12,000")
        visitor.follow(tab.get_by_role("link", name="Failures"))
        expect(tab.get_by_role("cell", name="refused 9000")).to_be_visible()
        visitor.photograph("source")

    run.answer(questions).raise_for_status()
    assert run.succeed().output() == {"count": 11_998, "failed": 2}
    assert ids_in(s3, "night") == [n for n in range(12_000) if n not in (7, 9000)]
    assert run.repeats() < 2500
    # The source's reading, and the call of each item but the one that was answered.
    assert run.output(key="wf_run")["calls_reused"] == 12_000
    (event,) = airflow.api("GET", "assets/events?source_dag_id=converted")["asset_events"]
    assert event["uri"].rstrip("/") == "s3://runs/night/out.parquet"
