import uuid

import fsspec
import pytest

from tests.support.sources import Stored
from tests.support.stores import MemoryStore
from wf_core.data.files import open_url, url_opener


class Folder:
    """A folder on disk or on an S3 server. `downloads` names the files that were read there."""

    def __init__(self, files, path, url):
        self.files, self.path, self.url, self.downloads = files, path, url, []

    def put(self, contents):
        for name, text in contents.items():
            self.files.pipe_file(
                f"{self.path}/{name}", text.encode() if type(text) is str else text
            )
        return self

    def remove(self, name):
        self.files.rm_file(f"{self.path}/{name}")

    def __truediv__(self, name):
        return f"{self.url}/{name}"


@pytest.fixture(params=["local", "s3"])
def folder(request, tmp_path, monkeypatch):
    if request.param == "local":
        (path := tmp_path / "inbox").mkdir()
        yield Folder(fsspec.filesystem("file", auto_mkdir=True), path, str(path))
        return
    options = {"endpoint_url": request.getfixturevalue("s3"), "key": "test", "secret": "test"}
    files, path = fsspec.filesystem("s3", **options), f"runs/{uuid.uuid4().hex}"
    made, real = Folder(files, path, f"s3://lake@{path}"), type(files)._open

    def counted(self, name, *arguments, **more):
        made.downloads.append(name.removeprefix(f"{path}/"))
        return real(self, name, *arguments, **more)

    monkeypatch.setattr(type(files), "_open", counted)
    token = url_opener.set(lambda u: (files, u.partition("@")[2]) if "s3:" in u else open_url(u))
    yield made
    url_opener.reset(token)


@pytest.fixture
def stored():
    return Stored(MemoryStore())


@pytest.fixture
def database(tmp_path):
    return f"sqlite:///{tmp_path}/cache.db"
