import pytest

from tests.support.documents import ASYNC, SYNC


@pytest.fixture(params=[SYNC, ASYNC], ids=["sync", "async"])
def runtime(request):
    return request.param
