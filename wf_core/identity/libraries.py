"""Tells the user's code from a library's, and finds what a library's object was made with.

A library's code is not read, or each upgrade would look like an edit. Its objects are not taken
apart either, as they are full of connections and counters. Only their settings count: the
attributes that are named after a parameter of their class, and that no method of it changes.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import site
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, Final

from wf_core.errors import CallerError
from wf_core.identity.agents import settings_of_agent
from wf_core.identity.code import codes_in, constants_of, instructions_in
from wf_core.identity.forms import COLLECTIONS, is_value
from wf_core.values import MISSING, Json
from wf_core.values.annotations import cached_by_class, fields_of, is_record, read_signature

OUR_PACKAGES: Final = ("wf_core", "wf_airflow")
_LIBRARY_HEADERS: Final = ("user-agent", "accept-encoding", "connection")
_FOLDERS: Final = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    "<frozen",
)


def package_of(value: Any) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return name.partition(".")[0] if isinstance(name, str) else ""


def is_installed(file: str | None) -> bool:
    return file is None or file.startswith(_FOLDERS) or "/site-packages/" in file


def is_generated(value: object) -> bool:
    """Whether it is a function that Python has written, for a dataclass or a named tuple."""
    return isinstance(value, FunctionType) and (
        value.__code__.co_qualname.startswith("__create_fn__")
        or str(value.__globals__.get("__name__")).startswith("namedtuple_")
    )


def is_users(value: FunctionType | type | ModuleType, own_package: str) -> bool:
    """`own_package` is that of the handler. It is the user's even if it is installed."""
    if isinstance(value, FunctionType):
        code, package = value.__code__, str(value.__globals__.get("__name__")).partition(".")[0]
        return not is_generated(value) and _is_users_file(code.co_filename, package, own_package)
    module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    if module is None or module.__name__ == "__main__":  # It was run from a file or a prompt.
        return True
    file = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None)
    return _is_users_file(file, package_of(module), own_package)


def is_users_package(name: str, own_package: str) -> bool:
    """The same for a package that may not be imported yet."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin in ("built-in", "frozen"):
        return False
    file = spec.origin or next(iter(spec.submodule_search_locations or ()), None)
    return _is_users_file(file, name, own_package)


def imports_us(function: FunctionType) -> bool:
    """Whether its module was written for workflows. Its package is then the user's."""
    return _imports_us(function.__globals__.get("__name__"))


@functools.lru_cache(maxsize=1024)
def _imports_us(module: str) -> bool:
    values = list(getattr(sys.modules.get(module), "__dict__", {}).values())
    named = (value for value in values if type(value) in (ModuleType, FunctionType))
    return any(package_of(value) in OUR_PACKAGES for value in named)


@functools.lru_cache(maxsize=4096)
def _is_users_file(file: str | None, package: str, own_package: str) -> bool:
    return package not in OUR_PACKAGES and (package == own_package or not is_installed(file))


def has_constant(module: ModuleType, name: str) -> bool:
    """Whether a library's module has data under this name, as a package of prompts does."""
    if package_of(module) in sys.stdlib_module_names or package_of(module) in OUR_PACKAGES:
        return False
    with suppress(Exception):  # A module may load the name only now, and that may fail.
        value = getattr(module, name)
        return is_value(value) or isinstance(value, (ModuleType, *COLLECTIONS))
    return False


def is_plain_data(value: object) -> bool:
    """Whether an object only holds values, whoever wrote its class."""
    return is_record(value) or isinstance(value, SimpleNamespace | Namespace)


def attributes_of(value: object) -> Json:
    """What an object holds, with no property run."""
    found = {name: getattr(value, name, MISSING) for name in _slots_of(type(value))}
    found |= getattr(value, "__dict__", {}) if type(value).__dictoffset__ else {}
    for name in ("__pydantic_extra__", "__pydantic_private__"):
        found |= found.pop(name, None) or {}
    return {
        name: held
        for name, held in found.items()
        if not name.startswith("__") and held is not MISSING and name not in _memos_of(type(value))
    }


def attribute_of(value: object, name: str) -> Any:
    """One of those, or `MISSING`."""
    held = getattr(value, "__dict__", None) if type(value).__dictoffset__ else None
    if held is not None and name in held:
        return MISSING if name in _memos_of(type(value)) else held[name]
    return attributes_of(value).get(name, MISSING) if _slots_of(type(value)) else MISSING


@cached_by_class
def _slots_of(cls: type) -> list[str]:
    bases = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    return [name for each in bases for name in each if inspect.ismemberdescriptor(each[name])]


@cached_by_class
def _memos_of(cls: type) -> set[str]:
    """An object holds its cached properties only once they have been read."""
    attributes = (pair for base in cls.__mro__ for pair in vars(base).items())
    return {name for name, each in attributes if isinstance(each, functools.cached_property)}


def settings_of(value: object) -> Json:
    """Those that have their defaults are left out, as an upgrade may add some."""
    describe = _describer_of(type(value))
    if describe is not None:
        try:
            return describe(value)
        except CallerError:
            raise
        except Exception:  # A subclass, or another release, may not have those attributes.
            pass
    parameters, settings = _parameters_of(type(value)), {}
    held = attributes_of(value) if parameters else {}
    for name, default in parameters.items():
        setting = held.get(name, held.get(f"_{name}", default))
        if setting is not default and not (is_value(setting) and _is_same(setting, default)):
            settings[name] = setting if _is_setting(setting) else _text_of(setting)
    return settings


def is_known_by_settings(value: Any) -> bool:
    """Whether two such objects with equal settings give the same results."""
    if _describer_of(type(value)) not in (_settings_of_http_client, _settings_of_model_client):
        return False
    return not getattr(value, "cookies", None) and not getattr(value, "cookie_jar", None)


@cached_by_class
def _describer_of(cls: type) -> Callable[[Any], Json] | None:
    names = (f"{package_of(base)}.{base.__name__}" for base in cls.__mro__)
    return next(filter(None, map(_DESCRIBERS.get, names)), None)


def _is_same(value: object, other: object) -> bool:
    return type(value) is type(other) and bool(value == other)


def _is_setting(value: object) -> bool:
    if is_value(value) or isinstance(value, (*COLLECTIONS, FunctionType, type)):
        return True
    return is_plain_data(value) or _describer_of(type(value)) is not None


def _text_of(value: object) -> str | None:
    """An object such as a URL stands for its text. One such as a connection stands for nothing."""
    cls: Any = type(value)
    is_like_value = cls.__eq__ is not object.__eq__ and cls.__str__ is not object.__str__
    return str(value) if is_like_value else None


@cached_by_class
def _parameters_of(cls: type) -> Json:
    """By name, the defaults of the parameters that are settings."""
    # Objects of the standard library are locks, files and loggers, and none decides a result.
    bases = [base for base in cls.__mro__ if package_of(base) not in sys.stdlib_module_names]
    parameters: Json = {
        each.name: each.make_default() if each.make_default and each.has_fixed_default else MISSING
        for each in fields_of(cls)
    }
    for base in bases:
        if isinstance(method := vars(base).get("__init__"), FunctionType):
            for parameter in list(read_signature(method).parameters.values())[1:]:
                parameters.setdefault(parameter.name, parameter.default)
    changed = {
        step.argval.removeprefix("_")
        for base in bases
        for name, method in vars(base).items()
        if isinstance(method, FunctionType) and not name.startswith(("__init", "__set", "__post"))
        for step in instructions_in(method.__code__)
        if step.opname == "STORE_ATTR"
    }
    return {name: default for name, default in parameters.items() if name not in changed}


def _settings_of_http_client(client: Any) -> Json:
    """Those of httpx, requests and aiohttp. Some headers only say which library is installed."""
    headers = {name.lower(): value for name, value in client.headers.items()}
    auth = getattr(client, "auth", None)
    return {
        "base_url": str(getattr(client, "_base_url", None) or ""),
        "headers": {name: v for name, v in headers.items() if name not in _LIBRARY_HEADERS},
        "params": str(getattr(client, "params", "")),
        "auth": auth if auth is None or isinstance(auth, tuple) else _values_in(auth),
    }


def _values_in(value: object) -> Json:
    return {name: held for name, held in attributes_of(value).items() if is_value(held)}


def _settings_of_model_client(client: Any) -> Json:
    """Those of openai and anthropic. Their parameters include their own version."""
    names = "api_key", "auth_token", "organization", "project", "_custom_headers", "_custom_query"
    found = {name.removeprefix("_"): getattr(client, name, None) for name in names}
    return {"base_url": str(client.base_url), **{name: v for name, v in found.items() if v}}


def _settings_of_statement(statement: Any) -> Json:
    compiled = statement.compile()
    return {"text": str(compiled), "values": compiled.params}


def _settings_of_jinja(template: Any) -> Json:
    """A template keeps only the code that it was compiled to."""
    codes = codes_in(template.root_render_func.__code__)
    return {"text": [constants_of(code) for code in codes]}


# For classes whose parameters do not say what their objects hold.
_DESCRIBERS: Final[dict[str, Callable[[Any], Json]]] = {
    "pydantic_ai.Agent": settings_of_agent,
    "wf_core.StoredSequence": lambda stored: {"items": stored.items.digest},
    "httpx.BaseClient": _settings_of_http_client,
    "httpx2.BaseClient": _settings_of_http_client,
    "requests.Session": _settings_of_http_client,
    "aiohttp.ClientSession": _settings_of_http_client,
    "openai.BaseClient": _settings_of_model_client,
    "anthropic.BaseClient": _settings_of_model_client,
    "sqlalchemy.Select": _settings_of_statement,
    "sqlalchemy.TextClause": _settings_of_statement,
    "pydantic.TypeAdapter": lambda adapter: {"type": adapter._type},
    "jinja2.DictLoader": lambda loader: {"mapping": loader.mapping},
    "jinja2.Template": _settings_of_jinja,
    "string.Template": lambda template: {"template": template.template},
    "operator.itemgetter": lambda getter: {"of": repr(getter)},
    "operator.attrgetter": lambda getter: {"of": repr(getter)},
    "configparser.RawConfigParser": lambda parser: {
        name: dict(parser.items(name, raw=True)) for name in parser
    },
    "numpy.ndarray": lambda array: {"values": array.tolist()},
    "pandas.NDFrame": lambda table: {"values": table.to_csv()},
    "polars.DataFrame": lambda table: {"values": table.to_dicts()},
    "pyarrow.Table": lambda table: {"values": table.to_pydict()},
}
