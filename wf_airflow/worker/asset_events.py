"""Tells the DAGs that consume a task's assets how its run went."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final

from airflow.sdk import Asset, AssetAlias, Context

from wf_airflow import compat
from wf_core.platform import Json

_FIGURES: Final = ("items", "items_done", "items_failed", "failures", "cost")


def add_figures(context: Context, outlets: Sequence[Any], wf_run: Json) -> None:
    """Put a run's counts and cost into the events of the task's outlets.

    What a handler has put into an event's `extra` under the same key stays. An `AssetAlias`
    gets an event for each folder that a loop has written.
    """
    figures, events = {name: wf_run[name] for name in _FIGURES}, context["outlet_events"]
    folders = wf_run.get("outputs", [])
    if folders:
        figures["outputs"] = folders
    for outlet in outlets:
        if isinstance(outlet, AssetAlias):
            for url in folders:
                events[outlet].add(Asset(_uri_of(url)))
            for event in events[outlet].asset_alias_events:
                event.extra = figures | event.extra
        elif isinstance(outlet, Asset | compat.AssetRef):
            events[outlet].extra = figures | events[outlet].extra


def _uri_of(url: str) -> str:
    """An asset is known by its place, whichever Connection reaches it."""
    return (
        re.sub(r"://[^/]*@", "://", url, count=1) if "://" in url else Path(url).resolve().as_uri()
    )
