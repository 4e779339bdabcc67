"""A version of pydantic-ai that we cannot use is refused with the remedy, before any call."""

import importlib
import re
import sys
import tomllib
from importlib import metadata

import pytest
from pydantic_ai import Agent, FunctionToolset

import wf_core as wf
import wf_core.ai
from dev.private_airflow import ROOT
from tests.support.agents import Script
from tests.support.bodies import execute
from tests.support.documents import call, document
from tests.support.paying import DAY, each_of
from wf_core.ai.installed import LOWEST_VERSIONS
from wf_core.identity.carried import Inspector


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a package seem to have this version."""

    def install(package, version):
        folder = tmp_path / f"{package.replace('-', '_')}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


def remove_attribute(monkeypatch, cls, name):
    """From now on, the objects of this class are made without it."""
    make = cls.__init__

    def make_without(self, *args, **kwargs):
        make(self, *args, **kwargs)
        delattr(self, name)

    monkeypatch.setattr(cls, "__init__", make_without)


@pytest.mark.parametrize(
    ("package", "version"),
    [("pydantic-ai-slim", "2.27.0"), ("pydantic-ai-slim", "2.9.0"), ("genai-prices", "0.1.1")],
)
def test_importing_with_an_old_package_names_its_version_and_the_remedy(install, package, version):
    install(package, version)
    with pytest.raises(
        ImportError, match=f'needs {package} .* {version} is installed.*"Installing"'
    ):
        importlib.reload(wf_core.ai)


def test_versions_are_compared_as_numbers(install):
    install("pydantic-ai-slim", "2.100.0")
    assert importlib.reload(wf_core.ai).Durability.records_calls


def test_importing_without_the_extra_says_to_install_it(monkeypatch):
    def not_found(package):
        raise metadata.PackageNotFoundError(package)

    monkeypatch.setattr(metadata, "version", not_found)
    with pytest.raises(ModuleNotFoundError, match=re.escape("Install wf-airflow[ai]")):
        importlib.reload(wf_core.ai)


def test_the_providers_module_says_the_same_before_it_imports_pydantic_ai(install, monkeypatch):
    install("pydantic-ai-slim", "2.27.0")
    monkeypatch.setitem(sys.modules, "pydantic_ai", None)
    monkeypatch.delattr(wf, "ai")
    for name in ("wf_core.ai", "wf_airflow.ai"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(ImportError, match=r"2\.27\.0 is installed"):
        importlib.import_module("wf_airflow.ai")


def test_the_versions_that_are_checked_are_those_that_the_extra_declares():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = (each.partition(",")[0] for each in project["optional-dependencies"]["ai"])
    assert dict(each.split(">=") for each in declared) == LOWEST_VERSIONS


@pytest.mark.parametrize(
    ("cls", "name"),
    [
        (Agent, "_instructions"),
        (Agent, "_system_prompts"),
        (Agent, "_system_prompt_functions"),
        (Agent, "_output_validators"),
        (FunctionToolset, "_instructions"),
    ],
)
def test_importing_fails_if_a_private_attribute_is_missing(cls, name, monkeypatch):
    remove_attribute(monkeypatch, cls, name)
    monkeypatch.setattr(Agent, "system_prompt", lambda *_: None)  # These two would miss it first.
    monkeypatch.setattr(Agent, "output_validator", lambda *_: None)
    with pytest.raises(ImportError, match=rf"has no \w+\.{name}, .* Upgrade wf-airflow"):
        importlib.reload(wf_core.ai)


@pytest.fixture
def script():
    return Script("done")


@pytest.fixture
def ask(script):
    """A cached handler, whose agent lacks an attribute."""
    agent = Agent(script.model)
    del agent._system_prompts

    @wf.node(cache=DAY)
    async def ask(text: str = "Help") -> str:
        return (await agent.run(text)).output

    return ask


def test_a_body_stops_if_the_cache_cannot_see_an_agents_prompt(script, ask, tmp_path):
    run = execute(each_of(ask, ["a", "b"]), database=tmp_path / "wf.sqlite")
    assert "has no Agent._system_prompts" in run.error
    assert script.requests == []


def test_a_document_stops_if_the_cache_cannot_see_an_agents_prompt(script, ask, tmp_path):
    with pytest.raises(wf.WorkflowExecutionError, match=r"has no Agent\._system_prompts"):
        wf.execute_workflow(
            document(call("ask", read=None)), {}, [ask], database=tmp_path / "wf.sqlite"
        )
    assert script.requests == []


def test_bare_instructions_as_earlier_versions_keep_them_count_for_the_cache():
    def fingerprint(text):
        agent = Agent("test")
        agent._instructions = [text]
        return Inspector().fingerprint(lambda: agent.run("Help"), None)

    assert fingerprint("kind") != fingerprint("brief")
