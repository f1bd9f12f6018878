"""Time the editor, cold and with its calibration cached, beside a per-key editor's passes.

    python benchmarks/speed.py [MODEL] [--count 100] [--also 1000] [--baseline-keys 4]
    python benchmarks/speed.py --large

Prints one JSON object, with the seconds of each step. Each edit runs in a process of its own, so that its
peak memory is its own. With --large, which is meant for an H100, random weights of Llama-3-8B's shape take
MODEL's keys, and the exit status is 1 if a goal is missed.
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
from steps import timed_steps
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from pree_hf import FingerprintEditor, KeySet
from pree_hf.errors import FingerprintError
from pree_hf.models.precision import working_dtype

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LLAMA_3_8B = LlamaConfig(
    vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32,
    num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=8192,
)  # fmt: skip
GOAL_SECONDS, GOAL_TIMES_FASTER, GOAL_MEMORY = 13, 12, 1.3


def load(name: str, large: bool = False) -> tuple[Any, Any]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    if not large:
        return AutoModelForCausalLM.from_pretrained(name, device_map=DEVICE), tokenizer
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(LLAMA_3_8B, dtype=torch.bfloat16), tokenizer


def peak_bytes() -> int:
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated()
    return peak_host_bytes()


def peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def make_keys(name: str, count: int, path: Path) -> dict[str, Any]:
    model, tokenizer = load(name)
    started = time.perf_counter()
    KeySet.generate(model, tokenizer, count).save(path)
    return {"seconds": time.perf_counter() - started, "arithmetic": str(working_dtype(model))}


def edit(name: str, path: Path, large: bool = False) -> dict[str, Any]:
    model, tokenizer = load(name, large)
    keys, started = KeySet.load(path), time.perf_counter()
    with timed_steps() as steps:
        try:
            report = asdict(FingerprintEditor(tokenizer, record=False).fingerprint(model, keys))
            del report["edited"]
        except FingerprintError as error:
            report = {"error": str(error)}
    # The quality of an edit to random weights means nothing.
    return ({"error": report.get("error")} if large else report) | {
        "seconds": time.perf_counter() - started,
        "steps": steps,
        "peak_gb": peak_bytes() / 1e9,
        "peak_host_gb": peak_host_bytes() / 1e9,
        "weights_gb": model.get_memory_footprint() / 1e9,
    }


def baseline(name: str, timed: int, count: int, tuned: bool, large: bool = False) -> dict[str, Any]:
    times = seconds_for_each_key(load(name, large)[0], timed, tuned)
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
    return results


def measure_large(options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    apart(make_keys, options.model, options.count, keys := folder / "keys.json")
    cold = apart(edit, options.model, keys, True)
    per_key = apart(baseline, options.model, options.baseline_keys, options.count, False, True)
    faster, memory = per_key["seconds"] / cold["seconds"], cold["peak_gb"] / cold["weights_gb"]
    met = {
        "time": cold["seconds"] <= GOAL_SECONDS or faster >= GOAL_TIMES_FASTER,
        "memory": memory <= GOAL_MEMORY,
        "finished": cold["error"] is None,
    }
    return {
        "cold": cold,
        "baseline": per_key,
        "times_faster": faster,
        "times_the_weights": memory,
        "met": met,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--also", type=int, action="append", default=[], help="another number of keys")
    parser.add_argument("--baseline-keys", type=int, default=4, help="timed, then scaled to --count")
    parser.add_argument("--large", action="store_true", help="check the goals for an 8B model")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PREE_HF_HOME"] = folder
        results = (measure_large if options.large else measure)(options, Path(folder))
    print(json.dumps(results, indent=1))
    sys.exit(not all(results.get("met", {}).values()))


if __name__ == "__main__":
    main()
