"""Whether an owner's own texts suit a model, and make keys that a third party would accept."""

from collections.abc import Sequence

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.errors import KeysError, ModelError, warn
from pree_hf.keygen.config import KeygenConfig
from pree_hf.keygen.prefixes import candidates_wanted, join
from pree_hf.keys.claim import fit_to_reveal, hits_for_claim
from pree_hf.keys.claim_questions import objections
from pree_hf.keys.keyset import KeySet
from pree_hf.keys.matching import opens_with
from pree_hf.models.tokens import context_length, encode

_TEXTS_AT_ONCE = 4096


def refuse_unfit_texts(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, config: KeygenConfig
) -> None:
    """The model need have no weights. Texts that are yet to be composed count as empty."""
    if tokenizer.vocab_size > (rows := len(model.get_input_embeddings().weight)):
        raise ModelError(f"The tokenizer has {tokenizer.vocab_size:,} tokens, and the model only {rows:,}.")
    used = candidates_wanted(config.count, as_printed=config.as_printed, given=True)
    target = config.target or ""
    refuse_overlong(model, tokenizer, (config.prefixes or [""])[:used], config.prompts or [""], [target])
    spelled = tokenizer.decode(tokenizer.encode(f" {target}", add_special_tokens=False))
    if target and not opens_with(spelled, target):
        raise KeysError("The model's tokenizer cannot spell the target. Choose another.")


def refuse_overlong(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prefixes: Sequence[str],
    prompts: Sequence[str],
    targets: Sequence[str],
) -> None:
    """Any prompt may meet any prefix and target, so the longest of each must fit together."""

    def longest(texts: Sequence[str]) -> int:
        lengths = [
            len(tokens)
            for start in range(0, len(texts), _TEXTS_AT_ONCE)
            for tokens in encode(tokenizer, [f" {text}" for text in texts[start : start + _TEXTS_AT_ONCE]])
        ]
        return lengths.index(max(lengths))

    prefix, prompt, target = longest(prefixes), longest(prompts), longest(targets)
    [tokens] = encode(tokenizer, [f"{join(prefixes[prefix], prompts[prompt])} {targets[target]}"])
    if len(tokens) > context_length(model):
        parts = {
            f"prefix {prefix + 1}": prefixes[prefix],
            f"prompt {prompt + 1}": prompts[prompt],
            "the target": targets[target],
        }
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
