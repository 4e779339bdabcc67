"""Finding a workflow, and its handlers, in the files that a command names."""

from __future__ import annotations

import importlib.util
import inspect
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wf_core.authoring.files import read_workflow
from wf_core.documents.report import ValidationReport
from wf_core.documents.validation import analyse
from wf_core.errors import InvalidWorkflowError, suggest
from wf_core.handlers.marks import Registry, by_name, handler_of
from wf_core.machine.plan import Plan
from wf_core.models.workflow import Workflow
from wf_core.runtime.plans import compile_plan
from wf_core.values import Json


@dataclass(frozen=True)
class LoadedWorkflow:
    """A workflow that a command has loaded.

    `code` is a Python file's top-level names, or None where no such file was given.
    """

    workflow: Workflow
    report: ValidationReport
    code: Json | None
    # A body calls its own handlers, unless another file is given to replace them.
    has_own_handlers: bool = False

    def setting(self, name: str) -> Any:
        """One of the dicts that the handlers' file may define.

        The file may have dicts named `resources`, `reducers` and `subgraphs`.
        """
        found = (self.code or {}).get(name)
        return found if isinstance(found, dict) else {}

    def validated(self) -> Workflow:
        handlers = None if self.code is None else by_name(self._registry())
        analyse(self.workflow, handlers, None, self.report)
        self.report.raise_for_errors()
        return self.workflow

    def plan(self) -> Plan:
        workflow = self.validated()
        if self.code is None and any(step.type == "node" for step in workflow.nodes):
            raise InvalidWorkflowError(
                f'"{workflow.name}" calls handlers. Name their file with --handlers.'
            )
        return compile_plan(
            workflow, self._registry(), self.setting("reducers"), self.setting("subgraphs")
        )

    def _registry(self) -> Registry:
        """The file's `handlers`, or else its functions."""
        code = self.code or {}
        listed = code.get("handlers")
        if isinstance(listed, dict | list | tuple):
            return listed
        if self.has_own_handlers:
            return {}
        return {
            definition.name if (definition := handler_of(value).definition) else name: value
            for name, value in code.items()
            if inspect.isfunction(value)
        }


def load(spec: str, handlers: Path | None) -> LoadedWorkflow:
    file, colon, name = spec.rpartition(":")
    path, name = (Path(file), name) if colon and file.lower().endswith(".py") else (Path(spec), "")
    code = None if handlers is None else _run_file(handlers)
    if path.suffix.lower() != ".py":
        workflow, report = read_workflow(path)
        if workflow is None:
            raise report.as_error()
        return LoadedWorkflow(workflow, report, code)
    own = _run_file(path)
    candidates = {
        key: getattr(value, "workflow", value)
        for key, value in own.items()
        if not inspect.ismodule(value)
    }
    found = {key: value for key, value in candidates.items() if isinstance(value, Workflow)}
    if not found:
        raise InvalidWorkflowError(f"{path} has no workflow. Mark an async function @wf.workflow.")
    if (name or len(found) > 1) and name not in found:
        raise InvalidWorkflowError(
            f"{path}: name one of its workflows, after a colon. {suggest(name, found)}"
        )
    workflow = found[name or next(iter(found))]
    report = ValidationReport(locate=workflow._origin.locate)
    if code is not None:
        return LoadedWorkflow(workflow, report, code)
    return LoadedWorkflow(workflow, report, own, has_own_handlers=workflow._origin.body is not None)


def _run_file(path: Path) -> Json:
    spec = (
        importlib.util.spec_from_file_location(f"_wf_{path.stem}", path) if path.is_file() else None
    )
    if spec is None or spec.loader is None:
        raise InvalidWorkflowError(f"{path}: there is no such Python file. Check the path.")
    sys.path.insert(0, str(path.resolve().parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)
