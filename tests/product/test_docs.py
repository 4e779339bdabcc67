"""Runs the docs' examples. CONTRIBUTING.md says how a page marks them."""

import os
import re
import subprocess
import sys

import pytest

import wf_airflow
import wf_core
from dev.private_airflow import BIN, ROOT
from tests.support.clients import chat
from tests.support.http import http_server
from tests.support.manual import PAGES, blocks_of, write_files
from wf_airflow.options import config
from wf_airflow.options.job import OPTION_NAMES


@pytest.fixture
def _model_server(monkeypatch):
    with http_server(lambda _, request: chat("Double charge", request["model"])) as port:
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("OPENAI_API_KEY", "key")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "title=" in p.read_text()], ids=lambda p: p.name
)
@pytest.mark.usefixtures("_model_server")
def test_the_files_of_a_page_load_and_its_commands_print_what_it_shows(page, tmp_path):
    for path in write_files(page, tmp_path):
        if path.suffix == ".py":
            assert subprocess.run([sys.executable, path], cwd=tmp_path).returncode == 0
    env = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    for command, shown in re.findall(
        r"^\$ (.*)\n((?:[^$].*\n)*)", "".join(blocks_of(page, "console")), re.MULTILINE
    ):
        done = subprocess.run(
            command, shell=True, cwd=tmp_path, env=env, input="", capture_output=True, text=True
        )
        printed = done.stdout + done.stderr
        assert [line for line in shown.splitlines() if line not in printed] == [], printed


def test_other_python_in_the_docs_is_quoted_from_the_example_dags():
    examples = "".join(path.read_text() for path in (ROOT / "dags").glob("*.py"))
    quoted = [block for page in PAGES for block in blocks_of(page, "python")]
    assert (len(quoted) > 0, [block for block in quoted if block not in examples]) == (True, [])


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return {heading.lower().replace(" ", "-") for heading in headings}

    broken = [
        (page.name, file, anchor)
        for page in PAGES
        for file, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text())
        if not (target := page.parent / file).exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_reference_has_every_public_name_and_option():
    options = [*OPTION_NAMES, *(option.name for option in config.OPTIONS)]
    words = set(re.findall(r"\w+", (ROOT / "docs/reference.md").read_text()))
    assert {*wf_core.__all__, *wf_airflow.__all__, *options} - words == set()
