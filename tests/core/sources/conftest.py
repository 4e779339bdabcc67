import pytest

from tests.support.sources import Stored
from tests.support.stores import MemoryStore
from wf_core.bodies.loops import feeding, lists, sources


@pytest.fixture(autouse=True)
def _small_parts(tmp_path, monkeypatch):
    """Each test works in a folder of its own, and a part has four items."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sources, "PART_ITEMS", 4)
    monkeypatch.setattr(lists, "PART_ITEMS", 4)
    monkeypatch.setattr(feeding, "_FEW_WAITING", 2)
    monkeypatch.setattr(feeding, "_MAX_UNSAVED", 8)
    monkeypatch.setattr(feeding, "_MAX_UNSAVED_WHILE_WAITING", 1)


@pytest.fixture
def stored():
    return Stored(MemoryStore())
