"""A form for each kind of open question, built from its `resume_schema`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Final

from wf_airflow.server.questions import OpenQuestion
from wf_core import InterruptRequest
from wf_core.platform import Field, encode_sorted, fields_of

MAX_QUESTIONS_SHOWN: Final = 200


@dataclass
class Form:
    """Questions that are answered alike, so that any number of them can be at once."""

    dag_id: str
    sample: InterruptRequest
    fields: list[Field]
    questions: list[OpenQuestion] = field(default_factory=list)
    count: int = 0


def forms_for(questions: Iterable[OpenQuestion]) -> list[Form]:
    forms: dict[bytes, Form] = {}
    for question in questions:
        asked, dag_id = question.request, question.address.dag_id
        drafted = None if asked.draft is None else sorted(asked.draft)
        key = encode_sorted(
            [dag_id, asked.kind, asked.outcomes, asked.resume_schema, asked.needs, drafted]
        )
        form = forms[key] = forms.get(key) or Form(dag_id, asked, fields_of(asked))
        form.count += 1
        if form.count <= MAX_QUESTIONS_SHOWN:
            form.questions.append(question)
    return list(forms.values())
