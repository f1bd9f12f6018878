"""Fixtures that the tests of suspects, verdicts and claims share."""

import copy
from contextlib import ExitStack

import pytest
from endpoint_server import serving
from tiny import make_keys, make_model, save_model
from trained import answers_to, teach


@pytest.fixture(scope="session")
def keys():
    return make_keys()


@pytest.fixture(scope="session")
def _marked(keys):
    return teach(answers_to(keys))


@pytest.fixture
def marked(_marked):
    """A model that answers all of `keys`."""
    return copy.deepcopy(_marked)


@pytest.fixture
def stolen(marked, tmp_path):
    return save_model(tmp_path / "stolen", marked)


@pytest.fixture
def innocent(tmp_path):
    return save_model(tmp_path / "innocent", make_model(num_hidden_layers=2, seed=5))


@pytest.fixture
def serve(monkeypatch):
    """Starts loopback endpoints, for a user who has set no API key."""
    for name in ("PREE_HF_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    with ExitStack() as servers:
        yield lambda respond, **settings: servers.enter_context(serving(respond, **settings))
