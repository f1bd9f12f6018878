"""The loopback Hub behaves as the real client expects, so tests that rely on it mean something."""

import hashlib

import pytest
from huggingface_hub import CommitOperationAdd, HfApi, snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError


def test_what_the_client_uploads_it_can_list_and_download(hub, tmp_path):
    api, files = HfApi(), {"model.safetensors": b"weights", "sub/notes.txt": b"some notes"}
    api.create_repo("acme/model")
    additions = [CommitOperationAdd(name, data) for name, data in files.items()]
    commit = api.create_commit("acme/model", additions, commit_message="Add")

    snapshot_download("acme/model", local_dir=tmp_path)
    assert {name: (tmp_path / name).read_bytes() for name in files} == files
    siblings = {file.rfilename: file for file in api.model_info("acme/model", files_metadata=True).siblings}
    assert siblings["model.safetensors"].lfs.sha256 == hashlib.sha256(b"weights").hexdigest()
    assert [commit.title for commit in api.list_repo_commits("acme/model")] == ["Add", "initial commit"]
    assert api.list_repo_refs("acme/model").branches[0].target_commit == commit.oid
    assert all(data in hub.uploaded() for data in files.values())


def test_a_stale_parent_a_private_repo_and_a_gated_one_are_refused(hub):
    api, first = HfApi(), hub.seed("acme/model", {"a": b"1"}, private=True, gated=True)
    hub.seed("acme/model", {"a": b"2"})
    with pytest.raises(HfHubHTTPError, match="412"):
        addition = CommitOperationAdd("a", b"3")
        api.create_commit("acme/model", [addition], commit_message="Late", parent_commit=first)
    with pytest.raises(RepositoryNotFoundError):
        api.model_info("acme/model", token=False)
    with pytest.raises(GatedRepoError):
        api.hf_hub_download("acme/model", "a")
