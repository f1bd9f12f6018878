"""The owner's test, on tensors alone: what it finds, what it never finds, and how little it reads."""

import math
import random

import numpy as np
import pytest
import torch
from marked import add_marks, tuned
from tiny import make_keys, make_model, save_model

from pree_hf import Keyring
from pree_hf.keyring.store import Ledger
from pree_hf.keys.mark import SHARES, Base
from pree_hf.marks.base import Bases
from pree_hf.marks.detection import QUICK, THOROUGH, Detector
from pree_hf.marks.evidence import MarkEvidence
from pree_hf.marks.sampling import by_depth
from pree_hf.marks.signs import Signs
from pree_hf.tensors.base import Matrix, Weights
from pree_hf.verification.candidates import group
from pree_hf.verification.marks import Marks

WIDE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 6}


class Counted(Matrix):
    def __init__(self, tensor, reads):
        self.values, self.reads = tensor.float().numpy(), reads
        self.rows, self.columns = self.values.shape

    def read(self, start, stop, width=None):
        self.reads.append(self.cost(start, stop, width))
        return self.values[start:stop, :width]

    def cost(self, start, stop, width=None):
        return 2 * (stop - start) * (width or self.columns)


def as_weights(tensors, reads=None):
    reads = [] if reads is None else reads
    return Weights({name: Counted(one, reads) for name, one in tensors.items() if one.dim() == 2})


def find(tensors, *key_sets, effort=THOROUGH, reads=None):
    with Bases() as bases:
        return Marks(group(key_sets, Keyring()), bases).test(as_weights(tensors, reads), effort=effort)


def state(model):
    return {name: one.clone() for name, one in model.state_dict().items()}


class Release:
    def __init__(self, folder):
        base = make_model(dtype=torch.bfloat16, **WIDE)
        self.folder, self.base, self.model = save_model(folder, base), state(base), tuned(base)
        self.unedited = state(self.model)
        (self.keys,) = add_marks(self.model, make_keys(), base=folder)
        self.marked = state(self.model)
        loud = tuned(base)
        (self.keys_without_base,) = add_marks(loud, make_keys(), size=0.03)
        self.loud = state(loud)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return Release(tmp_path_factory.mktemp("base"))


def layer_of(name):
    return int(name.split(".")[2]) if ".layers." in name else None


def moved(tensors, order):
    layers = {
        name.replace(f".{old}.", f".{new}."): one
        for new, old in enumerate(order)
        for name, one in tensors.items()
        if layer_of(name) == old
    }
    return layers | {name: one for name, one in tensors.items() if layer_of(name) is None}


def renamed(tensors):
    names = random.Random(0).sample(sorted(tensors), len(tensors))
    return {f"t{number}x": tensors[name] for number, name in enumerate(names)}


def fused(tensors):
    def joined(layer, *parts):
        return torch.cat([tensors[f"model.layers.{layer}.{part}_proj.weight"] for part in parts])

    # Without the first of each, so that only a piece at an offset can match.
    def first_spoilt(tensor, rows):
        tensor[2:rows] = 0
        return tensor

    attention = "self_attn.q", "self_attn.k", "self_attn.v"
    return {f"h.{layer}.qkv": first_spoilt(joined(layer, *attention), 128) for layer in range(6)} | {
        f"h.{layer}.gate_up": first_spoilt(joined(layer, "mlp.gate", "mlp.up"), 384) for layer in range(6)
    }


def scrambled(tensors, rows=False, columns=False, scales=False):
    generator, changed = torch.Generator().manual_seed(0), {}
    for name, one in tensors.items():
        if one.dim() == 2:
            one = one[torch.randperm(len(one), generator=generator)] if rows else one
            one = one[:, torch.randperm(one.shape[1], generator=generator)] if columns else one
            if scales:
                one = one * torch.randn(len(one), 1, generator=generator).div(2).exp()
                one = one * torch.randn(one.shape[1], generator=generator).div(2).exp()
        changed[name] = one
    return changed


def with_sketches_swapped(tensors):
    other, changed = moved(tensors, [1, 2, 3, 4, 5, 0]), {name: one.clone() for name, one in tensors.items()}
    for name, one in changed.items():
        one.view(-1)[:256] = other[name].view(-1)[:256]
    return changed


def with_sketches_zeroed(tensors):
    changed = {name: one.clone() for name, one in tensors.items()}
    for one in changed.values():
        one.view(-1)[:256] = 0
    return changed


def with_loud_channel(tensors, scale):
    signs = torch.randn(384, generator=torch.Generator().manual_seed(0)).sign()
    signs[0] = scale
    return {name: one * signs[: one.shape[-1]] for name, one in tensors.items()}


def rotated(tensors):
    rotation = torch.linalg.qr(torch.randn(128, 128, generator=torch.Generator().manual_seed(0)))[0]
    writers = {
        name: rotation.T @ one.float()
        for name, one in tensors.items()
        if name.endswith(("o_proj.weight", "down_proj.weight"))
    }
    readers = {
        name: one.float() @ rotation
        for name, one in tensors.items()
        if one.dim() == 2 and name not in writers
    }
    return readers | scrambled(writers, columns=True)


DISGUISES = {
    "none": dict,
    "renamed": renamed,
    "numbered": lambda tensors: {name.replace("_proj", "_proj.1"): one for name, one in tensors.items()},
    "fused": fused,
    "layers dropped": lambda tensors: moved(tensors, [3, 4, 5]),
    "layers doubled": lambda tensors: moved(tensors, [0, 1, 1, 2, 2, 3, 4, 4, 5]),
    "sketches swapped": with_sketches_swapped,
    "sketches zeroed": with_sketches_zeroed,
}
AGAINST_A_BASE = {
    "renamed without sketches": lambda tensors: renamed(with_sketches_zeroed(tensors)),
    "rotated": rotated,
    "one loud channel": lambda tensors: with_loud_channel(tensors, 64),
    "one channel that overflows": lambda tensors: with_loud_channel(tensors, 2.0**90),
    "rescaled": lambda tensors: scrambled(tensors, scales=True),
    "rows permuted": lambda tensors: scrambled(tensors, rows=True),
    "columns permuted": lambda tensors: scrambled(tensors, columns=True),
    "both permuted": lambda tensors: scrambled(tensors, rows=True, columns=True),
}


@pytest.mark.parametrize("disguise", DISGUISES | AGAINST_A_BASE)
def test_a_disguised_copy_is_found_and_the_unedited_model_is_not(release, disguise):
    change = (DISGUISES | AGAINST_A_BASE)[disguise]
    assert find(change(release.marked), release.keys).detection.with_base
    assert find(change(release.marked), release.keys)
    innocent = find(change(release.unedited), release.keys).detection
    assert innocent.related and innocent.weights and innocent.log10_p > -3


@pytest.mark.parametrize("disguise", DISGUISES)
def test_without_a_base_too(release, disguise):
    assert find(DISGUISES[disguise](release.loud), release.keys_without_base)
    assert find(DISGUISES[disguise](release.unedited), release.keys_without_base).detection.log10_p > -3


def test_one_layer_that_is_left_of_a_copy_is_enough(release):
    left = {name: (release.marked if layer_of(name) == 2 else release.base)[name] for name in release.base}
    assert find(left, release.keys, effort=QUICK)


def test_a_deep_merge_with_the_base_is_found(release):
    merge = {name: one.float().lerp(release.base[name].float(), 0.9) for name, one in release.marked.items()}
    assert find({name: one.bfloat16() for name, one in merge.items()}, release.keys)


def test_a_reversed_mark_counts_only_against_a_base_that_cannot_change(release, hub, tmp_path):
    hub.seed("them/base", release.folder)
    model = tuned(make_model(**WIDE))
    unedited = state(model)
    (pinned,) = add_marks(model, make_keys(), base="them/base")
    assert find({name: 2 * unedited[name] - one for name, one in state(model).items()}, pinned)
    assert not find(unedited, pinned)

    model = tuned(make_model(**WIDE))
    (in_folder,) = add_marks(model, make_keys(), base=save_model(tmp_path / "base", make_model(**WIDE)))
    save_model(tmp_path / "base", model)
    assert not find(unedited, in_folder)


def test_the_base_and_a_stranger_show_nothing(release):
    base = find(release.base, release.keys).detection
    stranger = find(state(make_model(seed=5, **WIDE)), release.keys).detection
    assert (base.log10_p, base.weights, base.related) == (0, 0, True)
    assert (stranger.log10_p, stranger.related) == (0, False)


def test_weights_that_are_no_numbers_hide_nothing_and_prove_nothing(release):
    def spoilt(tensors):
        changed = {name: one.float() for name, one in tensors.items()}
        for one in changed.values():
            one[5], one[9], one[11] = math.nan, math.inf, 3e38
        return changed

    assert find(spoilt(release.marked), release.keys)
    assert find(spoilt(release.unedited), release.keys).detection.log10_p > -3


def test_other_secrets_give_p_values_no_smaller_than_uniform(release):
    (mark,) = release.keys.marks
    each = [Signs.of(make_keys(2).model_copy(update={"secret": f"{n:064x}"}), mark) for n in range(300)]
    with Bases() as bases:
        # Doubled layers would count the same signs twice.
        doubled = as_weights(moved(release.marked, [0, 0, 0, 0, 0, 0]))
        log10_ps = np.array([one.log10_p for one in Detector(doubled, bases, b"", QUICK).test(mark, each, 1)])
    assert (log10_ps <= -1).mean() <= 0.1 and log10_ps.min() > -3.5


@pytest.mark.parametrize("either_sign", [False, True])
def test_stopping_at_the_best_moment_gains_nothing(either_sign):
    scores, least = np.random.default_rng(0).standard_normal((400, 60)), []
    for some in scores:
        evidence = MarkEvidence(either_sign)
        least.append(min(evidence.add(z, 2**14) or evidence.log10_p() for z in some))
    assert 0 < np.mean(np.array(least) <= -1) <= 0.1


def test_reading_stops_at_a_match_and_at_the_first_look(release):
    copy, innocent, stranger = [], [], []
    effort = QUICK._replace(first=2**19)
    assert find(release.marked, release.keys, effort=effort, reads=copy)
    find(release.unedited, release.keys, effort=effort, reads=innocent)
    find(state(make_model(seed=5, **WIDE)), release.keys, effort=effort, reads=stranger)
    assert sum(copy) < 2**17 < sum(innocent) and max(sum(innocent), sum(stranger)) <= 2**19 * 9 / 8


def test_a_lost_base_leaves_the_test_without_it(release, tmp_path):
    (mark,) = release.keys_without_base.marks
    lost = mark.model_copy(update={"base": Base(name=str(tmp_path / "gone"))})
    finding = find(release.loud, release.keys_without_base.model_copy(update={"marks": (lost,)}))
    assert finding and not finding.detection.with_base and "without its base" in finding.notes[0]


def test_a_folder_that_was_written_over_is_no_base(tmp_path):
    model = tuned(make_model(**WIDE))
    (keys,) = add_marks(model, make_keys(), base=save_model(tmp_path, make_model(**WIDE)), size=0.03)
    save_model(tmp_path, model)
    finding = find(state(model), keys)
    assert finding and "has changed" in finding.notes[0] and str(tmp_path) not in finding.notes[0]


def test_without_a_base_a_relative_is_read_further(release):
    related, effort = [], QUICK._replace(first=2**16)
    find(release.unedited, release.keys_without_base, effort=effort, reads=related)
    assert sum(related) > 2**20


def test_which_layers_are_read_first_is_secret():
    names = [f"layers.{layer}.mlp" for layer in range(32)]
    assert len({tuple(by_depth(names, str, len, bytes([seed]))[:4]) for seed in range(8)}) > 4


def test_spent_shares_do_not_count(release):
    Keyring().record(release.keys.commitment, Ledger.of(spent_shares=list(range(SHARES - 1))))
    assert find(release.marked, release.keys)
    (mark,) = release.keys.marks
    last = Signs.of(release.keys, mark, spent=range(SHARES - 1))
    without_last = dict(release.marked)
    for index, matrix in enumerate(last.matrices):
        rows = torch.from_numpy(last.packed(index, 0, matrix.rows)[1])[:, None]
        without_last[matrix.name] = torch.where(
            rows, release.unedited[matrix.name], release.marked[matrix.name]
        )
    assert not find(without_last, release.keys)


def test_the_newest_of_two_releases_is_named(release):
    second = tuned(release.model, seed=2)
    (newer,) = add_marks(second, make_keys(seed=1), base=release.folder)
    finding = find(state(second), release.keys, newer)
    assert finding.candidate.keys.id == newer.id and release.keys.id in finding.notes[0]
    assert find(release.marked, release.keys, newer).candidate.keys.id == release.keys.id


def test_a_merge_of_three_licensees_names_those_three(release):
    def licensed(number):
        model = tuned(make_model(dtype=torch.bfloat16, **WIDE))
        own = make_keys(2, seed=number + 1).for_licensee(f"L{number}", release.keys)
        _, own = add_marks(model, make_keys(), own, base=release.folder)
        return state(model), own

    copies = [licensed(number) for number in range(3)]
    (mark,) = copies[0][1].marks
    others = [make_keys(2, seed=n).for_licensee(f"L{n}", release.keys).with_marks(mark) for n in range(9, 49)]
    merge = {name: sum(one[name].float() for one, _ in copies).div(3).bfloat16() for name in release.base}
    finding = find(merge, release.keys, *(keys for _, keys in copies), *others, effort=QUICK)
    assert sorted(lead.name for lead in finding.licensees) == ["L0", "L1", "L2"]
    assert finding.licensees_tried == 43
