"""The route that serves a question's files, and who may use it."""

import hashlib
from unittest import mock

import pytest

from tests.support.simulated import Run
from wf_airflow.plugin import access

SCRIPT = b"<svg xmlns='http://www.w3.org/2000/svg'><script>alert(1)</script></svg>"
FILES = {"a.png": b"the first scan" * 99, "b.html": SCRIPT, 'c "é".svg': SCRIPT + b" "}


def checksum_of(data):
    return f"sha256-{hashlib.sha256(data).hexdigest()}"


@pytest.fixture
def run(airflow, tmp_path):
    airflow.parse("showing_files")
    for name, data in FILES.items():
        (tmp_path / name).write_bytes(data)
    made = Run(airflow, "showing_files", folder=str(tmp_path)).reach("deferred")
    made.asked = {each["payload"]["file"]["name"]: each for each in made.questions(3)}
    return made


def get(run, data, user="viewer", **query):
    query["checksum"] = checksum_of(data)
    return run.airflow.client(user).get(f"/wf/pages{run.path()}/file", params=query)


def test_a_file_is_served_as_its_type_or_as_bytes_and_never_as_a_page(run):
    replies = [get(run, data, question=run.asked[name]["id"]) for name, data in FILES.items()]
    assert [reply.content for reply in replies] == list(FILES.values())
    types = [reply.headers["content-type"] for reply in replies]
    assert types == ["image/png", "application/octet-stream", "image/svg+xml"]
    for headers in (reply.headers for reply in replies):
        assert headers["content-security-policy"].startswith("sandbox; default-src 'none'")
        assert headers["x-content-type-options"] == "nosniff"
    assert headers["content-disposition"] == "attachment; filename*=UTF-8''c%20%22%C3%A9%22.svg"


def test_a_question_gives_neither_another_s_file_nor_its_own_hidden_one(run):
    own = run.asked["a.png"]
    assert "passport" not in own["payload"]
    for data in (FILES["b.html"], b"the passport"):
        assert get(run, data, question=own["id"]).status_code == 404
    rows = (get(run, b"the passport", row=row).status_code for row in range(30))
    assert set(rows) == {404}


def test_it_needs_the_right_to_see_questions(run):
    def may(_self, *, access_entity=None, **_):
        return access_entity != access.READ_QUESTIONS[1]

    manager = type(access.compat.get_auth_manager())
    with mock.patch.object(manager, "is_authorized_dag", may):
        assert get(run, FILES["a.png"], question=run.asked["a.png"]["id"]).status_code == 403
        query = {"view": "item", "frame_id": run.asked["a.png"]["frame_id"]}
        assert "data-files" not in run.airflow.client().get(f"/wf{run.path()}", params=query).text


def test_the_copies_are_encrypted_and_an_answered_question_still_shows_them(run, airflow):
    stored = b"".join(
        p.read_bytes() for p in airflow.home.glob("runs/*=showing_files/**/*-*") if p.is_file()
    )
    assert (len(stored) > 1000, b"first scan" in stored, b"the passport" in stored) == (
        True,
        False,
        False,
    )
    run.command("answer", "--all")
    run.succeed()
    assert get(run, FILES["a.png"], question=run.asked["a.png"]["id"]).status_code == 404
    assert [get(run, FILES["a.png"], row=row).status_code for row in range(40)].count(200) == 1
