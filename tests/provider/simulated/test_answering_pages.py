"""Answering in Chromium: no answer lands on another question, and the pages say what is true."""

import json
import random
import re
from contextlib import suppress

import pytest
from playwright.sync_api import Error as BrowserError
from playwright.sync_api import expect

from tests.support.pages import Run

pytestmark = pytest.mark.browser


def labelling(airflow, count, dag_id="labelling", **orders):
    run = Run(airflow, dag_id, count=count, **orders)
    return run, run.reach("deferred").questions(count)


def still_open(run):
    return [each["frame_id"] for each in run.get("/interrupts").json()["interrupts"]]


@pytest.mark.parametrize("presses_submit", [False, True], ids=["looks on", "submits"])
def test_a_note_does_not_pass_to_the_question_that_comes_next(airflow, person, presses_submit):
    run = Run(airflow, "noting", count=2)
    first = run.reach("deferred").questions()
    page = person().open(run.tab)
    expect(page.locator("[name=question]")).to_be_checked()
    page.get_by_label("Note", exact=True).fill("about the first")

    run.give(first, "submitted", {"note": "theirs"})
    run.until(lambda: run.get("/interrupts").json()["interrupts"], "the next question")
    (page.get_by_role("button", name="Submit") if presses_submit else page.locator("h1")).click()

    expect(page.locator("#notice")).to_contain_text("note: about the first")
    expect(page.locator(".payload")).to_have_text("about1")
    expect(page.get_by_label("Note", exact=True)).to_have_value("")
    assert presses_submit or not page.locator("[name=question]").is_checked()


@pytest.mark.parametrize("how", ["click", "tap"])
def test_a_double_click_gives_one_answer(airflow, person, how):
    run, _ = labelling(airflow, 3)
    page = person(has_touch=True).open_queue(run)
    box = page.get_by_role("button", name="accept").bounding_box()
    place = box["x"] + 9, box["y"] + 9
    if how == "click":
        page.mouse.dblclick(*place)
    else:
        page.touchscreen.tap(*place)
        page.touchscreen.tap(*place)
    expect(page.locator("#counts")).to_have_text("2 open · 1 saved")
    expect(page.locator("#kind")).to_have_text("label: label › 1")


def test_a_correction_stays_when_a_second_question_is_ticked(airflow, person):
    run, _ = labelling(airflow, 2)
    page = person().open(f"/inbox?{run.filter}")
    page.get_by_label("Choose label › 0").check()
    page.get_by_label("Topic").fill("sales")
    page.get_by_label("Choose label › 1").check()
    expect(page.locator("[data-corrected]:visible")).to_have_count(1)
    page.get_by_role("button", name="accept").click()
    expect(page.locator("#notice")).to_have_text("Answered 2 questions.")
    assert [topic for _, topic, _ in run.succeed().output()["value"]] == ["sales", "billing"]


def test_what_is_typed_for_several_goes_with_the_last_tick(airflow, person):
    run, _ = labelling(airflow, 3)
    page = person().open(f"/inbox?{run.filter}")
    boxes = [page.get_by_label(f"Choose label › {number}") for number in range(3)]
    for box in boxes[:2]:
        box.check()
    page.get_by_label("Topic").fill("for the first two")
    for box in boxes[:2]:
        box.uncheck()
    boxes[2].check()
    expect(page.get_by_label("Topic")).to_have_value("billing")
    expect(page.locator("[data-corrected]:visible")).to_have_count(0)


def test_a_correction_follows_its_question_through_filters_and_the_queue(airflow, person):
    run, _ = labelling(airflow, 3)
    page = (reviewer := person()).open(f"/inbox?{run.filter}")
    for number, topic in enumerate(["zero", "one"]):
        page.get_by_label(f"Choose label › {number}").check()
        page.get_by_label("Topic").fill(topic)
        page.get_by_label(f"Choose label › {number}").uncheck()
    page.get_by_role("searchbox").fill("ticket")
    with page.expect_navigation():
        page.get_by_role("button", name="Filter").click()
    expect(page.locator("[data-corrected]:visible")).to_have_count(2)

    page.get_by_role("link", name="Review one by one").click()
    expect(page.get_by_label("Topic")).to_have_value("zero")
    reviewer.press("1")
    expect(page.get_by_label("Topic")).to_have_value("one")
    reviewer.press("s")
    expect(page.get_by_label("Topic")).to_have_value("billing")
    page.get_by_label("Topic").fill("two")
    page.get_by_role("link", name="Back to the list").click()

    expect(page.locator("[name=question]")).to_have_count(2)
    expect(page.locator("[data-corrected]:visible")).to_have_count(2)
    expect(page.locator("main")).not_to_contain_text("not saved")
    page.get_by_label("Choose all").check()
    page.get_by_role("button", name="accept").click()
    expect(page.locator("#notice")).to_have_text("Answered 2 questions.")
    assert [topic for _, topic, _ in run.succeed().output()["value"]] == ["zero", "one", "two"]


def test_the_cause_of_a_refusal_outlasts_a_refresh(airflow, person):
    run, _ = labelling(airflow, 1)
    page = (reviewer := person()).open_queue(run)
    page.get_by_label("Score").fill("99")
    reviewer.press("Control+Enter")
    expect(page.get_by_label("Score")).to_have_accessible_description(re.compile("10 or less"))
    page.reload()
    expect(page.get_by_label("Score")).to_have_accessible_description(re.compile("10 or less"))


@pytest.mark.parametrize("where", ["inbox", "queue"])
def test_a_refused_answer_opens_with_its_changes_marked_and_its_fault_in_view(
    airflow, person, where
):
    run = Run(airflow, "filling", count=1)
    run.give(run.reach("deferred").questions(), "submitted", {"line_0": "kept", "line_29": "TODO"})
    run.until(lambda: still_open(run), "the question to be asked again")
    page = person(viewport={"width": 500, "height": 700}).open(f"/{where}?{run.filter}")
    last = page.get_by_label("Line 29")

    expect(last).to_have_accessible_description("Finish this first.")
    expect(last).to_be_in_viewport()
    expect(page.get_by_label("Line 0")).to_have_value("kept")
    expect(page.locator(".changed .was")).to_have_text(["Was: draft"] * 2)

    last.fill("done")
    page.get_by_role("button", name="Submit").click()
    expect(page.locator("main")).to_contain_text(re.compile("1 saved|Answered 1"))
    assert run.succeed().output()["value"] == [["kept", "done"]]


def test_questions_that_another_reviewer_has_answered_are_not_opened(airflow, person):
    run, _ = labelling(airflow, 11)
    a, b = person(), person("editor")
    a.open_queue(run)
    b.open_queue(run)
    for left in range(10, 0, -1):
        expect(b.page.locator("#counts")).to_contain_text(f"{left + 1} open")
        expect(b.page.locator("#question")).to_be_visible()
        assert b.page.locator("#kind").inner_text() != "label: label › 0"
        b.press("1")
    expect(b.page.locator("#none")).to_contain_text(
        "Other reviewers are working on 1 open question"
    )
    b.until(lambda: len(still_open(run)) == 1)

    a.press("1")

    expect(a.page.locator("#none-text")).to_have_text("No question is open.")
    expect(a.page.locator("#question")).to_be_hidden()


def test_near_the_end_two_reviewers_never_have_the_same_question(airflow, person):
    run, _ = labelling(airflow, 7)
    people = [person(), person("editor")]
    pages = [each.open_queue(run) for each in people]
    with pages[0].expect_response(lambda response: response.request.method == "POST"):
        pass  # The first learns that there is another.
    seen = []
    for turn in range(7):
        reviewer = people[turn % 2]
        expect(reviewer.page.locator("#question")).to_be_visible()
        seen.append(reviewer.page.locator("#kind").inner_text())
        reviewer.press("1")
        expect(reviewer.page.locator("#none-text:visible", has_text="Loading")).to_have_count(0)
    assert len(set(seen)) == 7


def test_a_question_that_closes_on_the_screen_stays_there_and_takes_no_answer(airflow, person):
    run, asked = labelling(airflow, 3)
    page = (reviewer := person()).open_queue(run)
    run.give(asked[:1])
    expect(page.locator("#closed")).to_be_visible()
    expect(page.locator("#kind")).to_have_text("label: label › 0")
    reviewer.press("1")
    expect(page.locator("#kind")).to_have_text("label: label › 1")
    expect(page.locator("#counts")).to_have_text("2 open · 0 saved")


def test_the_count_is_true_while_answers_are_on_their_way_and_after_skips(airflow, person):
    run, _ = labelling(airflow, 9)
    page = (reviewer := person()).open_queue(run)
    reviewer.press(*"ssssss")
    reviewer.is_slow = True
    reviewer.press("1", "1")
    reviewer.until(lambda: len(still_open(run)) == 8)
    # The count that comes now has the first answer, which the page has not heard of.
    for _ in range(3):
        reviewer.until(lambda: any("/queue" in route.request.url for route, _ in reviewer.held))
        urls = [route.request.url for route, _ in reviewer.held]
        reviewer.let_through(next(at for at, url in enumerate(urls) if "/queue" in url))
        page.wait_for_timeout(100)
        assert page.locator("#counts").inner_text() == "7 open · 0 saved · 6 skipped"
    reviewer.catch_up()
    reviewer.press("1")
    expect(page.locator("#counts")).to_have_text("6 open · 3 saved · 6 skipped")
    expect(page.locator("#none-text")).to_have_text("You have skipped 6 open questions.")


@pytest.mark.parametrize(
    ("user", "in_queue", "in_list"),
    [
        ("viewer", "You do not have the permission to answer 2 open", "not answer them"),
        ("admin", "Only their assignees may answer 2 open questions", "are for other people"),
    ],
)
def test_someone_who_may_not_answer_is_told_why_and_gets_no_buttons(
    airflow, person, user, in_queue, in_list
):
    run, asked = labelling(airflow, 2, assignees=[["editor"]])
    reviewer = person(user)
    page = reviewer.open_queue(run, f"&first={asked[0]['id']}")
    expect(page.locator("#none")).to_contain_text(in_queue)
    expect(page.locator("#question")).to_be_hidden()
    for path in (f"/inbox?{run.filter}", run.tab):
        expect(reviewer.open(path).locator(".questions")).to_contain_text(in_list)
        expect(page.get_by_role("button", name="accept")).to_have_count(0)
        expect(page.get_by_role("link", name="Review one by one")).to_have_count(0)


def test_answering_all_of_the_last_page_leads_to_the_page_before(airflow, person):
    run, _ = labelling(airflow, 5)
    page = person().open(f"/inbox?{run.filter}&limit=2&cursor=4")
    page.get_by_label("Choose all").check()
    page.get_by_role("button", name="accept").click()
    expect(page.locator("#details > .row")).to_contain_text("3 to 4 of 4 open")


def test_a_loaded_question_is_not_opened_after_its_deadline(airflow, person):
    run, _ = labelling(airflow, 3, "labelling_today")
    reviewer = person()
    reviewer.page.clock.install()
    page = reviewer.open_queue(run)
    reviewer.is_slow = True
    page.clock.fast_forward(3 * 3600 * 1000)
    reviewer.press("s")
    expect(page.locator("#question")).to_be_hidden()


def test_a_users_name_keeps_its_letter_case(airflow, person):
    run, asked = labelling(airflow, 1)
    page = (reviewer := person()).open_queue(run)
    reviewer.press("1")
    run.give(asked, "reject")
    expect(page.locator("#problems")).to_contain_text("label › 0 is not saved: editor answered it")


# Tells the test what is on the screen at each key, and at the first click of two.
WITNESS = """
function note(outcome) {
  if (!outcome || document.querySelector("#question")?.hidden !== false) return;
  const item = document.querySelector("#kind").textContent;
  const topic = document.querySelector("#fields textarea").value;
  localStorage.setItem(JSON.stringify([item, topic, outcome]), "");
}
addEventListener("keydown", ({ key }) => note({ 1: "accept", 2: "reject" }[key]), true);
addEventListener("click", ({ detail, target }) => {
  if (detail === 1) note(target.closest("#outcomes button")?.firstChild.textContent.trim());
}, true);
"""


@pytest.mark.parametrize("seed", range(2))
def test_each_stored_answer_was_given_to_its_question_while_that_was_on_screen(
    airflow, person, seed
):
    rng, (run, _) = random.Random(seed), labelling(airflow, 24)
    people = {user: person(user) for user in ("admin", "editor")}
    for each in people.values():
        each.page.add_init_script(WITNESS)
        each.open_queue(run)

    def act(user, reviewer):
        page, position = reviewer.page, rng.randrange(2)
        button = page.get_by_role("button", name=["accept", "reject"][position])
        match rng.choice(
            ["key"] * 3
            + ["click", "double", "type", "skip", "undo", "reload", "slow", "slow", "again"]
        ):
            case "key":
                reviewer.press(str(position + 1))
            case "click" | "double" as how:
                button.click(click_count=1 if how == "click" else 2, timeout=300)
            case "type":
                page.get_by_label("Topic").fill(f"{user} {rng.random():.5f}", timeout=300)
                reviewer.press("Escape")
            case "skip" | "undo" as word:
                reviewer.press(word[0])
            case "reload":
                reviewer.catch_up()
                page.reload()
            case "slow":
                reviewer.catch_up() if reviewer.is_slow else setattr(reviewer, "is_slow", True)
            case "again":
                page.locator("#again").click(timeout=100)
        page.wait_for_timeout(rng.choice([10, 10, 60]))

    for _ in range(90):
        with suppress(BrowserError):  # What it wanted to use is not there.
            act(*rng.choice(list(people.items())))
    for each in people.values():
        each.catch_up()
        each.until(
            lambda each=each: not re.search("being|not saved", each.page.inner_text("#saving"))
        )
    if left := run.get("/interrupts").json()["interrupts"]:
        run.give(left, payload={"topic": "left over"})

    stored = enumerate(run.succeed().output()["value"])
    answers = {(by, f"label: label › {n}", topic, outcome) for n, (outcome, topic, by) in stored}
    answers = {answer for answer in answers if answer[2] != "left over"}
    given = {
        (user, *json.loads(seen))
        for user, each in people.items()
        for seen in each.page.evaluate("Object.keys(localStorage)")
    }
    assert len(answers) > 8
    assert answers <= given
    typed = [topic for _, _, topic, _ in answers if topic != "billing"]
    assert len(set(typed)) == len(typed)
