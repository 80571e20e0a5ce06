import warnings

import pytest
from support.infer import tiny_model
from support.server import running


@pytest.fixture(scope="module")
def server():
    with running(lambda: tiny_model(is_chat=True)) as server:
        yield server


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture(autouse=True)
def _legacy_completions_are_meant():
    warnings.filterwarnings("ignore", "deprecated", DeprecationWarning)
