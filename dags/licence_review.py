"""Each doubtful package waits for a person's verdict, while the others go on."""

from datetime import timedelta

from airflow.sdk import DAG, task
from licences import installed_packages, verdict_on
from pydantic import BaseModel, Field

import wf_core as wf


class Reason(BaseModel):
    note: str = Field(default="", description="Why, for the record")


async def decide(package: str) -> dict | None:
    verdict = await verdict_on(package)
    if verdict.doubt is None:
        return None
    shown = {"package": package, "licence": verdict.licence, "doubt": verdict.doubt}
    reply = await wf.ask("licence", shown, answer=Reason, outcomes=["accept", "reject"])
    return {**shown, "decision": reply.outcome, "by": reply.answered_by, "reason": reply.payload}


with DAG("licence_review", doc_md=__doc__):

    @task.workflow(
        pool="licences",
        call_budget=8,
        retries=2,
        answer_timeout=timedelta(days=7),
        default_answer=wf.Answer("reject", {"note": "Nobody answered within a week."}),
    )
    async def review():
        done = await wf.foreach(await wf.call(installed_packages), decide, max_active=8, key=".")
        return {"decisions": [decision for decision in done.results if decision]}

    review()
