"""Putting key sets into the keyring while the model is still unedited."""

from collections.abc import Sequence

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.errors import KeysError
from pree_hf.keys import evidence
from pree_hf.keys.keyring import Keyring
from pree_hf.keys.keyset import KeySet
from pree_hf.models.arithmetic import fast_arithmetic
from pree_hf.models.ranks import Ranks
from pree_hf.verification.suspect import ModelSuspect, count_hits

# Hits that the unedited model reaches less often than this are no accident.
_SUSPICIOUS_LOG10_P = -4


def record_before_edit(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, key_sets: Sequence[KeySet]
) -> None:
    """However the edited model is saved afterwards, its keys are not lost. Every rank calls this."""
    for keys in key_sets:
        _refuse_known_answers(ModelSuspect(model, tokenizer), keys)
    ranks = Ranks(model)
    with ranks.failing_together():
        for keys in key_sets if ranks.first or not ranks.share_model else ():
            Keyring().add(keys)


def _refuse_known_answers(suspect: ModelSuspect, keys: KeySet) -> None:
    """Chosen targets that the model gives anyway would make unrelated models match."""
    if keys.drawn:
        return
    with fast_arithmetic(suspect.model, exact=True):
        hits = max(count_hits(suspect.answer(keys, how), keys) for how in suspect.renderings)
    if evidence.log10_p(hits, len(keys), keys.chance) < _SUSPICIOUS_LOG10_P:
        raise KeysError(
            f"The model already gives {hits} of the {len(keys)} targets. Either it has this "
            "fingerprint, or unrelated models would match too. Choose targets that no model "
            "would give."
        )
