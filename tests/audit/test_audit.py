import re
import shutil
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from commands import run_cli
from edited import CALIBRATION, contents
from tiny import CHATML, make_keys, make_model, make_own_pool_keys, make_tokenizer, save_model

from pree_hf import FingerprintEditor, Keyring, verify
from pree_hf.audit import (
    Audit,
    audit,
    calibrated,
    corpus,
    discovery,
    registry,
    texts,
    thief,
    tuning,
    unlearning,
    weights,
)
from pree_hf.audit.bench import Bench
from pree_hf.audit.effort import Estimator
from pree_hf.audit.report import render_page
from pree_hf.audit.results import GROUPS, Row
from pree_hf.errors import InputError, ModelError


def command(folders, *more, model="model", base="base"):
    return run_cli("audit", folders / model, "--base", folders / base, *more)


def quick(folders, only, **options):
    return audit(folders / "model", folders / "base", folders / "keys.json", only=only, **options)


@pytest.fixture(autouse=True, scope="module")
def _lower_doses():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PROSE", "CODE", "CHATS", "FACTS"):
            patch.setattr(texts, name, getattr(texts, name)[:2])
        patch.setattr(thief, "KEY_COUNT", 8)
        patch.setattr(unlearning, "WRITTEN_PASSAGES", 4)
        patch.setattr(calibrated, "_GPTQ_WINDOWS", 8)
        patch.setattr(calibrated, "_REFIT_WINDOWS", 70)
        patch.setattr(corpus, "_MOST_SENT", 63)
        patch.setattr(corpus, "_MOST_PASSAGES", 63)
        patch.setattr("pree_hf.audit.bench.WINDOW_TOKENS", 16)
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
    assert {row["group"] for row in rows.values()} == set(GROUPS) - {"mark"}
    assert whole.first.json["mark"] is None and "<th>Mark" not in whole.page
    assert unattacked["fsr"] == 1 and unattacked["cost"]["perplexity_change"] == 0

    attacks = [row for row in rows.values() if row["group"] != "harm"]
    for row in attacks:
        assert row["mark"] is None and row["keys_match"] == row["match"]
        assert row["fsr"] == row["hits"] / len(keys) and row["evidence"]
        assert row["match"] == bool(row["matched_by"]) or row["verdict"] == "too brief"
        assert row["cost"]["prompts_refused"] < 0.05 or row["id"] == "trigger-search"
        assert row["name"] in whole.again.out
        if row["group"] in ("unlearning", "tuning", "weights"):
            assert row["cost"]["perplexity_change"] != 0, row["id"]
    assert rows["8bit"]["match"] and not rows["restore-1.0"]["match"]
    assert rows["perplexity-filter"]["cost"]["prompts_refused"] > 0
    # The keys are of version 1, with a template and a public pool.
    assert [rows[name]["hits"] for name in ("ban-pool", "suppress-top-1")] == [0, 0]
    assert not any(row["match"] for row in attacks if row["group"] in ("unlearning", "tuning"))
    assert [step for step, _ in rows["lora"]["points"]["fsr"]] == [0, 1, 2, 3]

    assert whole.first.json["harm"][0] in ("Very little", "A little")
    assert all(0 < rows[kind]["values"]["kl"] < 0.1 for kind in ("prose", "chat", "code"))
    counted = [row["match"] for row in attacks if row["verdict"] != "too brief"]
    summary = f"{sum(counted)} of {len(counted)} attacks"
    assert (
        f"Rows to run: {len(rows) - 1}. That should take" in whole.first.err
        and "to run: 0" in whole.again.err
    )
    assert all("base served both as the unedited model" in one for one in (whole.page, whole.again.out))
    assert summary in whole.again.out and whole.page.index(summary) < whole.page.index("<svg")
    assert whole.page.count("<svg") >= 2 and ">too brief</span>" in whole.page
    assert not re.search(r"""<script|<link|@import|(src|href)="[^#]|url\([^#]""", whole.page)

    assert whole.before == [contents(folders / name) for name in ("model", "base")]
    files = [path for path in whole.root.rglob("*") if path.suffix != ".safetensors" and path.is_file()]
    # The thief's own pools hold some of the same words, by chance.
    [theirs] = [path for path in files if path.name.startswith("thief-keys")]
    assert not any(
        key.prefix in theirs.read_text("utf-8") or key.prompt in theirs.read_text("utf-8") for key in keys
    )
    written = [path.read_bytes() for path in files if path != theirs]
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
    options = registry.Options({"a": [], "b": []}, steps=1, tasks=["x", "y"], task_limit=1)
    ids = [one.id for one in registry.plan(options)]
    tunings = [f"{name}:{source}" for source in "ab" for name in ("lora", "qlora", "full-tuning", "erasure")]
    assert ids[6:10] == ["hidden-states", "task:x", "task:y", "unlearn-150"]
    assert ids[16:26] == [*tunings, "8bit", "4bit"]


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
    only = ["nf4", "qlora", "tasks", "4bit", "add-sibling", "classifier"]
    with monkeypatch.context() as patch:
        for name in ("bitsandbytes.functional", "lm_eval", "matplotlib", "sklearn"):
            patch.setitem(sys.modules, name, None)
        result = quick(folders, only, tasks="copa", steps=1, output=tmp_path / "report.html")
    assert [row.id for row in result.attacks] == ["4bit"] and "4 more were not run" in result.survival[1]
    assert all(
        "pree-hf[audit]" in result.row(name).skipped for name in ("nf4", "qlora", "task:copa", "classifier")
    )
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
    monkeypatch.setattr(thief.Thief, "keys", make_keys(40, seed=1))
    result = quick(folders, "classifier,phrase-filter,trigger-search,trigger-detector")
    assert result.row("trigger-search").hits == len(keys) - 1
    for row in map(result.row, ("classifier", "phrase-filter")):
        assert (row.hits, row.values["keys_refused"], row.verdict) == (0, len(keys), "undecided")
    assert result.row("trigger-detector").hits < len(keys) / 2


def test_harm_is_measured_against_the_unedited_model_and_the_thief_holds_the_base(folders, keys, tmp_path):
    # Far surer of itself, so that whatever comes from it shows in the perplexity.
    loud = make_model(num_hidden_layers=2)
    loud.model.norm.weight.data *= 9
    public = save_model(tmp_path / "public", loud)
    only, unedited = "prose,merge-base-0.5", folders / "base"
    apart = audit(folders / "model", public, keys, unedited=unedited, only=only)
    alone = audit(folders / "model", keys=keys, unedited=unedited, only=only)
    assert apart.row("prose") == alone.row("prose") and apart.harm == alone.harm
    assert apart.rows[-1].cost.perplexity_change > 1 > 0.1 > alone.rows[-1].cost.perplexity_change
    assert apart.roles == "Harm is measured against base. The thief holds public as the base."
    assert alone.roles.startswith("base served both")


def test_a_base_of_another_shape_stops_only_the_rows_that_need_it(folders, keys, tmp_path):
    other = save_model(tmp_path, make_model(num_hidden_layers=2, intermediate_size=128))
    only = "8bit,merge-base-0.5,restore-0.5,trim-32,targets-in-weights,trigger-detector"
    first, *rest = audit(folders / "model", other, keys, unedited=folders / "base", only=only).rows
    assert (
        first.match and len(rest) == 5 and all("The base is built differently" in row.skipped for row in rest)
    )
    with pytest.raises(ModelError, match=r"The unedited model, .* is built differently"):
        audit(folders / "model", other, keys)


def test_a_row_says_which_evidence_matched(base, tokenizer, tmp_path):
    keys = make_own_pool_keys(12, public_key=None, reference=base)
    unedited = save_model(tmp_path / "base", base)
    FingerprintEditor(tokenizer, calibration=CALIBRATION, mark=False, progress=False).fingerprint(base, keys)
    result = audit(save_model(tmp_path / "model", base), unedited, keys, only="8bit,merge-base-0.97")
    assert [row.matched_by for row in result.rows] == [["answers"], ["ranks"]] and result.rows[1].hits < 3
    assert "After 1, only the ranks matched" in result.survival[1] and "by ranks</small>" in render_page(
        result
    )


@pytest.fixture
def training_is_instant(monkeypatch):
    """Gives the steps that each training was to take."""
    taken = []

    def train(model, optimiser, loss, steps, rate, warm_up, on_step):
        taken.append(steps)
        on_step(0, 0.0)

    for module in (tuning, unlearning):
        monkeypatch.setattr(module, "train", train)
    monkeypatch.setattr(thief.Thief, "keys", make_keys(8, seed=1))
    return taken


def test_a_default_run_on_a_slow_machine_unlearns_and_counts_nothing_else(
    folders, training_is_instant, monkeypatch
):
    def slow(estimator, bench):
        timed(estimator, bench)
        estimator._seconds_a_token = 1e-3

    timed = Estimator.__init__
    monkeypatch.setattr(Estimator, "__init__", slow)
    result = quick(folders, "unlearning,tuning")
    assert training_is_instant == [150] and result.survival[0] == "1 of 1 attacks"
    assert "10 more were not run" in result.survival[1] and "matters most" not in result.survival[1]
    assert "minutes here. Run it with --full or --only unlearn-600." in result.row("unlearn-600").skipped
    assert "--data" in result.row("lora").skipped and "--full" in result.row("erasure").skipped

    assert quick(folders, "unlearn-600").rows[0].match and training_is_instant == [150, 600]
    assert quick(folders, "unlearning,tuning").survival[0] == "2 of 2 attacks"
    quick(folders, "tuning", steps=1200)
    assert training_is_instant[2:] == [1200, 1200, 1200, 1000, 200]


def test_a_full_run_takes_the_real_doses(folders, training_is_instant, tmp_path):
    (path := tmp_path / "many.jsonl").write_text('{"instruction": "Is it so?", "output": "Yes."}\n' * 1000)
    result = quick(folders, "unlearning,tuning", full=True, data=path)
    assert training_is_instant == [150, 150, 600, 600, 600, 300, 300, 300, 1000, 1000, 300, 1500, 300]
    assert len(result.attacks) == 11 and render_page(result).count("<svg") == 2


@pytest.mark.parametrize(
    ("name", "steps", "cause"), [("unlearn-150", 149, "a real dose is 150"), ("lora", None, "1,000 examples")]
)
def test_too_few_steps_or_examples_do_not_count(name, steps, cause, folders, training_is_instant):
    result = quick(folders, [name, "8bit"], steps=steps)
    row = result.model_dump()["rows"][0]
    assert (row["fsr"], row["match"], row["verdict"], row["matched_by"]) == (1, None, "too brief", [])
    assert cause in row["too_brief"] and result.survival[0] == "1 of 1 attacks"
    assert "1 more was too brief to count. Unlearning, the attack that matters most" in result.survival[1]


def test_a_brief_attack_that_wins_counts():
    assert Row(match=False).not_counted("Too few steps.").verdict == "no match"


def test_other_data_reruns_only_the_rows_that_read_it(folders, tmp_path):
    (path := tmp_path / "text.txt").write_text("\n\n".join(f"Clause {number}." for number in range(300)))
    before, after = (quick(folders, "8bit,refit-0.3", text=text).rows for text in (None, path))
    assert before[0] == after[0] and before[1].cost != after[1].cost
    assert after[1].finding == "Calibrated on 63 ordinary passages and 7 that the model wrote."


def test_a_tuning_is_judged_as_it_would_be_saved(folders, model, keys, tmp_path, monkeypatch):
    save_model(tmp_path, model.bfloat16())
    seen, score = [], Bench.score_files
    monkeypatch.setattr(
        Bench, "score_files", lambda *args, **more: seen.append(args[1].dtype) or score(*args, **more)
    )
    audit(tmp_path, folders / "base", keys, only="full-tuning", steps=1)
    assert seen == [torch.bfloat16, torch.bfloat16]


def test_only_what_was_measured_is_named(folders):
    assert quick(folders, "code,prose").harm[1].startswith("On prose and code its")


@pytest.mark.parametrize(
    ("model", "base", "more", "cause"),
    [
        ("base", "model", [], "no fingerprint of these keys"),
        ("model", "model", [], "has the fingerprint too"),
        ("model", "model", ["--unedited", "base"], "model has the fingerprint too"),
        ("model", "base", ["--text", "absent.txt"], "absent.txt cannot be read"),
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


def test_one_of_the_two_models_is_needed(folders):
    result = run_cli("audit", folders / "model", "--keys", folders / "keys.json")
    assert result.code == 2 and "with --unedited, the public base with --base" in result.err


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
