"""From a config and a model to a new key set, and whether an owner's own texts suit both."""

import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.errors import KeysError, ModelError, warn
from pree_hf.keygen.config import KeygenConfig
from pree_hf.keygen.prefixes import candidates_wanted
from pree_hf.keygen.questions import QuestionMaker, refuse_overlong
from pree_hf.keyring.store import Keyring
from pree_hf.keys.claimable import why_no_claim
from pree_hf.keys.keyset import KeySet
from pree_hf.keys.matching import opens_with
from pree_hf.models.distributed import ProcessGroup
from pree_hf.models.loading import adopt_tokenizer, refuse_non_causal

Value = TypeVar("Value")


def generate_keys(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None,
    config: KeygenConfig,
    *,
    keyring: Keyring | None = None,
    secret: bytes | None = None,
    public_key: str | None = None,
    progress: bool = True,
) -> KeySet:
    """Processes that share a model all call this, and all get the first one's keys.

    By default, the 32-byte `secret` is random and `public_key` is that of the identity in `keyring`,
    which is the user's own unless one is given.
    """
    refuse_non_causal(model)
    tokenizer = adopt_tokenizer(model, tokenizer)
    secret = decided_once(model, lambda: secret or secrets.token_bytes(32))
    refuse_unfit_texts(model, tokenizer, config)
    public_key = public_key or decided_once(model, lambda: (keyring or Keyring()).identity().public_key)
    try:
        questions = QuestionMaker(model, tokenizer, secret, progress).make(config)
    except FloatingPointError:
        raise ModelError("The model's output is not a number. Load it in bfloat16 or float32.") from None

    fields: dict[str, Any] = {"public_key": public_key, "owner": config.owner, "model": _public_name(model)}
    if config.target:
        return KeySet.with_targets(questions, [config.target] * len(questions), secret=secret.hex(), **fields)
    return KeySet.with_drawn_targets(questions, secret=secret, **fields)


def decided_once(model: PreTrainedModel, decide: Callable[[], Value]) -> Value:
    """Of processes that share the model, only the first calls `decide`, and all get its result or error."""
    group = ProcessGroup(model)
    with group.failing_together():
        value = decide() if group.decides else None
    return cast(Value, group.from_first(value))


def _public_name(model: PreTrainedModel) -> str | None:
    """The repo id of a model that came from the Hub. A folder's name could give away a private path."""
    name = getattr(model, "name_or_path", None) or ""
    try:
        from_hub = isinstance(try_to_load_from_cache(name, "config.json"), str)
    except HFValidationError:
        return None
    return name if from_hub and not Path(name).exists() else None


def refuse_unfit_texts(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, config: KeygenConfig
) -> None:
    """The model need have no weights. Texts that are yet to be written count as empty."""
    if tokenizer.vocab_size > (rows := len(model.get_input_embeddings().weight)):
        raise ModelError(f"The tokenizer has {tokenizer.vocab_size:,} tokens, and the model only {rows:,}.")
    used = candidates_wanted(config.count, as_printed=config.as_printed, given=True)
    target = config.target or ""
    refuse_overlong(model, tokenizer, (config.prefixes or [""])[:used], config.prompts or [""], [target])
    spelled = tokenizer.decode(tokenizer.encode(f" {target}", add_special_tokens=False))
    if target and not opens_with(spelled, target):
        raise KeysError("The model's tokenizer cannot spell the target. Choose another.")


def warn_if_unclaimable(config: KeygenConfig, keys: KeySet) -> None:
    """Of keys from the owner's own texts, while they can still be made anew."""
    if keys.drawn and (config.prompts or config.prefixes) and (cause := why_no_claim(keys)):
        warn(f"These keys can never make a claim to a third party, though a mark can: {cause}.")
