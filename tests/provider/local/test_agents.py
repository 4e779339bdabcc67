"""Agents with the real scheduler, pydantic-ai's OpenAI client, `kill -9` and a browser."""

from collections import defaultdict

import pytest
from playwright.sync_api import expect

from tests.support.browsing import Visitor
from tests.support.chat_server import KEY, chat_server
from tests.support.live import Run

BUDGET = 8
TICKETS = [f"{'refund' if n % 5 == 0 else 'where is'} {n}" for n in range(500)]


def test_five_hundred_agents_outlive_429s_approvals_and_two_kills(airflow, browser):
    with chat_server(busy_every=40, seconds=0.02) as server:
        connection = {"connection_id": "model", "conn_type": "generic", "host": server.url}
        airflow.api("POST", "connections", connection | {"password": KEY})
        suspend = [{"try": 1, "after": 200}, {"try": 2, "step": "refund", "after": 40}]
        run = Run(airflow, "agents", items=TICKETS, delay=0.02, suspend=suspend)
        run.suspended().kill()
        questions = run.reach("deferred").questions(at_least=100)
        answers = [
            {"interrupt_id": q["id"], "outcome": "deny", "payload": {"reason": "Too late"}}
            if q["draft"]["order"] == "5"
            else {"interrupt_id": q["id"], "outcome": "approve", "payload": {}}
            for q in questions
        ]
        run.post("/answers", {"answers": answers}).raise_for_status()
        run.suspended().kill()
        replies = run.succeed().output()["value"]

    assert (run.ti()["try_number"], len(questions), server.refused > 20) == (3, 100, True)
    assert replies[:2] == ["Dear customer: 0 is refunded", "Dear customer: <b>1</b> has shipped"]
    assert (replies[5], len(replies)) == ("Dear customer: Too late", 500)
    repeated = {turn: count - 1 for turn, count in server.served.items() if count > 1}
    print(f"repeated: {sum(repeated.values())} requests, {run.repeats()} tool calls")
    assert len(server.served) == 1100
    assert sum(repeated.values()) + run.repeats() <= 2 * BUDGET
    keys = defaultdict(set)
    for call in run.calls():
        keys[call["step"], call["value"]].add(call["key"])
    assert (len(keys), max(map(len, keys.values()))) == (599, 1)
    lost = sum(server.costs[turn] * count for turn, count in repeated.items())
    cost = run.output(key="wf_run")["cost"]
    print(f"cost: {cost}, by the server: {server.cost}, of which in flight at a kill: {lost}")
    assert cost == pytest.approx(server.cost - float(lost))
    assert KEY not in run.log()

    with Visitor(browser, airflow) as visitor:
        tab = visitor.open_tab(run)
        visitor.follow(tab.get_by_role("link", name="Items"))
        visitor.follow(tab.get_by_role("link", name="handle › 0", exact=True))
        expect(tab.locator("#conversation li")).to_contain_text(
            [
                "refund 0",
                'Calls look_up({"order": "0"})',
                "<b>0</b> has shipped",
                "308 tokens in, 20 out · cost 0.000585",
                "refund: approve",
                "0 is refunded",
                "Dear customer: 0 is refunded",
            ]
        )
        tab.locator("#conversation").scroll_into_view_if_needed()
        visitor.examine("conversation")
