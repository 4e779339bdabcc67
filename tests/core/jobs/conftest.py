import pytest

from tests.support.batch_server import MODELS, BatchServer


@pytest.fixture
def server():
    with BatchServer().running() as running:
        yield running


@pytest.fixture(params=MODELS)
def provider(request):
    return request.param
