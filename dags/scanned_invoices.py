"""Reads scanned invoices, and has a person check each draft beside its scan.

It needs no key: it draws its own scans, and its "model" reads a note inside each file. One total is
misread, for you to correct. Trigger it again, and the cache gives the drafts and your answers.
"""

import io
import os
import re
from datetime import timedelta
from decimal import Decimal
from pathlib import Path

from airflow.sdk import DAG, task
from PIL import Image, ImageDraw
from pydantic import BaseModel

import wf_core as wf

INBOX = Path(os.environ.get("AIRFLOW_HOME", "~/airflow"), "scans").expanduser()
TOTALS = {"2041.jpg": "118.40", "2042.pdf": "1760.00", "2043.jpg": "73.15"}


class Invoice(BaseModel):
    number: int
    total: Decimal


def draw_scans() -> None:
    INBOX.mkdir(exist_ok=True)
    for name, total in TOTALS.items():
        if (INBOX / name).exists():
            continue
        number, is_pdf = name[:4], name.endswith(".pdf")
        texts = [f"INVOICE {number}\n\nPaper and toner\n\nTotal: {total}", "Terms", "Delivery note"]
        first, *others = pages = [Image.new("RGB", (620, 877), "white") for _ in texts]
        for page, text in zip(pages, texts, strict=True):
            ImageDraw.Draw(page).text((60, 70), text, "black", font_size=34)
        more = {"save_all": True, "append_images": others} if is_pdf else {}
        first.save(data := io.BytesIO(), "PDF" if is_pdf else "JPEG", **more)
        note = f"\n%read {number} {total.replace('73', '78')}\n"
        (INBOX / name).write_bytes(data.getvalue() + note.encode())


@wf.node(cache=timedelta(days=90))
async def extract(scan: wf.File) -> Invoice:
    """Send `await scan.read()` and `scan.media_type` to your own model here."""
    number, total = re.findall(rb"%read (\d+) (\S+)", await scan.read())[-1]
    wf.context().charge(0.002)
    return Invoice(number=int(number), total=Decimal(total.decode()))


async def handle(scan: wf.File) -> Invoice:
    invoice = await extract(scan)
    reply = await wf.ask("invoice", {"scan": scan}, draft=invoice, cache=timedelta(days=90))
    return reply.payload


with DAG("scanned_invoices", doc_md=__doc__):

    @task.workflow(retries=2, retry_delay=timedelta(seconds=10))
    async def invoices():
        await wf.call(draw_scans)
        done = await wf.foreach(wf.files(INBOX), handle, max_active=8, on_error="collect")
        return {"invoices": list(done.results), "failed": len(done.failures)}

    invoices()
