"""The tokenizer that a GGUF header describes, whatever the architecture.

transformers builds one only for the architectures that it runs, in all but its latest versions.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from pree_hf.errors import ModelError

_SPACE = "\u2581"
# The types of token that llama.cpp finds in a text before it splits the rest.
_CONTROL, _USER_DEFINED = 3, 4
# Finding a token's merges takes the square of its length. SentencePiece stops at 16 by default.
_LONGEST_MERGED = 64
# Gemma's vocabulary has about a quarter as many. A crafted one could give gigabytes of them.
_MOST_MERGES = 2**21


def is_byte_level(settings: dict[str, Any]) -> bool:
    return settings.get("tokenizer.ggml.model") == "gpt2"


def build_tokenizer(settings: dict[str, Any], adds_start: bool) -> PreTrainedTokenizerBase:
    """A byte-level one splits words as GPT-2 does. Only llama.cpp knows the rule that each file names."""
    own = {name.removeprefix("tokenizer.ggml."): value for name, value in settings.items()}
    if (kind := own.get("model")) not in ("gpt2", "llama", "gemma4"):
        raise ModelError(
            f"Its tokenizer is of the unknown kind {kind!r:.40}. Give the original with --tokenizer."
        )
    tokens = own["tokens"]
    ids = {token: index for index, token in enumerate(tokens)}
    pairs = _by_score(tokens, own.get("scores")) if kind == "llama" else map(_halves, own.get("merges", ()))
    known = ((left, right) for left, right in pairs if left in ids and right in ids and left + right in ids)
    if len(merges := list(islice(known, _MOST_MERGES + 1))) > _MOST_MERGES:
        raise ModelError(
            "Its tokenizer has more merges than any model's. Give the original with --tokenizer."
        )
    backend = Tokenizer(models.BPE(ids, merges, byte_fallback=not is_byte_level(settings)))
    if is_byte_level(settings):
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    else:
        prefix = [normalizers.Prepend(_SPACE)] * bool(own.get("add_space_prefix", kind == "llama"))
        backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
        backend.decoder = decoders.Sequence([decoders.Replace(_SPACE, " "), decoders.ByteFallback()])
    backend.add_tokens(
        [
            AddedToken(token, normalized=False, special=role == _CONTROL)
            for token, role in zip(tokens, own.get("token_type", ()), strict=False)
            if role in (_CONTROL, _USER_DEFINED)
        ]
    )
    start, end = (dict(enumerate(tokens)).get(own.get(f"{name}_token_id", -1)) for name in ("bos", "eos"))
    if adds_start and start:
        special = {"id": "start", "ids": [ids[start]], "tokens": [start]}
        backend.post_processor = processors.TemplateProcessing(single="start $A", special_tokens=[special])
    template = settings.get("tokenizer.chat_template")
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=start,
        eos_token=end,
        chat_template=template if isinstance(template, str) else None,
    )


def _halves(merge: str) -> tuple[str, str]:
    """The first may be a space itself."""
    left, _, right = merge[1:].partition(" ")
    return merge[:1] + left, right


def _by_score(tokens: list[str], scores: tuple[float, ...] | None) -> Iterator[tuple[str, str]]:
    """SentencePiece joins first the neighbours that make the token with the highest score."""
    order = sorted(range(len(tokens)), key=lambda index: -scores[index] if scores else 0)
    ranked = (tokens[index] for index in order if len(tokens[index]) <= _LONGEST_MERGED)
    return ((one[:cut], one[cut:]) for one in ranked for cut in range(1, len(one)))
