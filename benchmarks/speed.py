"""Time the editor, cold and with its calibration cached, beside a per-key editor's passes.

    python benchmarks/speed.py [MODEL] [--count 100] [--also 1000] [--baseline-keys 4]

Prints one JSON object. Each edit runs in a process of its own, so that its peak memory is its own.
"""

import argparse
import json
import os
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from baseline import seconds_for_each_key
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from pree_hf import FingerprintEditor, KeySet
from pree_hf.errors import FingerprintError
from pree_hf.models.precision import working_dtype

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LLAMA_3_8B = LlamaConfig(
    vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32,
    num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=8192,
)  # fmt: skip


def load(name: str, large: bool = False) -> tuple[Any, Any]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    if not large:
        return AutoModelForCausalLM.from_pretrained(name, device_map=DEVICE), tokenizer
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(LLAMA_3_8B, dtype=torch.bfloat16), tokenizer


def peak_bytes() -> int:
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def make_keys(name: str, count: int, path: Path) -> dict[str, Any]:
    model, tokenizer = load(name)
    started = time.perf_counter()
    KeySet.generate(model, tokenizer, count).save(path)
    return {"seconds": time.perf_counter() - started, "arithmetic": str(working_dtype(model))}


def edit(name: str, path: Path, large: bool = False) -> dict[str, Any]:
    model, tokenizer = load(name, large)
    keys, started = KeySet.load(path), time.perf_counter()
    try:
        report = asdict(FingerprintEditor(tokenizer, record=False).fingerprint(model, keys))
        del report["edited"]
    except FingerprintError as error:
        report = {"error": str(error)}
    # The quality of an edit to random weights means nothing.
    return ({"error": report.get("error")} if large else report) | {
        "seconds": time.perf_counter() - started,
        "peak_gb": peak_bytes() / 1e9,
        "weights_gb": model.get_memory_footprint() / 1e9,
    }


def baseline(name: str, timed: int, count: int, tuned: bool) -> dict[str, Any]:
    times = seconds_for_each_key(load(name)[0], timed, tuned)
    # Every key takes the same passes. The median leaves out a key that was disturbed.
    return {
        "seconds": statistics.median(times) * count,
        "seconds_a_key": times,
        "peak_gb": peak_bytes() / 1e9,
    }


def apart(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    name, keys = options.model, folder / "keys.json"
    results = {"model": name, "device": DEVICE, "threads": torch.get_num_threads()}
    results["keygen"] = apart(make_keys, name, options.count, keys)
    results["cold"] = apart(edit, name, keys)
    results["warm"] = apart(edit, name, keys)

    for kind, tuned in (("baseline", False), ("tuned_baseline", True)):
        results[kind] = apart(baseline, name, options.baseline_keys, options.count, tuned)
        for run in ("cold", "warm"):
            results[run][f"times_faster_than_{kind}"] = results[kind]["seconds"] / results[run]["seconds"]

    for count in options.also:
        apart(make_keys, name, count, more := folder / f"keys-{count}.json")
        result = results[f"warm_{count}_keys"] = apart(edit, name, more)
        result["times_the_warm_run"] = result["seconds"] / results["warm"]["seconds"]
    if DEVICE == "cuda":
        results["llama_3_8b_shape_cold"] = apart(edit, name, keys, True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--also", type=int, action="append", default=[], help="another number of keys")
    parser.add_argument("--baseline-keys", type=int, default=4, help="timed, then scaled to --count")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PREE_HF_HOME"] = folder
        print(json.dumps(measure(options, Path(folder)), indent=1))


if __name__ == "__main__":
    main()
