import ast
from contextlib import suppress

import pytest

from dev.private_airflow import ROOT
from tests.support.live import IS_3_4
from wf_airflow import compat, versions

PUBLIC = {
    "airflow.plugins_manager",
    "airflow.providers.standard.operators.empty",
    "airflow.sdk",
    "airflow.sdk.bases.decorator",
    "airflow.sdk.exceptions",
    "airflow.sdk.log",
    "airflow.triggers.base",
}


@pytest.mark.parametrize("name", " ".join(compat.HOMES.values()).split())
def test_airflow_still_has_each_private_name_that_we_use(name):
    assert getattr(compat, name) is not None


@pytest.mark.slow
def test_the_names_that_only_3_4_has_are_there_exactly_when_it_is_installed():
    def exists(name):
        with suppress(ImportError):
            return versions.new(name) is not None
        return False

    assert all(map(exists, " ".join(versions.NEW_HOMES.values()).split())) == IS_3_4
    assert isinstance(versions.installed, versions.Airflow34) == IS_3_4


def test_no_other_module_imports_a_private_part_of_airflow():
    sources = [path for path in (ROOT / "wf_airflow").rglob("*.py") if path.stem != "compat"]
    imported = {
        statement.module if isinstance(statement, ast.ImportFrom) else statement.names[0].name
        for path in sources
        for statement in ast.walk(ast.parse(path.read_text()))
        if isinstance(statement, ast.ImportFrom | ast.Import)
    }
    assert {name for name in imported if name.split(".")[0] == "airflow"} == PUBLIC
