"""Short ways to save a file, and to read it in a loop."""

from pathlib import Path

import pyarrow
import pyarrow.parquet

import wf_core as wf
from tests.support.bodies import execute


def save(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def parquet(**columns):
    file = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table(columns), file)
    return bytes(file.getvalue())


def read(*arguments, key=None, **options):
    """Gives the run, the items that a loop got, and its failures' messages."""
    items, failed = [], []

    async def keep(item):
        items.append(item)

    async def job():
        rows = wf.read(*arguments, **options)
        done = await wf.foreach(rows, keep, key=key, on_error="collect", max_failures=9)
        failed.extend(failure["message"] for failure in done.failures)

    return execute(job), items, failed


def items_of(*arguments, **options):
    run, items, failed = read(*arguments, **options)
    assert (run.error, failed) == (None, [])
    return items
