"""Publishes a folder of licence notices for the packages installed beside Airflow.

It shows a fallback, a review with a draft, and a step that is undone when a later one fails. It
needs no key and no network.
"""

import os
import shutil
from importlib import metadata
from pathlib import Path

from airflow.sdk import DAG, task
from licences import installed_packages, licence_files, read_licence_files
from pydantic import BaseModel

import wf_core as wf

NOTICES = Path(os.environ.get("AIRFLOW_HOME", "~/airflow")).expanduser() / "notices"


class Notice(BaseModel):
    licence: str
    remark: str = ""


@wf.node
async def declared_licence(package: str) -> str:
    expression = metadata.metadata(package).get("License-Expression")
    if expression is None:
        raise LookupError(f"'{package}' declares no licence expression")
    return expression


@wf.node
async def publish(package: str, notice: Notice) -> Path:
    folder = NOTICES / package
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "notice.json").write_text(notice.model_dump_json())
    return folder


@wf.node(undoes=publish)
async def withdraw(folder: Path) -> None:
    if folder.exists():  # A crash may repeat this call.
        shutil.rmtree(folder)


@wf.node
def copy_texts(package: str, folder: Path) -> int:
    files = licence_files(package)
    if not files:
        raise FileNotFoundError(f"'{package}' ships no licence text")
    for number, file in enumerate(files):
        shutil.copy(file.locate(), folder / f"{number}-{file.name}")
    return len(files)


async def handle(package: str) -> str:
    try:
        notice = Notice(licence=await declared_licence(package))
    except LookupError:
        found = await wf.call(read_licence_files, package)
        notice = Notice(licence=" AND ".join(found))
        if len(found) > 1:
            notice = (await wf.ask("notice", {"package": package}, draft=notice)).payload
    folder = await publish(package, notice)
    try:
        await wf.call(copy_texts, package, folder)
    except FileNotFoundError:
        await withdraw(folder)
        raise
    return package


with DAG("licence_notices", doc_md=__doc__):

    @task.workflow(pool="licences", call_budget=8, retries=2)
    async def notices():
        packages = await wf.call(installed_packages)
        done = await wf.foreach(packages, handle, max_active=8, key=".", on_error="collect")
        return {"published": done.results, "failures": done.failures}

    notices()
