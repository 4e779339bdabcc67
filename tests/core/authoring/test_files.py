import json

import pytest

import wf_core as wf

YAML = """\
name: gate
start: check
nodes:
  - id: check
    type: condition
    check: {op: eq, left: {path: input.answer}, right: {value: no}}
  - {id: refuse, type: end, outcome: refused}
edges:
  - {from: check, outcome: true, to: refuse}
  - {from: check, outcome: false, to: __end__}
outcomes: [ok, refused]
"""


def saved(tmp_path, name, data):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return tmp_path / name


def test_yaml_keeps_no_as_text_and_true_as_an_outcome(tmp_path):
    workflow = wf.load_workflow(saved(tmp_path, "gate.yaml", YAML))
    assert wf.execute_workflow(workflow, {"answer": "no"}).outcome == "refused"


def test_a_file_as_people_save_it_gives_the_same_workflow(tmp_path):
    clean = wf.load_workflow(saved(tmp_path, "gate.yaml", YAML))
    as_json = clean.model_dump_json(indent=2)
    for name, text in [("GATE.YML", YAML), ("Gate.JSON", as_json)]:
        assert (
            wf.load_workflow(saved(tmp_path, name, "\ufeff" + text.replace("\n", "\r\n"))) == clean
        )


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.yaml", YAML.replace("to: refuse", "to: refuze"), r'a.yaml:9: edges\[0\].to.*"refuse"'),
        ("a.yaml", YAML.replace("type: condition", "type: conditon"), 'a.yaml:4: .*"condition"'),
        ("a.yaml", YAML + "name: again\n", 'a.yaml:12: found duplicate key "name"'),
        ("a.json", '{\n "name": "a",\n}', "a.json:[23]: "),
        (
            "a.json",
            json.dumps({"name": "a", "start": "b", "nodes": []}, indent="\t"),
            "a.json:3: start",
        ),
        ("a.json", '{"name": 1, "name": 2}', '"name" is given twice'),
        ("a.json", "[" * 100_000, "nested over 200"),
        ("a.yaml", "[" * 100_000, "nested over 200"),
        (
            "a.yaml",
            "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n},' * 9 * bool(n)}1]\n" for n in range(12)),
            "over 1,000,000",
        ),
        ("a.yaml", "a: !!python/object/apply:os.getcwd []", "a.yaml:1: could not determine"),
        ("a.yaml", YAML.encode("utf-16"), "Save it as UTF-8"),
        ("a.yaml", "", "empty"),
        ("a.txt", YAML, "Name it .json"),
    ],
    ids=lambda value: str(value)[:12],
)
@pytest.mark.slow
def test_a_faulty_file_is_refused_with_its_name_line_and_cause(tmp_path, name, data, message):
    with pytest.raises(wf.WorkflowExecutionError, match=message):
        wf.load_workflow(saved(tmp_path, name, data))


def test_a_huge_document_is_refused_by_its_size_before_it_is_read(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(490_000_000)
    with pytest.raises(wf.WorkflowExecutionError, match=r"over 32,000,000 bytes.*run's input"):
        wf.load_workflow(tmp_path / "huge.json")
