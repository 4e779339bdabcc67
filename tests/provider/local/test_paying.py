"""The cache, batches and the money on the tab, with the real scheduler, `kill -9` and a browser."""

from collections import Counter

from playwright.sync_api import expect

from tests.support.browsing import Visitor
from tests.support.http import http_server
from tests.support.live import Run
from tests.support.model_server import EmbeddingServer

ROWS = list(range(10_000))


def calls_by_handler(run):
    return Counter(call["step"] for call in run.succeed().calls())


def test_a_second_night_pays_for_the_changed_rows_and_a_new_prompt_for_one_handler(airflow):
    assert calls_by_handler(Run(airflow, "cached", items=ROWS)) == {
        "clean": 10_000,
        "label": 10_000,
    }
    changed = [-row if row % 20 == 1 else row for row in ROWS]
    second = Run(airflow, "cached", items=changed)
    assert calls_by_handler(second) == {"clean": 500, "label": 500}
    assert second.output() == {"value": sum(changed)}

    dag_file = airflow.home / "dags/paying.py"
    dag_file.write_text(dag_file.read_text().replace("Label this.", "Label this, please."))
    assert calls_by_handler(Run(airflow, "cached", items=changed)) == {"label": 10_000}
    assert "Label this, please." in airflow.cli("wf", "cache").stdout


def test_ten_thousand_embeddings_take_a_hundred_requests_and_a_kill_repeats_those_in_flight(
    airflow,
):
    server = EmbeddingServer(delay=0.1)
    with http_server(server.respond) as port:
        run = Run(airflow, "embedded", items=ROWS, port=port, suspend=[{"try": 1, "after": 40}])
        run.suspended().kill()
        assert (run.succeed().output(), run.ti()["try_number"]) == ({"value": True}, 2)

    sent = Counter(text for texts in server.requests for text in texts)
    print("requests:", len(server.requests), "texts sent twice:", sent.total() - len(sent))
    assert len(server.requests) <= 100 + 4
    assert (len(sent), sent.total() - len(sent) <= 4 * 100) == (10_000, True)


def test_a_sample_is_run_in_full_its_cap_is_raised_and_actions_say_their_cost(airflow, browser):
    run = Run(airflow, "sampled_and_capped", items=[n % 190 for n in range(200)], cost=0.01)
    with Visitor(browser, airflow) as visitor:
        tab = visitor.open_tab(run.succeed())
        expect(tab.locator("header .badge")).to_have_text("sampled")
        expect(tab.locator("main")).to_contain_text("Forecast of the cost: 4 in all")
        visitor.photograph("sampled")
        run.order(delay=0.1)
        tab.get_by_role("button", name="Run all items").click()
        tab.get_by_role("button", name="Confirm").click()
        expect(tab.locator(".figures")).to_contain_text("of about", timeout=60_000)

        tab.get_by_label("Raise max_cost for this run").fill("10")
        assert run.wait() == "failed"
        visitor.photograph("max-cost")
        tab.get_by_role("button", name="Raise and go on").click()
        expect(tab.get_by_role("status")).to_contain_text("until it has spent 10 in all")
        expect(tab.locator("header .badge")).to_have_text("completed", timeout=60_000)
        expect(tab.get_by_role("row", name="label 1.9 19,000 10 0.1")).to_be_visible()

        run.succeed()
        tab.get_by_label("Choose handle › 10", exact=True).check()
        tab.get_by_role("button", name="Restart items").click()
        expect(tab.get_by_role("dialog")).to_contain_text("This will cost about 0.02,")
        tab.get_by_role("button", name="Cancel").click()
        tab.get_by_role("button", name="Start over").click()
        expect(tab.get_by_role("dialog")).to_contain_text("This will cost about 4,")
        visitor.photograph("start-over")


def test_the_tab_offers_to_keep_the_old_results_after_an_edit(airflow, browser):
    Run(airflow, "edited", count=4).succeed()
    run = Run(airflow, "edited", count=4, style="new")
    assert run.wait() == "failed"
    with Visitor(browser, airflow) as visitor:
        tab = visitor.open_tab(run)
        expect(tab.get_by_role("button", name="Pay for new results")).to_be_visible()
        visitor.photograph("edited")
        tab.get_by_role("button", name="Keep the old results").click()
        expect(tab.get_by_label("Use the cache")).to_be_hidden()
        tab.get_by_role("button", name="Confirm").click()
        expect(tab.locator("header .badge")).to_have_text("completed", timeout=60_000)
        assert run.succeed().output() == {"value": ["new", "old", "old", "old"]}

        tab.get_by_role("button", name="Start over").click()
        tab.get_by_label("Use the cache").check()
        visitor.photograph("start-over-with-cache")
        tab.get_by_role("button", name="Confirm").click()
        expect(tab.get_by_role("status")).to_contain_text("that the cache does not have")
        assert (run.succeed().ti()["try_number"], len(run.calls())) == (3, 1)
