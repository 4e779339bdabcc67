"""Reading JSON and YAML files, with errors that give the file and the line."""

from __future__ import annotations

import functools
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, SequenceNode

from wf_core.documents.report import ValidationReport, read_document
from wf_core.documents.validation import analyse
from wf_core.errors import InvalidWorkflowError
from wf_core.handlers.marks import Registry, by_name
from wf_core.models.workflow import Origin, Workflow, refuse_oversized
from wf_core.questions.answers import Answer, GivenAnswers, fault_of
from wf_core.values import MAX_DEPTH, Json

# These are checked before a file is parsed. Only a run's input has a reason to be large.
MAX_YAML_BYTES: Final = 2_000_000
MAX_DOCUMENT_BYTES: Final = 32_000_000
MAX_INPUT_BYTES: Final = 500_000_000


def load_workflow(path: str | os.PathLike[str], registry: Registry | None = None) -> Workflow:
    """Read a `.json`, `.yaml` or `.yml` document. The error lists every fault, with its line."""
    workflow, report = read_workflow(Path(path))
    if workflow is not None:
        analyse(workflow, None if registry is None else by_name(registry), None, report)
    if workflow is None or not report.ok:
        raise report.as_error()
    return workflow


def read_workflow(path: Path) -> tuple[Workflow | None, ValidationReport]:
    """The document, as far as it can be read, and the faults in its form."""
    text = _read_text(path, MAX_DOCUMENT_BYTES, "Pass large data as the run's input")
    report = ValidationReport(locate=functools.partial(_locate, path, text))
    workflow = read_document(_parse_document(path, text), report)
    if workflow is not None:
        workflow._origin = Origin(report.locate)
    return workflow, report


def read_input(path: Path) -> Any:
    return _parse(path, _read_text(path, MAX_INPUT_BYTES, "Split it"))


def read_answers(path: Path) -> list[tuple[str, Answer]]:
    data = _parse(path, _read_text(path, MAX_DOCUMENT_BYTES, "Split it"))
    try:
        return GivenAnswers.model_validate(
            {"answers": data} if isinstance(data, list) else data
        ).by_id()
    except ValidationError as error:
        form = "a list of {interrupt_id, outcome, payload}"
        raise InvalidWorkflowError(f"{path}: {fault_of(error)} It must hold {form}.") from None


def _read_text(path: Path, limit: int, remedy: str) -> str:
    if path.suffix.lower() in (".yaml", ".yml"):
        limit, remedy = MAX_YAML_BYTES, "Use JSON for large data"
    elif path.suffix.lower() != ".json":
        raise InvalidWorkflowError(f"{path}: its format is unknown. Name it .json, .yaml or .yml.")
    try:
        if path.stat().st_size > limit:
            raise InvalidWorkflowError(f"{path}: it is over {limit:,} bytes. {remedy}.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidWorkflowError(f"{path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InvalidWorkflowError(f"{path}: it is not UTF-8 text. Save it as UTF-8.") from None


def _parse(path: Path, text: str) -> Any:
    if not text.strip():
        raise InvalidWorkflowError(f"{path}: the file is empty. Give it some content.")
    if "\0" in text:
        raise InvalidWorkflowError(f"{path}: it holds NUL bytes, as UTF-16 does. Save it as UTF-8.")
    try:
        if path.suffix.lower() == ".json":
            return json.loads(text, object_pairs_hook=_without_duplicates)
        refuse_oversized(data := YAML(typ="safe", pure=True).load(text))
        return data
    except json.JSONDecodeError as error:
        where = f"{path}:{error.lineno}"
        cause = f"{error.msg} at column {error.colno}, before {text[error.pos : error.pos + 20]!r}."
        cause += " Fix the JSON, which allows no comments and no trailing commas."
    except MarkedYAMLError as error:
        number = (error.problem_mark or error.context_mark).line
        # A key that lacks its colon and space is noticed only on the line after it.
        near = "\n".join(text.split("\n")[max(number - 1, 0) : number + 1])[-120:]
        where = f"{path}:{number + 1}"
        cause = f"{error.problem or error.context}, in {near!r}. Fix the YAML."
    except RecursionError:
        where, cause = str(path), f"it is nested over {MAX_DEPTH} deep. Flatten it."
    except (YAMLError, ValueError, TypeError, AssertionError) as error:
        where, cause = str(path), str(error).partition("\n")[0]
    raise InvalidWorkflowError(f"{where}: {cause}")


# A DAG file may name one document in many tasks. Validation copies what it is given.
_parse_document: Final = functools.lru_cache(maxsize=32)(_parse)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> Json:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        seen: set[str] = set()
        twice = next(key for key, _ in pairs if key in seen or seen.add(key))  # type: ignore[func-returns-value]
        raise ValueError(f'the key "{twice}" is given twice in one object. Remove one.')
    return fields


def _locate(path: Path, text: str, where: str) -> str:
    """The file, and the line of the deepest part of `where` that it holds."""
    found = _outline(text)
    if found is None:
        return str(path)
    line = found.start_mark.line
    for part in re.findall(r"[^.\[\]]+", where):
        if isinstance(found, MappingNode):
            members = {
                key.value: (key, value) for key, value in found.value if type(key.value) is str
            }
        elif isinstance(found, SequenceNode):
            members = {str(index): (value, value) for index, value in enumerate(found.value)}
        else:
            break
        if part not in members:
            break
        line, found = members[part][0].start_mark.line, members[part][1]
    return f"{path}:{line + 1}"


@functools.lru_cache(maxsize=1)
def _outline(text: str) -> Any:
    """Parse a file's structure, with line numbers.

    JSON is YAML too, once it has no tabs.
    """
    if len(text) <= MAX_YAML_BYTES:
        with suppress(YAMLError, RecursionError):
            return YAML(typ="safe", pure=True).compose(text.replace("\t", " "))
    return None
