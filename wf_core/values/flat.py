"""Finds models whose JSON form is just their fields, so that storing one needs no check."""

from __future__ import annotations

from typing import Any, Literal, get_origin

from pydantic import BaseModel

from wf_core.values.annotations import fields_of, metadata_in, outer_classes, parts_of
from wf_core.values.notes import SCALARS

# The types that each field's value may have.
FlatFields = dict[str, tuple[type, ...]]


def flat_fields(hint: Any) -> FlatFields | None:
    """None unless the hint is a model of text, numbers and booleans, with no rules of its own."""
    if get_origin(hint) or not isinstance(hint, type) or not issubclass(hint, BaseModel):
        return None
    decorators = hint.__pydantic_decorators__
    has_code = any(getattr(decorators, name) for name in decorators.__dataclass_fields__)
    has_hooks = hint.__pydantic_post_init__ or hint.__pydantic_custom_init__
    if has_code or has_hooks or hint.model_config or hint.__pydantic_root_model__:
        return None
    if metadata_in(hint) or any(get_origin(part) is Literal for part in parts_of(hint)):
        return None
    if hint.model_dump is not BaseModel.model_dump:
        return None
    fields = {field.name: outer_classes(field.hint) for field in fields_of(hint)}
    has_own_keys = all(f.keys == (f.name,) and not f.is_excluded for f in fields_of(hint))
    return fields if has_own_keys and all(map(SCALARS.issuperset, fields.values())) else None


def is_flat(model: Any, fields: FlatFields) -> bool:
    """Whether each field was set, to a value of its own type."""
    values = vars(model)
    if len(values) != len(fields) or len(model.__pydantic_fields_set__) != len(fields):
        return False
    return all(type(values.get(name)) in classes for name, classes in fields.items())
