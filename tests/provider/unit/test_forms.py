"""The fields of a form, and what a reviewer is told of a wrong value."""

from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Any, Literal

import pytest
from pydantic import BaseModel, Field, create_model

from wf_airflow.plugin.forms import form_of
from wf_core import InterruptRequest
from wf_core.platform import faults_in


class Colour(Enum):
    RED = "red"


class Node(BaseModel):
    name: str = Field(max_length=3)
    children: list["Node"] = []


def question_for(hint):
    schema = create_model("Answer", field=(hint, ...)).model_json_schema()
    return InterruptRequest("id", "root", "ask", "ask", {}, ["ok"], {}, schema, [], [], 0.0)


@pytest.mark.parametrize(
    ("hint", "kind", "nullable"),
    [
        (str | None, "text", True),
        (Decimal | None, "decimal", True),
        (date, "date", False),
        (Colour | None, "choice", True),
        (Literal["only"], "choice", False),
        (list[int], "list", False),
        (Node | None, "object", True),
        (tuple[int, str], "json", False),
        (dict[str, int], "json", False),
        (int | list[int], "json", False),
        (Any, "any", False),
    ],
)
def test_each_hint_has_its_field(hint, kind, nullable):
    (field,) = form_of(question_for(hint))
    assert (field.kind, field.nullable, field.required) == (kind, nullable, True)


def test_a_model_that_holds_itself_ends_in_json():
    (field,) = form_of(question_for(Node))
    kinds = []
    while field is not None:
        kinds.append(field.kind)
        field = field.fields[1] if field.fields else field.entry
    assert kinds == ["object", "list"] * 3 + ["json"]


@pytest.mark.parametrize(
    ("hint", "value", "path", "message"),
    [
        (int | None, "x", (), "Enter a whole number."),
        (Colour, "blue", (), "Choose one of: red."),
        (Node | None, {}, ("name",), "Fill this in."),
        (
            list[Node],
            [{"name": "long"}],
            (0, "name"),
            "Too long. The greatest number of characters is 3.",
        ),
        (set[int], [1, 1], (), "Two entries are the same. Remove one."),
    ],
)
def test_a_fault_has_its_field_and_no_word_of_schemas(hint, value, path, message):
    (fault,) = faults_in(question_for(hint), {"field": value})
    assert (fault.path, fault.message) == (("field", *path), message)
