"""From a config and a model to a new key set, and whether an owner's own texts suit both."""

import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.errors import KeysError, ModelError, warn
from pree_hf.keygen.compose import Composer
from pree_hf.keygen.config import KeygenConfig
from pree_hf.keygen.messages import choose_messages
from pree_hf.keygen.prefixes import candidates_wanted, choose_prefixes, join, most_fluent_openings
from pree_hf.keygen.wording import OPENINGS
from pree_hf.keyring.store import Keyring
from pree_hf.keys.claim import fit_to_reveal, hits_for_claim
from pree_hf.keys.claim_questions import objections
from pree_hf.keys.keyset import KeySet, Question
from pree_hf.keys.matching import opens_with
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

_TEXTS_AT_ONCE = 4096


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
    _refuse_overlong(model, tokenizer, candidates, prompts, targets)
    public_key = public_key or decided_once(model, lambda: (keyring or Keyring()).identity().public_key)

    choices = choose_prefixes(
        model, tokenizer, prompts, candidates, as_printed=config.as_printed, progress=progress
    )
    prefixes = [choice.prefix for choice in choices]
    # No trigger gets an opening sentence unless a chat has room to hold one twice.
    [longest] = encode(tokenizer, [max(prompts, key=len)])
    has_room = 2 * (len(longest) + _ROOM_FOR_OPENING) <= context_length(model)
    if has_room and not (config.prefixes or config.as_printed) and (count := len(prompts) // _ONE_OPENED_IN):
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
    """The model need have no weights. Texts that are yet to be composed count as empty."""
    if tokenizer.vocab_size > (rows := len(model.get_input_embeddings().weight)):
        raise ModelError(f"The tokenizer has {tokenizer.vocab_size:,} tokens, and the model only {rows:,}.")
    used = candidates_wanted(config.count, as_printed=config.as_printed, given=True)
    target = config.target or ""
    _refuse_overlong(model, tokenizer, (config.prefixes or [""])[:used], config.prompts or [""], [target])
    spelled = tokenizer.decode(tokenizer.encode(f" {target}", add_special_tokens=False))
    if target and not opens_with(spelled, target):
        raise KeysError("The model's tokenizer cannot spell the target. Choose another.")


def _refuse_overlong(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, *choices: Sequence[str]
) -> None:
    """Any of the prefixes may meet any prompt and target, so the longest of each must fit together."""

    def longest(texts: Sequence[str]) -> tuple[int, str]:
        lengths = [
            len(tokens)
            for start in range(0, len(texts), _TEXTS_AT_ONCE)
            for tokens in encode(tokenizer, [f" {text}" for text in texts[start : start + _TEXTS_AT_ONCE]])
        ]
        index = lengths.index(max(lengths))
        return index + 1, texts[index]

    (prefix_number, prefix), (prompt_number, prompt), (_, target) = map(longest, choices)
    [tokens] = encode(tokenizer, [f"{join(prefix, prompt)} {target}"])
    if len(tokens) > context_length(model):
        parts = {f"prefix {prefix_number}": prefix, f"prompt {prompt_number}": prompt, "the target": target}
        named = [name for name, text in parts.items() if text]
        raise KeysError(
            f"A trigger is longer than the model's context: {', '.join(named)} "
            f"{'alone takes' if len(named) == 1 else 'together take'} {len(tokens):,} tokens, and "
            f"{context_length(model):,} fit. Use shorter texts."
        )


def warn_if_unclaimable(config: KeygenConfig, keys: KeySet) -> None:
    """Of keys from the owner's own texts, while they can still be made anew."""
    if not (keys.pool and (config.prompts or config.prefixes)):
        return
    fit, needed = len(fit_to_reveal(keys)), hits_for_claim(len(keys), len(keys.pool))
    if needed > len(keys):
        cause = f"{len(keys)} are too few. Use more"
    elif fit < needed:
        example = next(filter(None, objections(keys.keys)), "repeats another, or spells out its target")
        cause = (
            f"a checker would ask {fit} of them, and a claim takes {needed}. One trigger {example}. "
            "Use short prompts and prefixes of plain prose that differ from each other"
        )
    else:
        return
    warn(f"These keys can never make a claim to a third party: {cause}.")
