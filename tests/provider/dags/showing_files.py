"""Asks about each file of the folder that the test orders."""

from typing import Annotated

from airflow.sdk import DAG
from bodies import orders
from probe import FILES, operator
from pydantic import BaseModel, Field

import wf_core as wf


class Shown(BaseModel):
    file: wf.File
    source: str = "See http://127.0.0.1:9/terms?a=1, or javascript:alert(1)."
    passport: Annotated[wf.File, Field(json_schema_extra={"trace": False})]


async def check(file):
    passport = await wf.call(lambda: wf.File(b"the passport", "passport.png"))
    return (await wf.ask("check", Shown(file=file, passport=passport), draft=file.name)).payload


@wf.workflow
async def review():
    url = await wf.call(lambda: orders()["folder"])
    return list((await wf.foreach(wf.files(url), check, max_active=4)).results)


with DAG("showing_files"):
    operator(review, handlers=[], workflow_input={}, store=FILES)
