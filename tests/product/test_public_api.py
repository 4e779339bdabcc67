"""`public_api.txt` lists what is public. A line leaves it only with a step in the changelog."""

import enum
import inspect
import typing
from pathlib import Path

import msgspec
import pydantic
import typer
from airflow.sdk import BaseOperator

import wf_airflow
import wf_core
from wf_airflow import ai as airflow_ai
from wf_airflow.cli.definition import get_commands
from wf_airflow.options import config
from wf_airflow.plugin.app import create_app
from wf_core import ai, testing
from wf_core.cli.app import app

SNAPSHOT = Path(__file__).with_name("public_api.txt")
FORMAT_METHODS = ("from_field_map", "validate_structure")


def parameters_of(function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if "Unpack" in str(parameter.annotation):
            (options,) = typing.get_args(typing.get_type_hints(function)[parameter.name])
            yield from (f"({name}=)" for name in options.__optional_keys__)
        elif parameter.kind is parameter.KEYWORD_ONLY:
            is_required = parameter.default is parameter.empty
            yield f"({parameter.name}={' required' * is_required})"
        elif parameter.kind is not parameter.VAR_KEYWORD and parameter.name != "self":
            yield f"({position}: {parameter.name})"


def members_of(value):
    if inspect.isfunction(value):
        return parameters_of(value)
    if not inspect.isclass(value):
        return []
    if issubclass(value, pydantic.BaseModel):
        methods = [name for name in FORMAT_METHODS if hasattr(value, name)]
        return [f".{name}" for name in (*value.model_fields, *methods)]
    if value is wf_core.ValidationReport:
        return [f".{name}" for name in ("ok", "errors", "raise_for_errors") if name in dir(value())]
    if issubclass(value, enum.Enum):
        return [f".{name}" for name in value.__members__]
    if issubclass(value, msgspec.Struct):
        return [f".{name}" for name in value.__struct_fields__]
    if issubclass(value, BaseOperator):
        return parameters_of(value.__init__)
    return [
        f".{name}" for name in (*vars(value), *inspect.get_annotations(value)) if name[0] != "_"
    ]


def public_api():
    for module in (wf_core, testing, wf_airflow):
        for name in module.__all__:
            for member in ("", *members_of(getattr(module, name))):
                yield f"{module.__name__}.{name}{member}"
    for durability in (ai.Durability, airflow_ai.Durability):
        name = f"{durability.__module__.removesuffix('.durability')}.Durability"
        yield from (f"{name}{parameter}" for parameter in parameters_of(durability.__init__))
    for name, command in typer.main.get_command(app).commands.items():
        yield from (
            f"wf {name} {flag}".strip() for flag in ["", *(p.opts[0] for p in command.params)]
        )
    for command in get_commands()[0].subcommands:
        yield from (f"airflow wf {command.name} {argument.flags[0]}" for argument in command.args)
    yield from (f"[wf_airflow] {option.name}" for option in config.OPTIONS)
    for path, methods in create_app().openapi()["paths"].items():
        for method, route in methods.items():
            names = [p["name"] for p in route.get("parameters", ()) if p["in"] == "query"]
            for query in ("", *(f"?{name}" for name in names if "/api/" in path)):
                yield f"{method.upper()} /wf{path}{query}"


def test_nothing_public_is_removed_or_added_unawares():
    promised, offered = set(SNAPSHOT.read_text().splitlines()), set(public_api())
    assert promised - offered == set(), "A released name, argument, flag or route is gone."
    assert offered - promised == set(), f"If these are to be supported for good, add to {SNAPSHOT}"
