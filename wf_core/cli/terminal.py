"""Showing a run's text at a terminal, and asking its questions there."""

from __future__ import annotations

import json
import sys
from typing import Any

from rich.console import Console

from wf_core.errors import RuleError
from wf_core.journal.keys import name_of_frame
from wf_core.journal.records import Answered
from wf_core.questions.answers import Answer, InterruptRequest, check_answer, record_of
from wf_core.questions.forms import Field, fields_of
from wf_core.storage.wording import printable

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str) -> None:
    console.print(printable(text))


def describe(question: InterruptRequest) -> str:
    shown = json.dumps(question.payload, ensure_ascii=False)
    choice = " | ".join(question.outcomes)
    takes = "" if choice == "submitted" else f" (outcome: {choice})"
    if question.draft is not None:
        shown += f"  draft: {json.dumps(question.draft, ensure_ascii=False)}"
    return f"{question.id}  {question.kind}{takes}  {shown}"


def ask(question: InterruptRequest, answered_by: str) -> Answered:
    """Asks until the answer fits. Raises `EOFError` at Ctrl-D."""
    say(f"\n{question.kind}, in {name_of_frame(question.frame_id)}")
    say(json.dumps(question.payload, indent=2, ensure_ascii=False))
    if question.refusal:
        say(f"The last answer could not be used: {question.refusal}")
    while True:
        fields, outcome = fields_of(question), question.outcomes[0]
        if len(question.outcomes) > 1:
            outcome = _read(f"Outcome ({' | '.join(question.outcomes)})")
        elif not fields:
            _read("Press Enter to go on")
        if question.draft is not None:
            draft = json.dumps(question.draft, ensure_ascii=False)
            say(f"A field that is left empty keeps the draft: {draft}")
        given = ((field, _read(_prompt(field))) for field in fields)
        values = {field.name: _value(field, text) for field, text in given if text}
        try:
            answer = record_of(question.id, Answer(outcome, values.get("", values), answered_by))
            check_answer(question, answer)
        except RuleError as error:
            say(f"That is refused: {error}")
        else:
            return answer


def _read(prompt: str) -> str:
    print(f"{printable(prompt)}: ", end="", file=sys.stderr, flush=True)
    return input().strip()


def _prompt(field: Field) -> str:
    kind = " | ".join(map(str, field.choices)) or {"boolean": "true | false"}.get(
        field.kind, field.kind
    )
    return f"{field.label} ({kind}{'' if field.required else ', optional'})"


def _value(field: Field, text: str) -> Any:
    if field.kind == "text" or text in field.choices:
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
