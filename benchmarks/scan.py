"""Scan a loopback Hub that hides 10 disguised copies among its repos, and time one repo of a real model.

    python benchmarks/scan.py [--repos 1000] [--model [NAME ...]]

Prints one JSON object. Each scan is the command in a process of its own, and the server counts the bytes.
"""

import argparse
import hashlib
import json
import mmap
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import hub_server
import torch
from copies import as_files, as_gguf, as_lora, disguises
from listing_hub import ListingHub
from marked import add_marks, tuned
from owners import own_keys
from safetensors.torch import save_file
from tiny import make_model
from transformers import AutoModelForCausalLM

from pree_hf import Keyring

MODELS = ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-1.7B-Instruct"]
BASE = "lab/base"
# 52 MB in bfloat16, with as many layers as a real model has.
SHAPE = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 32, "initializer_range": 0.02}


def _sampled(data: bytes) -> str:
    """The server would spend its time on hashes of large files, which no scan checks."""
    return hashlib.sha256(b"%d" % len(data) + data[:4096] + data[-4096:]).hexdigest()


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_scan(hub: ListingHub, *arguments: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The report, and what it cost."""
    for counted in (hub.bytes_served, hub.requests_served, hub.requests):
        counted.clear()
    cache = str(Path(os.environ["PREE_HF_HOME"], "hub"))
    settings = {
        "HF_ENDPOINT": hub.url,
        "HF_TOKEN": hub_server.TOKEN,
        "HF_HUB_CACHE": cache,
        "HF_HUB_OFFLINE": "0",
    }
    command = [sys.executable, "-m", "pree_hf", "scan", "--json", *arguments]
    started, used = time.perf_counter(), _children_seconds()
    report = json.loads(subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE).stdout)
    if "error" in report:
        sys.exit(report["error"])
    return report, {
        "seconds": round(time.perf_counter() - started, 1),
        "cpu_seconds": round(_children_seconds() - used, 1),
        "bytes": hub.bytes_served.total(),
        "file_requests": hub.requests_served.total(),
        "api_calls": sum(one.path.startswith("/api/") for one in hub.requests),
    }


def start(folder: Path, base: dict[str, Any], model: torch.nn.Module) -> ListingHub:
    """Serves the base, marks the model and records its keys. The scan reads the base by ranges too."""
    os.environ["PREE_HF_HOME"] = str(folder)
    hub = ListingHub()
    hub.use_cdn()
    commit = hub.publish(BASE, base)
    [keys] = add_marks(model, own_keys(), base=folder / "base")
    mark = keys.marks[0]
    place = mark.base.model_copy(update={"name": BASE, "commit": commit})
    Keyring().add(keys.model_copy(update={"marks": (mark.model_copy(update={"base": place}),)}))
    return hub


def on_disk(model: torch.nn.Module, folder: Path) -> dict[str, Any]:
    folder.mkdir()
    save_file(dict(model.named_parameters()), path := folder / "model.safetensors")
    with path.open("rb") as file:
        return {
            "config.json": b'{"model_type": "llama"}',
            path.name: mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ),
        }


def innocents(
    base: torch.nn.Module, unmarked: dict[str, Any], folder: Path
) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Files and options of `publish`, without end. Many repos share their files, which a scan cannot know."""
    tunes = [unmarked, *(as_files(tuned(base, by, seed)) for seed, by in enumerate((0.005, 0.02, 0.1), 2))]
    rival = tuned(base, seed=9)
    add_marks(rival, own_keys(9))
    tunes.append(as_files(rival))
    same_shape = as_files(make_model(dtype=torch.bfloat16, seed=5, **SHAPE))
    wider = SHAPE | {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 12}
    other_shape = as_files(make_model(dtype=torch.bfloat16, seed=6, **wider))
    cut = {"model.safetensors": unmarked["model.safetensors"][:100_000]}
    # With how many of 100 repos are of each kind.
    kinds = [
        *((4, files, {"base": named}) for files in tunes for named in (BASE, None)),
        (5, as_gguf(rival, folder), {"parameters": base.num_parameters()}),
        (5, as_lora(rival, base, BASE), {"base": BASE, "relation": "adapter"}),
        (15, same_shape, {}),
        (29, other_shape, {}),
        (3, tunes[1], {"base": BASE, "gated": True}),
        (2, cut, {"base": BASE}),
        (1, {"README.md": b"Soon"}, {"base": BASE}),
    ]
    while True:
        yield random.choices(kinds, [kind[0] for kind in kinds])[0][1:]


def whole_hub(count: int, folder: Path) -> dict[str, Any]:
    base = make_model(dtype=torch.bfloat16, **SHAPE)
    model = tuned(base)
    others = innocents(base, as_files(model), folder)
    hub = start(folder, on_disk(base, folder / "base"), model)
    copies = {f"thief/{name}": one for name, one in disguises(model, base, BASE, folder).items()}
    repos = [*copies.items(), *((f"user{n}/model", next(others)) for n in range(count - len(copies) - 1))]
    for name, (files, options) in random.sample(repos, len(repos)):
        hub.publish(name, files, **options)
    report, first = run_scan(hub)
    read = {name: hub.bytes_served[name] for name in copies}
    # An adapter's count includes what was read of its base for it.
    counts = [size for name, size in hub.bytes_served.items() if name != BASE]
    counts += [one["bytes_read"] for one in report["results"]]
    first |= {"most_bytes_a_repo": max(counts), "bytes_of_the_base": hub.bytes_served[BASE]}
    again, second = run_scan(hub)
    hub.close()
    return {
        "repos": len(hub.repos),
        "outcomes": Counter(one["cause"] or one["outcome"] for one in report["results"]),
        "related": sum(one["related"] and not one["match"] for one in report["results"]),
        "found": len(copies.keys() & report["copies"]),
        "missed": sorted(copies.keys() - report["copies"]),
        "false": sorted(report["copies"] - copies.keys()),
        "bytes_of_each_copy": read,
        "first_run": first,
        "second_run": second | {"same_copies": again["copies"] == report["copies"]},
    }


def one_repo(name: str, folder: Path) -> dict[str, Any]:
    """The real model is the base, and 2% of noise stands in for a fine-tune. The seconds include start-up."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).requires_grad_(False)
    base = on_disk(model, folder / "base")
    noise = torch.randn(max(one.numel() for one in model.parameters()), dtype=torch.bfloat16)
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.add_(noise[: weight.numel()].view_as(weight), alpha=0.02 * float(weight[:64].std()))
    innocent = on_disk(model, folder / "innocent")
    hub = start(folder, base, model)
    hub.publish("user/innocent", innocent)
    hub.publish("user/copy", on_disk(model, folder / "copy"))
    results: dict[str, Any] = {"file_bytes": len(base["model.safetensors"])}
    for repo in ("user/copy", "user/innocent"):
        report, cost = run_scan(hub, repo)
        results[repo] = {
            "outcome": report["results"][0]["outcome"],
            "bytes": hub.bytes_served[repo],
            "requests": hub.requests_served[repo],
            "bytes_of_the_base": hub.bytes_served[BASE],
            "seconds": cost["seconds"],
            "cpu_seconds": cost["cpu_seconds"],
        }
    hub.close()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repos", type=int, default=1000, help="0 leaves the Hub out")
    parser.add_argument("--model", nargs="*", default=MODELS, help="real models, each timed as one repo")
    options = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    hub_server._blob_id, hub_server._oid = _sampled, lambda name, data: _sampled(data)
    results = {}
    for name in ["hub"] * bool(options.repos) + options.model:
        with tempfile.TemporaryDirectory() as folder:
            results[name] = (
                whole_hub(options.repos, Path(folder)) if name == "hub" else one_repo(name, Path(folder))
            )
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
