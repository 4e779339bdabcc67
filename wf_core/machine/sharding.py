"""Running part of one loop's items, so that several processes can share the loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from wf_core.compiler.plan import ForeachStep, Plan, Step, escape
from wf_core.errors import suggest
from wf_core.journal.keys import digest_of
from wf_core.journal.records import ROOT
from wf_core.machine.numbering import Numbers
from wf_core.validation.graph import Graph
from wf_core.validation.regions import Regions
from wf_core.validation.report import ValidationReport


@dataclass(frozen=True)
class Shard:
    """The part of a top-level loop that one shard runs. With no `count`, it is none of it."""

    loop_id: str
    number: int = 0
    count: int = 0

    @property
    def loop_key(self) -> str:
        return f"{ROOT}:{escape(self.loop_id)}"

    def of(self, labels: Sequence[int | str]) -> Sequence[int]:
        """The indices of this shard's items.

        An item goes by its key or number, so it stays with its journal however the list changes.
        """
        length, number, count = len(labels), self.number, self.count
        if not count:
            return range(0)
        if isinstance(labels, range):
            return range(length * number // count, length * (number + 1) // count)
        if isinstance(labels, Numbers):
            shares = [
                group[len(group) * number // count : len(group) * (number + 1) // count]
                for group in labels.groups
            ]
            return [i for i, label in enumerate(labels) if any(label in share for share in shares)]
        owners = (int(digest_of(str(label).encode()), 16) % count for label in labels)
        return [index for index, owner in enumerate(owners) if owner == number]


def obstacle_to_sharding(plan: Plan, loop_id: str) -> str | None:
    """Why the loop cannot be sharded. It must be concurrent, and entered once by the root frame."""
    if plan.body is not None:  # Its loops are known only when it runs.
        return None
    loop = plan.steps.get(loop_id)
    if not isinstance(loop, ForeachStep):
        loops = [step.id for step in plan.steps.values() if isinstance(step, ForeachStep)]
        return f"the workflow has no such foreach. {suggest(loop_id, loops)}"
    if loop.model.concurrent is None:
        return "it is serial, so each item needs the one before. Make it concurrent."
    region = Regions(Graph(plan.workflow, None, ValidationReport())).of[loop_id]
    if region:
        return f"it is inside {region}. Choose a loop at the top level."
    after: list[Step] = [
        link.step for link in loop.links.values() if link.step and link.outcome != "loop"
    ]
    for step in after:
        following = (link.step or link.gather for link in step.links.values())
        after += {later for later in following if later and later not in after}
    if loop in after:
        return "it is on a cycle, so it may be entered again. Move it out of the cycle."
    return None
