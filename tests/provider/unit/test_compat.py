import ast

import pytest

from dev.private_airflow import ROOT
from wf_airflow import compat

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


def test_no_other_module_imports_a_private_part_of_airflow():
    sources = [path for path in (ROOT / "wf_airflow").rglob("*.py") if path.stem != "compat"]
    imported = {
        statement.module if isinstance(statement, ast.ImportFrom) else statement.names[0].name
        for path in sources
        for statement in ast.walk(ast.parse(path.read_text()))
        if isinstance(statement, ast.ImportFrom | ast.Import)
    }
    assert {name for name in imported if name.split(".")[0] == "airflow"} == PUBLIC
