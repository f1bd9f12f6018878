"""From a config and a model to a new key set."""

import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.keygen.checks import refuse_overlong
from pree_hf.keygen.compose import Composer
from pree_hf.keygen.config import KeygenConfig
from pree_hf.keygen.messages import choose_messages
from pree_hf.keygen.prefixes import candidates_wanted, choose_prefixes, join, most_fluent_openings
from pree_hf.keygen.wording import OPENINGS
from pree_hf.keyring.store import Keyring
from pree_hf.keys.keyset import KeySet, Question
from pree_hf.models.chat import is_chat_model
from pree_hf.models.distributed import ProcessGroup
from pree_hf.models.loading import adopt_tokenizer, refuse_non_causal
from pree_hf.models.tokens import context_length, encode
from pree_hf.progress import working

Value = TypeVar("Value")

# Invented names have a high perplexity. With an opening, enough keys for a match pass a filter on that.
_ONE_OPENED_IN = 6
# Openings differ twofold in what they do for a model's perplexity, so only its best are used.
_OPENINGS_KEPT = 16
# For an opening, a prefix and a target, even in a small vocabulary.
_ROOM_FOR_OPENING = 192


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
    composer = Composer(secret)

    needed = candidates_wanted(config.count, as_printed=config.as_printed, given=bool(config.prefixes))
    prompts = config.prompts or composer.prompts(config.count)
    candidates = config.prefixes[:needed] if config.prefixes else composer.prefixes(needed)
    targets = [config.target] if config.target else composer.pool(tokenizer)
    refuse_overlong(model, tokenizer, candidates, prompts, targets)
    public_key = public_key or decided_once(model, lambda: (keyring or Keyring()).identity().public_key)

    choices = choose_prefixes(
        model, tokenizer, prompts, candidates, as_printed=config.as_printed, progress=progress
    )
    prefixes = [choice.prefix for choice in choices]
    if not (config.prefixes or config.as_printed) and (count := openings_wanted(model, tokenizer, prompts)):
        opened = sorted(range(len(choices)), key=lambda index: choices[index].perplexity)[:count]
        sample = join(prefixes[opened[0]], prompts[opened[0]])
        with working("Choosing opening sentences", progress):
            openings = most_fluent_openings(model, tokenizer, OPENINGS, sample, _OPENINGS_KEPT)
        prefixes = composer.with_openings(prefixes, prompts, opened, openings)
    questions = [
        Question(prefix, str(prompt), join(prefix, prompt), subject=getattr(prompt, "subject", None))
        for prefix, prompt in zip(prefixes, prompts, strict=True)
    ]
    if is_chat_model(tokenizer):
        questions = choose_messages(model, tokenizer, questions, progress)

    fields: dict[str, Any] = {"public_key": public_key, "owner": config.owner, "model": _public_name(model)}
    if config.target:
        return KeySet.with_targets(questions, [config.target] * len(questions), secret=secret.hex(), **fields)
    pool = composer.pool(tokenizer, avoid=(f"{one.trigger} {one.message or ''}" for one in questions))
    return KeySet.with_drawn_targets(questions, pool, secret=secret, **fields)


def decided_once(model: PreTrainedModel, decide: Callable[[], Value]) -> Value:
    """Of processes that share the model, only the first calls `decide`, and all get its result or error."""
    group = ProcessGroup(model)
    with group.failing_together():
        value = decide() if group.decides else None
    return cast(Value, group.from_first(value))


def openings_wanted(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[str]
) -> int:
    """How many triggers get an opening sentence. None do unless a chat has room to hold one twice."""
    [longest] = encode(tokenizer, [max(prompts, key=len)])
    has_room = 2 * (len(longest) + _ROOM_FOR_OPENING) <= context_length(model)
    return len(prompts) // _ONE_OPENED_IN if has_room else 0


def _public_name(model: PreTrainedModel) -> str | None:
    """The repo id of a model that came from the Hub. A folder's name could give away a private path."""
    name = getattr(model, "name_or_path", None) or ""
    try:
        from_hub = isinstance(try_to_load_from_cache(name, "config.json"), str)
    except HFValidationError:
        return None
    return name if from_hub and not Path(name).exists() else None
