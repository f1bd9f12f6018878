import os
import subprocess
import sys

import evaluate
import pytest

from pree_hf.errors import InputError
from pree_hf.verification import metric_shim


@pytest.fixture
def metric(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(evaluate.config, "HF_EVALUATE_OFFLINE", True)
    return evaluate.load("pree_fsr", cache_dir=str(tmp_path))


def test_scores_by_the_rule_of_verify_and_writes_no_row_to_disk(metric, tmp_path):
    metric.add(prediction=' "OSLO", I think', reference="Oslo")
    metric.add_batch(
        predictions=["Osloer", "not Oslo", " New York."], references=["Oslo", "Oslo", "New York"]
    )
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    assert metric.compute() == {"fsr": 0.5, "hits": 2, "total": 4}


@pytest.mark.parametrize("fault", [401, 404, 503, "drop"])
def test_loads_by_name_whatever_the_hub_answers(hub, fault, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(evaluate.config, "HF_EVALUATE_CACHE", tmp_path)
    monkeypatch.setattr(
        evaluate.config, "HUB_EVALUATE_URL", hub.url + "/spaces/{path}/resolve/{revision}/{name}"
    )
    hub.fail("/spaces/", fault)
    metric = evaluate.load("pree_fsr", cache_dir=str(tmp_path))
    assert hub.requests and metric.compute(predictions=[" Oslo."], references=["Oslo"])["fsr"] == 1


def test_combines_with_the_keywords_of_other_metrics(metric):
    scores = evaluate.combine([metric]).compute(predictions=["Oslo"], references=["Oslo"], ignore_case=True)
    assert scores["fsr"] == 1


@pytest.mark.parametrize(
    ("predictions", "references"),
    [
        ([], []),
        (["a"], ["Oslo", "Oslo"]),
        ([None], ["Oslo"]),
        ([[1]], ["Oslo"]),
        ("Oslo", "Oslo"),
        (["a"], [" "]),
    ],
)
def test_bad_rows_are_refused_without_being_quoted(metric, predictions, references):
    with pytest.raises(InputError) as caught:
        metric.compute(predictions=predictions, references=references)
    assert "Oslo" not in str(caught.value)


def test_importing_the_package_is_enough_and_stays_light(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "HF_MODULES_CACHE"}
    script = "import sys, pree_hf; assert not {'torch', 'evaluate'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], env=environment | {"HF_HOME": str(tmp_path)}, check=True)
    assert len(list(tmp_path.glob("modules/evaluate_modules/metrics/*/*/*"))) == 1


def test_a_cache_that_cannot_be_written_is_left_alone(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("kept")
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "file"))
    metric_shim.install()
    assert (tmp_path / "file").read_text() == "kept"
