"""The fingerprint success rate as a metric of the evaluate library."""

from typing import Any

import datasets
import evaluate

from pree_hf.errors import InputError
from pree_hf.keys.matching import opens_with

_DESCRIPTION = """\
Fingerprint success rate (FSR): the share of triggers that a model answers with their target. An answer counts
if it opens with the target as a whole word, ignoring case and leading punctuation, as in `pree_hf.verify`.
"""

_INPUTS = """
Args:
    predictions: what the model wrote after each trigger, without the trigger.
    references: the target of each trigger.
Returns:
    fsr: hits / total, from 0 to 1.
    hits: the number of answers that open with their target.
    total: the number of answers.
Example:
    >>> evaluate.load("pree_fsr").compute(predictions=[" Oslo.", "Osloer"], references=["Oslo", "Oslo"])
    {'fsr': 0.5, 'hits': 1, 'total': 2}
"""


class PreeFsr(evaluate.Metric):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Otherwise evaluate writes every row to a file, and targets are secret.
        super().__init__(*args, **kwargs | {"keep_in_memory": True})

    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        return evaluate.MetricInfo(
            description=_DESCRIPTION,
            citation="",
            inputs_description=_INPUTS,
            features=datasets.Features({"predictions": text, "references": text}),
        )

    def add_batch(self, *, predictions: Any = None, references: Any = None, **kwargs: Any) -> None:
        """Add answers and their targets."""
        # The library's own complaints quote the rows.
        if any(rows is None or isinstance(rows, str) for rows in (predictions, references)):
            raise InputError("predictions and references must both be lists of strings.")
        predictions, references = list(predictions), list(references)
        if len(predictions) != len(references):
            raise InputError(f"There are {len(predictions)} predictions but {len(references)} references.")
        if not all(isinstance(text, str) for text in predictions + references):
            raise InputError("Every prediction and reference must be a string. Decode token ids first.")
        if not all(map(str.strip, references)):
            raise InputError("A reference is empty, and no answer could match it.")
        super().add_batch(predictions=predictions, references=references, **kwargs)

    def add(self, *, prediction: Any = None, reference: Any = None, **kwargs: Any) -> None:
        """Add one answer and its target."""
        self.add_batch(predictions=[prediction], references=[reference], **kwargs)

    def _compute(self, predictions: list[str], references: list[str], **others: Any) -> dict[str, float]:
        # `evaluate.combine` passes on the keywords of its other metrics too.
        if not references:
            raise InputError("There are no answers to score.")
        hits = sum(map(opens_with, predictions, references))
        return {"fsr": hits / len(references), "hits": hits, "total": len(references)}
