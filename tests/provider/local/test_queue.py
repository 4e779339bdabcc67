"""The review queue and the inbox, in a real browser inside Airflow's UI."""

import re

from playwright.sync_api import expect

from tests.support.browsing import Visitor
from tests.support.live import Run


def accept(run, question, user="admin", outcome="accept"):
    answers = [{"interrupt_id": question["id"], "outcome": outcome, "payload": {}}]
    run.post("/answers", {"answers": answers}, user=user).raise_for_status()


def wait_until_answered(visitor, run):
    def is_answered():
        visitor.page.wait_for_timeout(100)  # Playwright holds a page's requests unless it runs.
        return not run.get("/interrupts").json()["interrupts"]

    run.until(is_answered, "the last answer")


def test_a_draft_is_read_whole_corrected_field_by_field_and_never_lost(airflow, browser):
    run = Run(airflow, "invoicing", count=3)
    draft = run.reach("deferred").questions(3)[0]["draft"] | {"number": "12345678901234567891"}
    with Visitor(browser, airflow) as visitor:
        queue = visitor.open_queue(run)

        def field(label):
            return queue.get_by_label(label, exact=True)

        expect(queue.locator("#shown")).to_contain_text(str(2**63 + 1))
        expect(field("Number")).to_have_value("12345678901234567891")
        expect(field("Coupon has no value")).to_be_checked()
        expect(field("Remark has no value")).not_to_be_checked()
        field("Number").fill("98765432109876543211")
        field("Total").fill("0.10000000000000000001")
        field("Currency").select_option("USD")
        field("Due").fill("2031-02-28")
        field("Seen At").fill("2030-01-01T09:45")
        field("Is Paid").check()
        field("Remark has no value").check()
        field("Coupon has no value").uncheck()
        field("Floor").fill("3")
        queue.get_by_role("button", name="Remove Lines 1").click()
        queue.get_by_role("button", name="Add to Lines").click()
        visitor.page.keyboard.type("shade")
        field("Quantity").last.fill("0")
        field("Weight").fill("0.12345678901234567891")
        expect(queue.locator("#fields > .changed")).to_have_count(11)

        visitor.reload()
        expect(field("Product").last).to_have_value("shade")
        expect(queue.locator("#kind")).to_be_focused()
        visitor.press("1")
        expect(field("Weight")).to_have_accessible_description(re.compile("more digits than"))
        field("Weight").fill("2.5")
        visitor.press("Control+Enter")

        expect(queue.locator("#shown")).to_contain_text("<b>The end.</b>")
        visitor.press("2")
        expect(queue.get_by_role("alert")).to_contain_text("check › 0 is not saved")
        expect(queue.locator("#kind")).to_have_text("invoice: check › 2")
        visitor.press("1")
        expect(field("Quantity").last).to_have_accessible_description("Enter 1 or more.")
        expect(field("Number")).to_have_value("98765432109876543211")
        visitor.examine("queue")
        field("Quantity").last.fill("2")
        queue.get_by_role("button", name="accept").click()
        expect(queue.locator("#counts")).to_have_text("0 open · 3 saved")
        visitor.examine("queue-empty")

    corrected, rejected, accepted = run.succeed().output()["value"]
    assert (rejected, accepted) == (draft | {"outcome": "reject"}, draft | {"outcome": "accept"})
    assert corrected == accepted | {
        "number": "98765432109876543211",
        "total": "0.10000000000000000001",
        "weight": 2.5,
        "currency": "USD",
        "due": "2031-02-28",
        "seen_at": "2030-01-01T09:45:00Z",
        "is_paid": True,
        "remark": None,
        "coupon": "",
        "address": {"city": "Lyon", "floor": 3},
        "lines": [{"product": "bulb", "quantity": 4}, {"product": "shade", "quantity": 2}],
    }


def test_three_hundred_drafts_take_a_key_each_and_none_is_called_saved_too_soon(airflow, browser):
    run = Run(airflow, "labelling", count=300)
    asked = run.reach("deferred").questions(300)
    with Visitor(browser, airflow) as visitor:
        queue = visitor.open_queue(run)
        title, saving = queue.locator("#kind"), queue.locator("#saving")

        visitor.press("s", "2")
        expect(saving).to_have_text("Your answer to label › 1 is not saved yet.")
        visitor.press("u")
        expect(title).to_have_text("label: label › 1")
        visitor.press("e", "Control+a")
        visitor.page.keyboard.type("sales")
        expect(queue.locator(".changed")).to_contain_text("Was: billing")

        # While the server cannot be reached, the loaded questions still open at once.
        visitor.page.route("**/wf/pages/**", lambda route: route.abort())
        visitor.press("Escape", "1", "1", "1", "1")
        assert title.inner_text() == "label: label › 5"
        expect(saving).to_contain_text("4 answers are not saved yet")
        expect(queue.locator("#counts")).to_contain_text("0 saved")
        accept(run, asked[2], "editor")
        accept(run, asked[3], "editor", "reject")
        visitor.page.unroute("**/wf/pages/**")
        problems = queue.get_by_role("alert")
        expect(problems).to_contain_text("label › 2 was answered: editor gave the same answer")
        expect(problems).to_contain_text("label › 3 is not saved: editor answered it first")

        for number in range(5, 300):
            expect(title).to_have_text(f"label: label › {number}")
            visitor.press("1")
        queue.get_by_role("button", name="Review the skipped ones").click()
        expect(title).to_have_text("label: label › 0")
        visitor.press("2")
        # An answer that could still be undone is sent as its page closes.
        visitor.open_inbox()
        wait_until_answered(visitor, run)
        results = run.succeed().output()["value"]

        tab = visitor.open_tab(run)
        expect(tab.locator(".figures")).to_contain_text("Drafts changed0% 1 of 300")

    assert results[:4] == [
        ["reject", "billing", "admin"],
        ["accept", "sales", "admin"],
        ["accept", "billing", "editor"],
        ["reject", "billing", "editor"],
    ]
    assert results[4:] == [["accept", "billing", "admin"]] * 296


def test_typing_stays_with_its_question_and_no_mask_replaces_a_secret(airflow, browser):
    run = Run(airflow, "ticketing", count=2)
    asked = run.reach("deferred").questions(2)
    with Visitor(browser, airflow) as visitor:
        page = visitor.open_tab(run)
        page.get_by_label("Choose answer › 0").check()
        page.get_by_label("Reply").fill("only for the first")
        page.get_by_label("Choose answer › 0").uncheck()
        page.get_by_label("Choose answer › 1").check()
        expect(page.get_by_label("Reply")).to_have_value("x")
        accept(run, asked[0], outcome="submitted")

        visitor.follow(page.get_by_role("link", name="Review one by one"))
        expect(page.locator("#kind")).to_have_text("ticket: answer › 1")
        expect(page.get_by_label("Host")).to_be_disabled()
        page.get_by_label("Reply").fill("Hello TODO")
        page.get_by_label("Size").fill("2.5")
        page.get_by_label("Api Key").fill("***2")
        visitor.press("Control+Enter")
        expect(page.get_by_label("Api Key")).to_have_accessible_description(re.compile("Replace"))
        page.get_by_label("Api Key").fill("***")
        visitor.press("Control+Enter")

        # Only the task can run the model's validator, so the question is asked again.
        reply = page.get_by_label("Reply")
        expect(reply).to_have_accessible_description("Finish the reply first.", timeout=90_000)
        expect(reply).to_have_value("Hello TODO")
        reply.fill("Hello")
        visitor.press("Control+Enter")
        visitor.follow(page.get_by_role("link", name="Back to the list"))
        wait_until_answered(visitor, run)
        first, second = run.succeed().output()["value"]
    assert second == first | {"reply": "Hello", "size": 2.5}
    assert (second["api_key"], second["server"]["password"]) == ("real-key", "real-password")


def test_the_list_is_filtered_and_paged_and_saves_the_answers_that_are_still_wanted(
    airflow, browser
):
    run = Run(
        airflow,
        "labelling_today",
        count=120,
        kinds=["spam", "tone"],
        assignees=[[], [], ["editor"]],
    )
    other = Run(airflow, "labelling", count=2)
    asked = run.reach("deferred").questions(120)
    other.reach("deferred")
    with Visitor(browser, airflow) as visitor:
        inbox = visitor.open_inbox()

        def choose(label, option, count):
            inbox.get_by_label(label, exact=True).select_option(option)
            visitor.follow(inbox.get_by_role("button", name="Filter"))
            expect(inbox.locator("#details > .row")).to_contain_text(f"{count} open")

        choose("Deadline", "day", "1 to 50 of 120")
        visitor.follow(inbox.get_by_role("link", name="Next page"))
        expect(inbox.locator("#details > .row")).to_contain_text("51 to 100 of 120")
        choose("Assignee", "editor", 40)
        choose("Kind", "tone", 20)
        requested = []
        visitor.page.on("request", lambda request: requested.append(request.url))
        visitor.follow(inbox.get_by_role("link", name="Read label › 5", exact=True))
        expect(inbox.get_by_role("link", name="All questions")).to_be_visible()
        expect(inbox.locator("main")).to_contain_text("ticket number 5.")
        visitor.examine("question")
        assert len([url for url in requested if "/question?" in url]) == 1
        visitor.follow(inbox.get_by_role("link", name="All questions"))
        choose("DAG", "labelling_today", "of 120")
        inbox.get_by_role("searchbox").fill("NUMBER 10")
        choose("Kind", "spam", 6)

        inbox.get_by_label("Choose all").check()
        inbox.get_by_label("Score").fill("11")
        visitor.reload()
        expect(inbox.locator("[data-chosen]")).to_have_text("5 chosen")
        inbox.get_by_role("button", name="accept").click()
        expect(inbox.get_by_label("Score")).to_have_accessible_description("Enter 10 or less.")
        visitor.examine("list")
        inbox.get_by_label("Score").fill("9")
        accept(run, asked[100], outcome="reject")
        inbox.get_by_role("button", name="accept").click()
        expect(inbox.get_by_role("status")).to_contain_text(
            "Answered 4 questions. Your answer was not saved for 1:label › 100: admin answered"
        )
    assert len(run.questions()) == 115
    for each in (run, other):
        airflow.api("PATCH", f"dags/{each.dag_id}/dagRuns/{each.id}", {"state": "failed"})
