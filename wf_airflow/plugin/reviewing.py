"""The inbox and the review queue, with the routes that only their script uses."""

import time
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from pydantic import BaseModel, Field

from wf_airflow.plugin import access
from wf_airflow.plugin.access import OWN, Body, Task, User, needs
from wf_airflow.plugin.forms import form_of
from wf_airflow.plugin.listing import Paging
from wf_airflow.plugin.question_lists import Chosen, QuestionFilter, count_of, list_page
from wf_airflow.plugin.rendering import json_response, render, root_of, task_url
from wf_airflow.server.answers import Answerer, JustClosedError, Verdict, answer_each
from wf_airflow.server.claims import Reviewer, hand_out
from wf_airflow.server.database import transaction
from wf_airflow.server.questions import OpenQuestion, questions_of
from wf_airflow.server.runs import retry_read
from wf_core.platform import GivenAnswers, Json, clock, name_of_frame

router = APIRouter()

Wanted = Annotated[QuestionFilter, Depends()]
Ids = Annotated[list[str], Field(max_length=20_000)]


class _Need(BaseModel):
    """What a queue's page has, and how many more questions it wants."""

    reviewer: str = Field(pattern=r"^\w{8,64}$")
    count: int = Field(ge=0, le=100)
    in_use: Ids = []
    loaded: Ids = []
    skipped: Ids = []
    # A question that it wants whoever has claimed it.
    first: str = ""
    opens: str = ""
    only_looks: bool = False


@router.get("/inbox")
def inbox_page(
    request: Request, user: User, wanted: Wanted, paging: Annotated[Paging, Depends()]
) -> Response:
    answerer, may_answer = access.answerer_of(user), access.may_in(user, access.ANSWER)

    def draw() -> Response:
        runs = wanted.runs(session, access.may_in(user, access.READ_QUESTIONS))
        groups = [group for run in runs for group in run.open.groups()]
        totals = (QuestionFilter(mine=mine).choose(runs, answerer) for mine in (False, True))
        values = {
            "listed": list_page(wanted.choose(runs, answerer), paging),
            "totals": list(map(count_of, totals)),
            "offered": {
                "dag": {run.address.dag_id for run in runs},
                "kind": {group.kind for group in groups},
                "assignee": {name for group in groups for name in group.assignees},
            },
            "filter": wanted,
            "paging": paging,
            "answerer": answerer,
            "may_answer": may_answer,
        }
        return render(request, "inbox.html", values)

    with transaction() as session:
        return retry_read(draw)


@router.get("/queue")
def queue_page(request: Request, user: User, wanted: Wanted, first: str = "") -> Response:
    """Its script loads the questions."""
    values = {"filter": wanted, "first": first, "user": user.get_name()}
    return render(request, "queue.html", values)


@router.post(f"{OWN}/queue", include_in_schema=False)
def next_questions(request: Request, user: User, wanted: Wanted, body: Body) -> Response:
    need, answerer = access.parse_body(body, _Need), access.answerer_of(user)
    may_see, may_answer = (access.may_in(user, it) for it in (access.READ_QUESTIONS, access.ANSWER))

    def load() -> Json:
        runs = wanted.runs(session, may_see)
        permitted = [run for run in runs if may_answer(run.address.dag_id)]
        chosen = wanted.choose(permitted, answerer, answerable=True)
        first = _find(chosen, need.first, answerer)
        in_use = [*need.in_use, *(each.request.id for each in first)]
        reviewer = Reviewer(
            need.reviewer, in_use, need.loaded, need.skipped, need.opens, need.only_looks
        )
        handout = hand_out(chosen, reviewer, need.count)
        count, of_permitted = count_of(chosen), count_of(wanted.choose(permitted, answerer))
        forbidden = [run for run in runs if run not in permitted]
        return {
            "questions": [_for_page(root_of(request), each) for each in (*first, *handout.new)],
            "stillOpen": handout.open,
            "kept": handout.kept,
            "hasOtherReviewers": handout.has_other_reviewers,
            "open": count,
            "forOthers": of_permitted - count,
            "notPermitted": count_of(wanted.choose(forbidden, answerer)),
        }

    with transaction() as session:
        return json_response(retry_read(load))


def _find(chosen: Chosen, question_id: str, answerer: Answerer) -> list[OpenQuestion]:
    ids = [question_id] if question_id else []
    found = (
        run.describe(q) for run, _ in chosen for q in run.open.find(run.still_open(ids)).values()
    )
    return [each for each in found if answerer.may_answer(each.request.assignees)]


def _for_page(root: str, question: OpenQuestion) -> Json:
    asked, address = question.request, question.address
    return {
        "id": asked.id,
        "kind": asked.kind,
        "item": name_of_frame(asked.frame_id),
        "task": f"{address.dag_id} · {address.label}",
        "shown": asked.payload,
        "draft": asked.draft,
        "partlyHidden": question.stored.partly_hidden,
        "form": form_of(asked),
        "outcomes": asked.outcomes,
        "deadline": question.deadline and clock(question.deadline),
        "msLeft": question.deadline and round((question.deadline - time.time()) * 1000),
        "refusal": "Some fields need a correction." if question.faults else asked.refusal,
        "refused": question.stored.refused,
        "faults": question.faults,
        "note": question.note,
        "itemUrl": task_url(root, address, view="item", frame_id=asked.frame_id),
        "fileUrl": task_url(root, address, "file", under=OWN, question=asked.id),
        "answerUrl": task_url(root, address, "answers", under=OWN),
    }


@router.get(
    f"{OWN}{access.TASK_PATH}/question",
    dependencies=needs(access.READ_QUESTIONS),
    include_in_schema=False,
)
def question_page(request: Request, task: Task, id: str) -> Response:
    """A whole question, for someone who may not answer it."""
    with transaction() as session:
        found = retry_read(lambda: questions_of(session, task).open.find([id]).get(id))
    if found is None:
        return render(request, "message.html", {"message": "This question has closed."}, 404)
    return render(request, "question.html", {"asked": found.request, "task": task})


@router.post(
    f"{OWN}{access.TASK_PATH}/answers", dependencies=needs(access.ANSWER), include_in_schema=False
)
def save_answers(task: Task, body: Body, user: User) -> Response:
    """Unlike the public route, this saves those that it can, and says what became of each."""
    given, answerer = access.parse_body(body, GivenAnswers).by_id(), access.answerer_of(user)

    def save() -> tuple[list[Verdict], str | None]:
        with transaction() as session:
            return answer_each(session, task, given, answerer)

    try:
        verdicts, note = save()
    except JustClosedError:
        verdicts, note = save()
    results = [
        {"id": each.question_id, "result": each.result, "cause": each.cause, "faults": each.faults}
        for each in verdicts
    ]
    return json_response({"verdicts": results, "note": note})
