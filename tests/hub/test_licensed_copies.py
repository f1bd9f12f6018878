"""Making, saving, publishing and recovering a licensee's copy."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier
from types import SimpleNamespace

import pytest
import torch
from accelerate import cpu_offload
from commands import run_cli
from edited import CALIBRATION
from owners import stored_identity
from published import contents, own_keys, taught_model
from tiny import make_keys, make_model, make_tokenizer, save_model

from pree_hf import Keyring, inspect, push, recover, save, verify
from pree_hf.errors import FingerprintError, HubError, InputError, KeysError, ManifestError, PreeWarning
from pree_hf.keygen import generate as generation
from pree_hf.keygen.licensees import keys_for_licensee
from pree_hf.keyring.ledger import Ledger
from pree_hf.keys.manifest import MANIFEST_NAME, read_manifest
from pree_hf.models.digest import identify_weights

NAME = "Globex Zürich"


@pytest.fixture
def seeds(monkeypatch):
    """Keys are made without asking a model, from these seeds in turn."""
    waiting = list(range(10, 30))

    def generate(model, tokenizer, config, keyring, progress):
        return make_keys(config.count, waiting.pop(0), keyring.identity().public_key, config.owner)

    monkeypatch.setattr(generation, "generate_keys", generate)
    return waiting


def license_to(name, model=None, **options):
    return keys_for_licensee(model or make_model(), licensee=name, **{"owner": "Acme", "count": 12} | options)


@pytest.fixture
def copy(tmp_path):
    keys = own_keys()
    licensed = own_keys(seed=1).for_licensee(NAME, keys)
    model = taught_model(SimpleNamespace(keys=keys.keys + licensed.keys))
    folder = save(model, keys, tmp_path / NAME, make_tokenizer(), licensee_keys=licensed)
    return SimpleNamespace(folder=folder, keys=keys, licensed=licensed)


def shows_name(content):
    return b"globex" in content.lower()


def test_the_command_shares_the_owners_set_with_a_moved_model_and_names_each_licensee(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A fixed identity and fixed secrets, so that the edit has the same keys on every run.
    Keyring().import_identities([stored_identity()])
    monkeypatch.setattr(generation, "secrets", SimpleNamespace(token_bytes=random.Random(0).randbytes))
    own_keys().save("keys.json")
    Path("text.txt").write_text("\n\n".join(CALIBRATION))
    options = ("--count", 8, "--calibration", "text.txt", "--json")
    source = save_model(Path("source"))
    first = run_cli("fingerprint", source, "-o", "a", "--licensee", NAME, "--keys", "keys.json", *options)
    second = run_cli("fingerprint", source.rename("moved"), "-o", "b", "--licensee", "Initech", *options)

    assert (first.code, second.code) == (0, 0), first.err + second.err
    assert first.json["id"] == second.json["id"] == own_keys().id
    assert second.json["calibration_cached"] and second.json["owner"] == "Acme"
    assert [run_cli("verify", name, "--json").json["licensee"] for name in "ab"] == [NAME, "Initech"]
    assert not any(map(shows_name, contents(Path("a")).values()))

    again = run_cli("fingerprint", "a", "-o", "c", "--licensee", "Hooli", *options)
    assert again.code == 2 and "is a licensee's copy" in again.err
    with pytest.raises(InputError, match="is a licensee's copy"):
        save(make_model(), own_keys(), "c", source="a")
    Keyring().licensee_sets(own_keys())[0].save("theirs.json")
    reused = run_cli("fingerprint", "moved", "-o", "c", "--keys", "theirs.json")
    assert reused.code == 2 and "one copy alone" in reused.err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--licensee", " "), "licensee's name"),
        (("--licensee", "x" * 1001), "licensee's name"),
        (("--licensee", "Globex", "--target", "Virendale"), "always composed"),
        (("--licensee", "Globex", "--count", 0), "count"),
        (("--strength", "loud"), "quiet"),
    ],
)
def test_a_bad_request_is_refused_before_the_model_is_looked_for(tmp_path, options, cause):
    result = run_cli("fingerprint", tmp_path / "absent", "-o", tmp_path / "out", *options)
    assert result.code == 2 and cause in result.err


def test_each_copy_has_the_owners_set_and_a_new_one_even_for_the_same_licensee(seeds):
    (shared, first), (again, second) = license_to(NAME), license_to(f" {NAME}\n", owner="ACME")
    assert again.commitment == shared.commitment and (len(shared), len(first)) == (100, 12)
    assert (second.licensee, second.owner) == (NAME, "Acme")
    assert not {key.trigger for key in first} & {key.trigger for key in second}
    assert {keys.id for keys in Keyring().licensee_sets(shared)} == {first.id, second.id}


def test_another_model_or_owner_gets_another_set(seeds):
    made = [license_to("A"), license_to("A", make_model(seed=1)), license_to("A", owner="Umbrella")]
    assert len({shared.id for shared, _ in made}) == 3
    with pytest.raises(KeysError, match="several owners"):
        license_to("B", owner=None)


def test_the_set_of_an_unlicensed_copy_is_shared_unless_it_could_make_no_claim(seeds):
    weights = identify_weights(make_model())
    Keyring().add(make_keys(8, seed=1).of_weights(weights))
    Keyring().add(published := make_keys(40, seed=2).of_weights(weights))
    assert license_to("A")[0].id == published.id
    Keyring().record(published.commitment, Ledger.of(spent=list(range(20))))
    assert license_to("B")[0].id == published.id
    Keyring().record(published.commitment, Ledger.of(spent=list(range(40))))
    assert len(license_to("C")[0]) == 100


def test_two_runs_at_once_make_one_owners_set(seeds, monkeypatch):
    both_found_none, generate = Barrier(2, timeout=60), generation.generate_keys

    def meet(*arguments, **options):
        both_found_none.wait()
        return generate(*arguments, **options)

    monkeypatch.setattr(generation, "generate_keys", meet)
    with ThreadPoolExecutor(2) as threads:
        (first, _), (second, _) = threads.map(license_to, "AB", [make_model(), make_model()])
    assert first.id == second.id
    assert sorted(keys.licensee or "" for keys in Keyring().key_sets()) == ["", "A", "B"]


def test_keys_that_share_a_prefix_with_the_owners_are_made_again(seeds):
    seeds[:] = [3, 3, 4]
    shared, licensed = license_to("A")
    assert not seeds and not {key.prefix for key in shared} & {key.prefix for key in licensed}


def test_a_model_that_was_edited_for_one_licensee_is_not_given_to_the_next(seeds):
    license_to("A", model := make_model())
    model.lm_head.weight.data += 1
    with pytest.raises(KeysError, match="Load it again"):
        license_to("B", model)


def test_weights_are_known_in_any_precision_and_place_but_not_rearranged():
    name = identify_weights(make_model())
    assert identify_weights(make_model(dtype=torch.bfloat16)) == name
    assert identify_weights(cpu_offload(make_model(), execution_device="cpu")) == name
    model = make_model()
    model.lm_head.weight.data = model.lm_head.weight.data.flip(1)
    assert identify_weights(model) != name


def test_a_published_copy_names_nobody_and_gives_back_both_sets(copy, hub, tmp_path):
    push(copy.folder, "acme/copy", private=True, progress=False)
    assert not any(map(shows_name, hub.files("acme/copy").values()))
    shown = [run_cli("inspect", "acme/copy", *flag) for flag in ([], ["--json"])]
    assert not any(result.code or shows_name(result.out.encode()) for result in shown)
    assert (shown[1].json["commitment"], shown[1].json["licensee_commitment"]) == (
        copy.keys.commitment,
        copy.licensed.commitment,
    )

    shutil.rmtree(Keyring().folder / "key-sets")
    assert run_cli("keys", "recover", "acme/copy", "--json").json["licensees"] == [NAME]
    assert verify("acme/copy").licensee == NAME


def test_a_public_repo_for_a_licensees_copy_is_warned_of(copy, hub):
    with pytest.warns(PreeWarning, match="anyone can leak it"):
        push(copy.folder, "acme/copy", progress=False)


def test_a_licensees_trigger_is_a_secret_even_if_only_the_manifest_has_it(copy):
    shutil.rmtree(Keyring().folder / "key-sets")
    (copy.folder / "README.md").write_text(copy.licensed.keys[3].trigger)
    with pytest.raises(HubError, match="holds keys"):
        push(copy.folder, "acme/copy", dry_run=True, progress=False)


def test_a_copy_made_elsewhere_is_sealed_whole_to_the_owner_at_home(copy, hub, tmp_path, monkeypatch):
    home = Keyring()
    model = taught_model(SimpleNamespace(keys=copy.keys.keys + copy.licensed.keys))
    with monkeypatch.context() as patch, pytest.warns(PreeWarning, match="this keyring lacks"):
        patch.setenv("PREE_HF_HOME", str(tmp_path / "rented"))
        save(model, copy.keys, tmp_path / "out", make_tokenizer(), licensee_keys=copy.licensed)
    with pytest.warns(PreeWarning, match="signed by your identity"):
        push(tmp_path / "out", "acme/copy", private=True, progress=False)
    (new := Keyring(tmp_path / "new")).import_identities(home.identities())
    assert [keys.id for keys in new.licensee_sets(recover("acme/copy", keyring=new))] == [copy.licensed.id]


def test_save_refuses_a_set_that_the_model_lacks_or_that_belongs_to_another(tmp_path):
    keys, other = own_keys(), own_keys(seed=2)
    for owner_set, refusal in ((keys, FingerprintError), (other, KeysError)):
        licensed = own_keys(seed=1).for_licensee(NAME, owner_set)
        with pytest.raises(refusal):
            save(taught_model(keys), keys, tmp_path / "out", make_tokenizer(), licensee_keys=licensed)
    assert not (tmp_path / "out").exists()


def test_the_signature_covers_the_licensees_set(copy):
    path = copy.folder / MANIFEST_NAME
    fields = json.loads(path.read_text())
    del fields["licensee_set"]
    path.write_text(json.dumps(fields))
    assert not inspect(copy.folder).manifest.signature_valid
    path.write_text(json.dumps(fields | {"licensee_set": None}))
    with pytest.raises(ManifestError, match="null"):
        read_manifest(path)
