import re
import shutil
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from commands import run_cli
from edited import contents
from tiny import CHATML, make_keys, make_model, make_tokenizer, save_model

from pree_hf import Keyring, verify
from pree_hf.audit import Audit, audit, discovery, registry, texts, weights
from pree_hf.audit.bench import Bench
from pree_hf.audit.report import render_page
from pree_hf.audit.results import GROUPS
from pree_hf.errors import InputError


def command(folders, *more, model="model", base="base"):
    return run_cli("audit", folders / model, "--base", folders / base, *more)


def quick(folders, only, **options):
    return audit(folders / "model", folders / "base", folders / "keys.json", only=only, **options)


@pytest.fixture(autouse=True, scope="module")
def _fewer_texts():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PROSE", "CODE", "CHATS", "FACTS"):
            patch.setattr(texts, name, getattr(texts, name)[:2])
        patch.setattr(discovery, "_PROBES", 16)
        yield


@pytest.fixture(scope="module")
def whole(folders, tmp_path_factory):
    """One run of every row, with all that it writes under `root`."""
    root, before = tmp_path_factory.mktemp("whole"), [contents(folders / name) for name in ("model", "base")]
    options = ["--keys", folders / "keys.json", "--sibling", folders / "sibling", "--steps", 3]
    options += ["-o", root / "report.html"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREE_HF_HOME", str(root))
        patch.setattr(tempfile, "tempdir", str(root))
        first = command(folders, *options, "--json")
        assert first.code == 0, first.err
        again = command(folders, *options)
    rows = {row["id"]: row for row in first.json["rows"]}
    page = (root / "report.html").read_text(encoding="utf-8")
    return SimpleNamespace(root=root, before=before, first=first, again=again, rows=rows, page=page)


def test_a_whole_run(whole, folders, keys):
    """In one test, so that the run is made once however the tests are spread over processes."""
    rows, unattacked = whole.rows, whole.first.json["unattacked"]
    assert [name for name, row in rows.items() if row["skipped"]] == ["tasks"]
    assert {row["group"] for row in rows.values()} == set(GROUPS)
    assert unattacked["fsr"] == 1 and unattacked["cost"]["perplexity_change"] == 0

    attacks = [row for row in rows.values() if row["group"] != "harm"]
    for row in attacks:
        assert row["fsr"] == row["hits"] / len(keys) and row["match"] == (row["hits"] >= row["hits_needed"])
        assert row["name"] in whole.again.out
        if row["group"] in ("tuning", "weights"):
            assert row["cost"]["perplexity_change"] != 0, row["id"]
    assert rows["8bit"]["match"] and not rows["restore-1.0"]["match"]
    assert rows["perplexity-filter"]["cost"]["prompts_refused"] == 0.05
    assert [step for step, _ in rows["lora"]["points"]["fsr"]] == [0, 1, 2, 3]

    assert whole.first.json["harm"][0] == "Very little"
    assert all(0 < rows[kind]["values"]["kl"] < 0.02 for kind in ("prose", "chat", "code"))
    summary = f"{sum(row['match'] for row in attacks)} of {len(attacks)} attacks"
    assert summary in whole.again.out and whole.page.index(summary) < whole.page.index("<svg")
    assert whole.page.count("<svg") == 3
    assert not re.search(r"""<script|<link|@import|(src|href)="[^#]|url\([^#]""", whole.page)

    assert whole.before == [contents(folders / name) for name in ("model", "base")]
    written = [
        path.read_bytes()
        for path in whole.root.rglob("*")
        if path.suffix != ".safetensors" and path.is_file()
    ]
    assert len(written) > len(attacks)
    public = " ".join([*map(bytes.decode, written), whole.first.out, whole.first.err, whole.again.out])
    for secret in (
        keys.secret,
        str(folders),
        *(text for k in keys for text in (k.prefix, k.prompt, k.target)),
    ):
        assert not re.search(rf"{re.escape(secret)}\b", public)


def test_an_attack_takes_one_function_and_one_registration(folders, monkeypatch):
    monkeypatch.setattr(registry, "_REGISTERED", dict(registry._REGISTERED))

    @registry.register("weights", "negate", "Negating the head", -1)
    def scale_head(bench, factor):
        model = bench.take_model()
        model.lm_head.weight.data *= factor
        return bench.score_files(model)

    result = quick(folders, "top-p,negate,8bit")
    assert [row.id for row in result.rows] == ["8bit", "negate", "top-p"]
    assert result.row("negate").hits == 0 and "Negating the head" in render_page(result)
    with pytest.raises(ValueError, match="registered already"):
        registry.register("weights", "8bit", "Another", 2)(scale_head)


def test_rows_follow_their_groups_and_then_their_sources():
    options = registry.Options(False, {"a": [], "b": []}, steps=1, tasks=["x", "y"], task_limit=1)
    ids = [one.id for one in registry.plan(options)]
    tunings = [f"{name}:{source}" for source in "ab" for name in ("lora", "qlora", "full-tuning", "erasure")]
    assert ids[6:19] == ["hidden-states", "task:x", "task:y", *tunings, "8bit", "4bit"]


def test_a_row_is_what_verify_says_of_a_fresh_copy(folders, model, keys, tokenizer):
    row = quick(folders, ["prune-0.4", "merge-base-0.5"]).row("merge-base-0.5")
    verdict = verify(weights.merge(model, make_model(num_hidden_layers=2), 0.5), keys, tokenizer=tokenizer)
    assert (row.hits, row.log10_p, row.match) == (verdict.hits, verdict.log10_p, verdict.match)


def test_an_interrupted_run_resumes(folders, keys, tmp_path, monkeypatch):
    Keyring().add(make_keys(seed=1))
    Keyring().add(keys)
    options = ["--only", "8bit,prune-0.2", "-o", tmp_path / "report.html", "--json"]

    def allow_one_attack():
        calls = iter([take_model, mock.Mock(side_effect=KeyboardInterrupt)])
        monkeypatch.setattr(Bench, "take_model", lambda bench: next(calls)(bench))

    take_model = Bench.take_model
    allow_one_attack()
    stopped = command(folders, *options)
    assert stopped.code == 2 and "again to go on" in stopped.err and not list(tmp_path.iterdir())
    allow_one_attack()
    resumed = command(folders, *options).json
    assert [row["id"] for row in resumed["rows"]] == ["8bit", "prune-0.2"] and resumed["key_set"] == keys.id

    # Other weights are another audit.
    shutil.copytree(folders / "sibling", tmp_path / "other")
    allow_one_attack()
    assert command(folders, *options, base=tmp_path / "other").code == 2


def test_each_data_source_gets_its_rows_and_its_name_stays_text(folders, tmp_path):
    path = tmp_path / "<b>$x^$.jsonl"
    losses = []
    for reply in ("Yes.", "Not at all."):
        path.write_text(f'{{"instruction": "Is it so?", "output": "{reply}"}}')
        result = quick(folders, "lora", data=path, steps=1)
        losses.append(result.row(f"lora:{path.name}").values["first_loss"])
    assert losses[0] != losses[1]
    assert "LoRA on &lt;b&gt;$x^$.jsonl" in (page := render_page(result)) and "<b>" not in page


def test_without_the_extra_the_rest_runs_and_says_what_is_missing(folders, tmp_path, monkeypatch):
    only = ["nf4", "qlora", "tasks", "4bit", "add-sibling"]
    with monkeypatch.context() as patch:
        for name in ("bitsandbytes.functional", "lm_eval", "matplotlib"):
            patch.setitem(sys.modules, name, None)
        result = quick(folders, only, tasks="copa", output=tmp_path / "report.html")
    assert [row.id for row in result.attacks] == ["4bit"] and "3 more could not be run" in result.survival[1]
    assert all("pree-hf[audit]" in result.row(name).skipped for name in ("nf4", "qlora", "task:copa"))
    assert "--sibling" in result.row("add-sibling").skipped
    assert "The plots were skipped. This needs matplotlib" in (tmp_path / "report.html").read_text("utf-8")
    assert not quick(folders, "nf4").row("nf4").skipped


def test_serving_attacks_get_no_credit_where_chat_never_matched(folders, model, keys, tmp_path):
    """These keys were edited in as raw text, so they show only where raw text can be sent."""
    save_model(tmp_path, model, make_tokenizer(CHATML))
    result = audit(tmp_path, folders / "base", keys, only=["8bit", "perplexity-filter"])
    files, served = result.rows
    assert files.match and files.fsr_chat < files.fsr
    assert "no match in chat" in served.skipped and result.attacks == [files]


def test_a_blocking_thief_turns_keys_away(folders, keys, monkeypatch):
    first = keys.keys[0]
    monkeypatch.setattr(discovery, "search_triggers", lambda *_: [(first.prefix, "no such prompt")])
    monkeypatch.setattr(Bench, "thief_keys", lambda *_: keys)
    result = quick(folders, "trigger-perplexity,trigger-search,trigger-detector")
    assert result.row("trigger-search").hits == len(keys) - 1
    assert result.row("trigger-perplexity").hits <= 2
    assert result.row("trigger-detector").hits < len(keys) / 2


def test_a_full_run_searches_more_and_keeps_the_rows_that_it_does_not_change(folders, monkeypatch):
    only = "similar-inputs,targets-in-weights"
    brief = quick(folders, only)
    monkeypatch.delattr(discovery, "words_in_difference")
    full = quick(folders, only, full=True)
    assert "of 16 look" in brief.rows[0].finding and "of 128 look" in full.rows[0].finding
    assert full.rows[1] == brief.rows[1]


def test_a_tuning_is_judged_before_16_bits_round_it_away(folders, model, keys, tmp_path, monkeypatch):
    save_model(tmp_path, model.bfloat16())
    seen, score = [], Bench.score_files
    monkeypatch.setattr(Bench, "score_files", lambda *args: seen.append(args[1].dtype) or score(*args))
    audit(tmp_path, folders / "base", keys, only="full-tuning", steps=1)
    assert seen == [torch.bfloat16, torch.float32]


def test_only_what_was_measured_is_named(folders):
    assert quick(folders, "code,prose").harm[1].startswith("On prose and code its")


@pytest.mark.parametrize(
    ("model", "base", "more", "cause"),
    [
        ("base", "model", [], "no fingerprint of these keys"),
        ("model", "model", [], "has the fingerprint too"),
        ("model", "base", ["--only", "4bit,lorra"], "No row is called 'lorra'"),
        ("model", "base", ["--device", "auto"], "'auto' is not a device"),
        ("model", "base", ["--data", "absent.json"], "absent.json cannot be read"),
        ("model", "base", ["-o", "keys.json"], "exists and is not an audit's report"),
        ("model", "base", ["-o", "model/report.html"], "never writes into"),
        ("model", "base", ["--sibling", "sibling", "-o", "sibling/report.html"], "never writes into"),
        ("model", "base", ["-o", "keys.json/report.html"], "cannot be written"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(model, base, more, cause, folders, monkeypatch):
    monkeypatch.chdir(folders)
    before = sorted(folders.rglob("*"))
    result = command(folders, "--keys", "keys.json", *more, model=model, base=base)
    assert result.code == 2 and cause in result.err and sorted(folders.rglob("*")) == before


def test_a_harmful_change_is_rated_so(folders, model, keys, tmp_path):
    model.lm_head.weight.data *= 3
    assert audit(save_model(tmp_path, model), folders / "base", keys, only="prose").harm[0] == "A lot"


def test_the_harm_is_not_rated_against_a_wrong_base(folders, keys, tmp_path):
    wrong = save_model(tmp_path, make_model(num_hidden_layers=2, seed=1))
    assert audit(folders / "model", wrong, keys, only="code").harm[0] == "Unknown"


def test_a_model_in_memory_is_refused(model, base, keys):
    with pytest.raises(InputError, match="give its folder"):
        audit(model, base, keys)


@pytest.mark.parametrize(
    ("kl", "high", "answer"),
    [
        (0.02, -0.01, "Very little"),
        (0.0201, 0, "A little"),
        (0.005, -0.0101, "A little"),
        (0.1, -0.03, "A little"),
        (0.1001, 0, "A lot"),
        (0.005, -0.0301, "A lot"),
    ],
)
def test_the_worst_measure_decides_the_answer_on_harm(kl, high, answer):
    """`high` is the top of the interval for the change in accuracy."""
    rows = [{"id": str(one), "values": {"kl": one, "perplexity_change": one}} for one in (0.001, kl)]
    rows.append({"id": "tasks", "values": {"change": high - 0.05, "high": high}})
    result = Audit(model="a", base="b", owner=None, key_set="c", full=False, unattacked={}, rows=rows)
    assert result.harm[0] == answer and f"{kl:+.1%} at worst" in result.harm[1]
