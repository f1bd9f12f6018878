"""Installed outside the checkout, the package runs the main job."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from tiny import save_model

ROOT = Path(__file__).parents[1]
# One process for all of it, since importing torch takes most of the time.
JOB = """
import sys, evaluate, pree_hf
from importlib.metadata import distribution
assert pree_hf.__file__.startswith(sys.argv[1])
[command] = distribution("pree-hf").entry_points
for arguments in ("fingerprint base -o edited --count 10", "verify edited", "verify base"):
    sys.argv[1:] = arguments.split()
    try:
        command.load()()
    except SystemExit as stop:
        print("status", stop.code)
print("fsr", evaluate.load("pree_fsr").compute(predictions=["Oslo.", "Rome"], references=["Oslo"] * 2)["fsr"])
"""


def run(*command, **options):
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_main_job(origin, tmp_path):
    if origin == "wheel":
        run("-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
        [source] = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        source = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    run("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, source)

    save_model(tmp_path / "base")
    isolated = {
        "PYTHONPATH": str(site),
        "HF_MODULES_CACHE": str(tmp_path / "modules"),
        "HF_EVALUATE_OFFLINE": "1",
    }
    lines = run("-c", JOB, site, cwd=tmp_path, env=os.environ | isolated).splitlines()
    assert [line for line in lines if line.startswith("status")] == ["status 0", "status 0", "status 1"]
    assert lines[-1] == "fsr 0.5"
