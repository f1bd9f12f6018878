"""Time the marking of a real model, and test its mark against other secrets and among many licensees.

    python benchmarks/mark.py [MODEL] [--base BASE] [--secrets 1000] [--licensees 1000]

Prints one JSON object. No key is edited in, since none takes part in a mark's test.
"""

import argparse
import copy
import json
import os
import secrets
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import torch
from marked import add_marks
from tiny import make_keys
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from pree_hf import Keyring, KeySet
from pree_hf.editing.config import MarkConfig
from pree_hf.editing.marking import Marker, describe, marked, weights_to_mark
from pree_hf.marks.base import Bases
from pree_hf.marks.detection import QUICK, Detector
from pree_hf.marks.planning import plan_marks
from pree_hf.marks.signs import Signs
from pree_hf.models.digest import checksums_of
from pree_hf.models.layers import decoder_layers
from pree_hf.models.source import locate
from pree_hf.tensors.memory import weights_of
from pree_hf.verification.candidates import group
from pree_hf.verification.marks import Marks

PROSE = (Path(__file__).parents[1] / "LICENSE").read_text()
MERGED = 3


def fresh_keys() -> KeySet:
    return make_keys(2).model_copy(update={"secret": secrets.token_hex(32)})


def mark_as_the_editor_does(model: PreTrainedModel, base: str) -> tuple[KeySet, dict[str, float]]:
    ids = AutoTokenizer.from_pretrained(model.name_or_path)(" ".join(PROSE.split()))["input_ids"]
    keys, source, started = fresh_keys(), locate(base), time.process_time()
    weights = weights_to_mark(model, decoder_layers(model))
    [mark] = plan_marks(*describe(weights), [keys], source)
    checksums_of(weights.values())
    marker = Marker(list(weights.values()), [Signs.of(keys, mark)])
    with marked(model, marker, [ids[100:160], ids[400:460]], MarkConfig()) as size:
        checksums_of(weights.values())
    return keys.with_marks(mark), {"cpu_seconds": time.process_time() - started, "size": size}


def other_secrets(model: PreTrainedModel, keys: KeySet, count: int, bases: Bases) -> list[int]:
    """How many have p of at most 0.1, 0.01 and 0.001."""
    [mark] = keys.marks
    each = [Signs.of(fresh_keys(), mark) for _ in range(count)]
    found = Detector(weights_of(model), bases, secrets.token_bytes(32), QUICK).test(mark, each, 1)
    return [sum(one.log10_p <= bound for one in found) for bound in (-1, -2, -3)]


def merge_among(unedited: PreTrainedModel, base: str, count: int, bases: Bases) -> dict[str, Any]:
    owner, merge, licensed = make_keys(), copy.deepcopy(unedited).float(), []
    for number in range(MERGED):
        model = copy.deepcopy(unedited)
        recorded, own = add_marks(model, owner, fresh_keys().for_licensee(f"L{number}", owner), base=base)
        licensed.append(own)
        for mean, weight in zip(merge.parameters(), model.parameters(), strict=True):
            mean.lerp_(weight.float(), 1 / (number + 1))
    others = (fresh_keys().for_licensee(f"L{number}", owner) for number in range(MERGED, count))
    licensed += [keys.with_marks(*licensed[0].marks) for keys in others]
    started = time.process_time()
    found = Marks(group([recorded, *licensed], Keyring()), bases).test(weights_of(merge.bfloat16()))
    named = {lead.name: lead.log10_p for lead in found.licensees}
    return {"named": named, "tried": found.licensees_tried, "cpu_seconds": time.process_time() - started}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--secrets", type=int, default=1000)
    parser.add_argument("--licensees", type=int, default=1000)
    options = parser.parse_args()
    unedited = AutoModelForCausalLM.from_pretrained(options.model)
    with tempfile.TemporaryDirectory() as folder, Bases() as bases:
        os.environ["PREE_HF_HOME"] = folder
        keys, marking = mark_as_the_editor_does(model := copy.deepcopy(unedited), options.base)
        results = {
            "marking": marking,
            "other_secrets": other_secrets(model, keys, options.secrets, bases),
            "merge": merge_among(unedited, options.base, options.licensees, bases),
        }
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
