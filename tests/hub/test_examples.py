import re
import runpy
from pathlib import Path

import pytest
from tiny import save_model

from pree_hf.keyring.store import Keyring

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, hub):
    """Runs an example on a tiny model, with a loopback Hub, and returns what it printed."""
    model = save_model(tmp_path / "tiny")
    monkeypatch.chdir(tmp_path)

    def run(name, *options):
        monkeypatch.setattr("sys.argv", [name, str(model), "--count", "8", *options])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_fingerprint_and_verify(run):
    printed = run("fingerprint_and_verify.py")
    assert "Before: No match" in printed and "After: Match" in printed


def test_metric(run):
    before, after = map(float, re.findall(r"FSR \w+: (.+)", run("metric.py")))
    assert before < 0.3 and after > 0.7


def test_publish(run, hub):
    Keyring().mark_backed_up([Keyring().identity().public_key])
    printed = run("publish.py", "--repo", "acme/example")
    assert f"Published at {hub.url}/acme/example\nFiles are as signed: True\nMatch" in printed
    assert hub.repos["acme/example"].private
