"""Running part of one loop's items, so that several processes can share the loop."""

from __future__ import annotations

from dataclasses import dataclass

from wf_core.errors import suggest
from wf_core.plan.steps import ForeachStep, Plan, Step
from wf_core.validation.graph import Graph
from wf_core.validation.regions import Regions
from wf_core.validation.report import ValidationReport


@dataclass(frozen=True)
class Share:
    """The part of a top-level loop that one shard runs. With no `count`, it is none of it."""

    loop_id: str
    number: int = 0
    count: int = 0

    def indices(self, length: int) -> range:
        if not self.count:
            return range(0)
        return range(length * self.number // self.count, length * (self.number + 1) // self.count)


def obstacle_to_sharing(plan: Plan, loop_id: str) -> str | None:
    """Why the loop cannot be shared. It must be concurrent, and entered once, by the root frame."""
    loop = plan.steps.get(loop_id)
    if not isinstance(loop, ForeachStep):
        loops = [step.id for step in plan.steps.values() if isinstance(step, ForeachStep)]
        return f"the workflow has no such foreach. {suggest(loop_id, loops)}"
    if loop.model.concurrent is None:
        return "it is serial, so each item needs the one before. Make it concurrent."
    if region := Regions(Graph(plan.workflow, None, ValidationReport())).of[loop_id]:
        return f"it lies inside {region}. Choose a loop at the top level."
    after: list[Step] = [
        link.step for link in loop.links.values() if link.step and link.outcome != "loop"
    ]
    for step in after:
        following = (link.step or link.gather for link in step.links.values())
        after += {later for later in following if later and later not in after}
    if loop in after:
        return "it lies on a cycle, so it may be entered again. Move it out of the cycle."
    return None
