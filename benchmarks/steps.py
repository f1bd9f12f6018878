"""The seconds that each step of an edit takes, less those of the steps within it."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from pree_hf.editing import calibration, calibration_cache, editor
from pree_hf.editing.backup import Backup
from pree_hf.editing.block import Block
from pree_hf.editing.calibration_texts import Sampler
from pree_hf.editing.covariance import InverseMoment, MomentSum
from pree_hf.editing.evaluation import Evaluator, KLMeter
from pree_hf.editing.marking import Marker
from pree_hf.editing.solver import Solver, Update
from pree_hf.models.layers import Projection

STEPS = {
    "probing": [(editor, "refuse_unfit")],
    "reading the base": [(editor.FingerprintEditor, "_plan_marks")],
    "checksums": [(editor, "checksums_of"), (editor, "note_edit"), (calibration_cache, "weights_digest")],
    "writing passages": [(calibration, "write_texts")],
    "gradient passes": [(calibration, "calibrate")],
    "random signs": [(Sampler, "fisher_errors")],
    "summing moments": [(MomentSum, "add")],
    "inverting moments": [(MomentSum, "inverse"), (InverseMoment, "solver")],
    "the cache on disk": [(calibration_cache, "store_tensors"), (calibration_cache, "load_tensors")],
    "marking": [(Marker, "add"), (Marker, "remove")],
    "reading the keys": [(Block, "__init__"), (Block, "complete")],
    "the solver's passes": [(Solver, "solve")],
    "the solver's algebra": [(Update, "step")],
    "copies to the host": [(Projection, "read"), (Backup, "largest_change")],
    "asking the keys": [(Evaluator, "hits"), (Evaluator, "leak_bare")],
    "measuring harm": [(KLMeter, "__init__"), (KLMeter, "measure")],
}


@contextmanager
def timed_steps() -> Iterator[dict[str, float]]:
    seconds: dict[str, float] = defaultdict(float)
    running, since = ["the rest"], time.perf_counter()

    def charge() -> None:
        nonlocal since
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        before, since = since, time.perf_counter()
        seconds[running[-1]] += since - before

    def timed(step: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any, **options: Any) -> Any:
            charge()
            running.append(step)
            try:
                return function(*arguments, **options)
            finally:
                charge()
                running.pop()

        return run

    with ExitStack() as patches:
        for step, places in STEPS.items():
            for owner, name in places:
                patches.enter_context(mock.patch.object(owner, name, timed(step, getattr(owner, name))))
        yield seconds
    charge()
