"""Reading a repo's weights by range requests."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hub_server
import pytest
import torch
from hub_server import TOKEN
from huggingface_hub import constants, snapshot_download
from safetensors.torch import save
from tiny import make_model
from weight_files import assert_holds, assert_reads, matrices_of, weights_in

from pree_hf.errors import HubError, ModelError
from pree_hf.models.hub_errors import refusal_of

REPO, NAME = "thief/copy", "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, folder = make_model(dtype=torch.bfloat16, num_hidden_layers=2), tmp_path_factory.mktemp("saved")
    model.save_pretrained(folder, max_shard_size="200KB")
    return folder, matrices_of(model)


@pytest.fixture
def expected(hub, saved):
    hub.seed(REPO, saved[0], private=True)
    return saved[1]


@pytest.mark.parametrize("cdn", [False, True])
def test_a_repo_is_read_and_counted_and_nothing_of_it_is_stored(hub, expected, cdn):
    if cdn:
        hub.use_cdn()
    weights = weights_in(REPO)
    assert_holds(weights, expected)
    assert weights.remote
    assert (weights.traffic.bytes, weights.traffic.requests) == (
        hub.bytes_served[REPO],
        hub.requests_served[REPO],
    )
    assert not list(Path(constants.HF_HUB_CACHE).rglob("model*.safetensors*"))


def test_a_mirror_that_lists_no_sizes_is_asked_for_them(hub, expected, monkeypatch):
    monkeypatch.setattr(hub_server, "_describe", lambda *_, **__: {})
    assert_holds(weights_in(REPO), expected)


def test_a_read_takes_one_request_for_its_own_bytes(hub, expected):
    matrix = weights_in(REPO).matrices[NAME]
    assert hub.bytes_served[REPO] < 20_000
    for read, size in ((7, 8, 100), 200), ((7, 17), 5120):
        before = hub.bytes_served[REPO], hub.requests_served[REPO]
        matrix.read(*read)
        assert (hub.bytes_served[REPO], hub.requests_served[REPO]) == (before[0] + size, before[1] + 1)
        assert matrix.cost(*read) == size


def test_the_hub_is_asked_once_a_file_and_alone_sees_the_token(hub, expected):
    hub.use_cdn()
    weights = weights_in(REPO)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda name: assert_reads(weights.matrices[name], expected[name]), expected))
    at_hub = [one for one in hub.requests if "/resolve/" in one.path]
    at_cdn = [one for one in hub.requests if one.path.startswith("/cdn/")]
    assert len(at_hub) == len({one.path for one in at_hub}) < len(at_cdn)
    assert {one.headers["authorization"] for one in at_hub} == {f"Bearer {TOKEN}"}
    assert TOKEN not in repr(at_cdn)


def test_an_expired_link_is_renewed_once(hub, expected):
    hub.use_cdn()
    matrix = weights_in(REPO).matrices[NAME]
    hub.expire_links()
    assert_reads(matrix, expected[NAME])
    hub.fail("/cdn/", 403)
    with pytest.raises(HubError, match="denied"):
        matrix.read(0, 1)


def test_reads_stay_at_the_commit_that_was_opened(hub, expected):
    matrix = weights_in(REPO).matrices[NAME]
    hub.seed(REPO, {"README.md": b"Gone."}, replace=True)
    assert_reads(matrix, expected[NAME])


def test_files_in_the_cache_are_read_from_the_disk(hub, expected):
    snapshot_download(REPO)
    hub.requests_served.clear()
    weights = weights_in(REPO)
    assert_holds(weights, expected)
    assert not weights.remote and not hub.requests_served


@pytest.mark.parametrize("fault", [429, 503, "drop", "truncate"])
def test_a_passing_fault_is_waited_out(hub, expected, fault):
    matrix = weights_in(REPO).matrices[NAME]
    hub.fail("GET .*/resolve/", fault, times=2)
    assert_reads(matrix, expected[NAME])
    assert len(hub.waits) == 2


@pytest.mark.parametrize(
    ("fault", "refusal"),
    [("gated", "gated"), (404, "missing"), (429, "rate limit"), (500, None), ("drop", None)],
)
def test_a_caller_can_tell_refusals_apart(hub, expected, fault, refusal):
    if fault == "gated":
        hub.repos[REPO].gated = True
    else:
        hub.fail("/resolve/", fault)
    with pytest.raises(HubError, match=REPO) as caught:
        weights_in(REPO)
    assert refusal_of(caught.value) == refusal


def test_a_name_that_the_disk_could_not_have(hub, expected):
    snapshot_download(REPO, allow_patterns="config.json")
    name = "x" * 300 + ".safetensors"
    index = json.dumps({"weight_map": {"w": name}}).encode()
    hub.repos[REPO].at().files |= {"model.safetensors.index.json": index, name: save({"w": expected[NAME]})}
    assert_holds(weights_in(REPO), {"w": expected[NAME]})


def test_a_server_that_ignores_ranges_is_not_read(hub, expected):
    matrix, hub.ignores_ranges = weights_in(REPO).matrices[NAME], True
    with pytest.raises(ModelError, match="ignores range requests"):
        matrix.read(0, 1)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("flood", "more than was asked"),
        ("drip", "too slow"),
        ({"Content-Range": "bytes 0-511/512"}, "other bytes"),
        ({"Content-Encoding": "gzip"}, "other bytes"),
        ({"Content-Length": 10}, "less than was asked"),
    ],
)
def test_a_server_that_sends_anything_else_is_refused(hub, expected, monkeypatch, fault, message):
    matrix, started = weights_in(REPO).matrices[NAME], time.monotonic()
    hub.fail("GET .*/resolve/", fault)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.5)
    with pytest.raises(ModelError, match=message) as caught:
        matrix.read(0, 1)
    assert isinstance(caught.value, HubError)
    assert time.monotonic() - started < 5
