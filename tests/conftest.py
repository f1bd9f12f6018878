import os
import tempfile

# Both are read when the libraries are imported.
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
_modules = tempfile.TemporaryDirectory()
os.environ["HF_MODULES_CACHE"] = _modules.name

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

pytest_plugins = ["hub_server"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _session_home(tmp_path_factory):
    """Keeps fixtures of a wider scope than `home` out of the developer's own keyring."""
    os.environ["PREE_HF_HOME"] = str(tmp_path_factory.mktemp("session-home"))


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """An empty keyring and cache for each test."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("PREE_HF_HOME", str(folder))
    return folder
