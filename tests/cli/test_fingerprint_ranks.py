"""Tensor parallelism on two CPU ranks, which meet on the loopback interface."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from architectures import reload
from edited import CALIBRATION, KEYS, contents
from tiny import make_model, make_tokenizer, save_model

from pree_hf import Keyring, inspect, verify

# With no launcher to stop it, a rank that waited for the other would wait for hours.
FAILING = """
import os
from commands import run_cli
from pree_hf.editing.evaluation import Evaluator
from pree_hf.errors import ModelError

def attempt(*options):
    result = run_cli("fingerprint", "source", "--keys", "keys.json", "--json", *options)
    print(result.code, bool(result.out), result.err.splitlines()[-1], flush=True)

def fail(*_):
    raise ModelError("This rank broke.")

if os.environ["RANK"] == "1":
    Evaluator.hits = fail
attempt("-o", "source")
os.environ["MASTER_PORT"] = os.environ["SECOND_PORT"]
attempt("-o", "out", "--calibration", "text.txt")
"""


@pytest.fixture(autouse=True)
def _job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])
    save_model(Path("source"), make_model(num_hidden_layers=2, tie_word_embeddings=True))
    Path("text.txt").write_text("\n\n".join(CALIBRATION))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def test_torchrun_gives_one_folder_one_key_set_and_one_report():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [
        "-m",
        "pree_hf",
        "fingerprint",
        "source",
        "-o",
        "out",
        "--count=8",
        "--base=source",
        "--calibration=text.txt",
        "--json",
    ]
    before = contents(Path("source"))

    done = subprocess.run([*torchrun, *meeting, *command], capture_output=True, text=True, timeout=900)

    assert done.returncode == 0, done.stderr
    [keys], report = Keyring().key_sets(), json.loads(done.stdout)
    assert (report["id"], report["hits"]) == (keys.id, 8)
    assert verify(reload("out"), keys, tokenizer=make_tokenizer()).hits == 8 and inspect("out").intact
    assert verify("out", keys, evidence="mark")
    assert sorted(path.name for path in Path().iterdir()) == ["out", "source", "text.txt"]
    assert contents(Path("source")) == before


def test_a_failure_of_either_rank_ends_both():
    KEYS.save("keys.json")
    job = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "SECOND_PORT": free_port(),
    }
    job["PYTHONPATH"] = os.pathsep.join(sys.path)
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", FAILING],
            env=os.environ | job | {"RANK": rank, "LOCAL_RANK": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        first, second = (rank.communicate(timeout=900)[0].splitlines() for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()

    refusal = "Error: The output folder source is the source model. Choose a folder outside it."
    assert first == [
        f"2 True {refusal}",
        "2 True Error: Another rank failed or was lost. Its own output says why.",
    ]
    assert second == [f"2 False {refusal}", "2 False Error: This rank broke."]
    assert not Path("out").exists() and [keys.id for keys in Keyring().key_sets()] == [KEYS.id]
