"""Forgetting items in a test, and looking for what is left of them."""

import re
import zlib
from contextlib import suppress
from dataclasses import replace

from wf_core.database.settings import DatabaseSettings
from wf_core.forgetting.carrying_out import described, forget_in, needs_writing, remove_entries
from wf_core.forgetting.plan import ForgetPlan


def forget(keys, *stores, database=None):
    """`stores` are `RunStores`, the first run first. Gives what a person is told."""
    runs = [each.reopen() for each in stores]
    plan = ForgetPlan(runs, keys)
    said = "\n".join(described(plan))
    remove_entries([plan], DatabaseSettings.of("database=", database), stores[0].privacy)
    for run in reversed(runs):
        if needs_writing(run, plan):
            forget_in(replace(run, stores=run.stores.claim()), plan)
    return said


def readings_of(data):
    """The bytes, and all that can be decompressed from any place in them."""
    yield data
    for start in re.finditer(rb"\x78(?=[\x01\x5e\x9c\xda])", data):
        with suppress(zlib.error):
            yield zlib.decompressobj().decompress(data[start.start() :])


def places_of(marker, blobs, decrypt=None):
    """The text around each place where these blobs have the marker."""
    forms = (form for data in blobs for form in (data, *([decrypt(data)] if decrypt else ())))
    return [
        text[max(found.start() - 100, 0) : found.end() + 30]
        for form in forms
        for text in readings_of(form)
        for found in re.finditer(marker.encode(), text)
    ]
