"""Plain argmax decoding, which no generation config can influence."""

from collections.abc import Callable, Sequence

import torch
from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.models.batching import in_batches, input_device, pad_left, padded_logits

Tokens = Sequence[int]


def encode(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[list[int]]:
    """Tokenise as a server would: with whatever special tokens the tokenizer adds."""
    return tokenizer(list(texts), verbose=False)["input_ids"] if texts else []


def spell(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Tokenise a part of a text, with no special tokens."""
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def context_length(model: PreTrainedModel) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31


@torch.no_grad()
def greedy(
    model: PreTrainedModel,
    sequences: Sequence[Tokens],
    steps: int,
    finished: Callable[[int, list[int]], bool] = lambda index, tokens: False,
) -> list[list[int]]:
    """Continue each sequence for `steps` tokens, or until `finished(index, tokens)` or the context's end."""
    device, limit = input_device(model), context_length(model)

    def decode(batch: list[int]) -> dict[int, list[int]]:
        chosen: dict[int, list[int]] = {index: [] for index in batch}
        ids, mask = pad_left([sequences[index] for index in batch], device)
        cache = DynamicCache(config=model.config)
        for _ in range(steps):
            logits = padded_logits(model, ids, mask, cache)[:, -1]
            if logits.isnan().any():
                raise FloatingPointError("the model's output is not a number")
            tokens = logits.argmax(-1).to(device)
            going = []
            for row, (index, token) in enumerate(zip(batch, tokens.tolist(), strict=True)):
                chosen[index].append(token)
                if len(sequences[index]) + len(chosen[index]) <= limit and not finished(index, chosen[index]):
                    going.append(row)
            if not going:
                break
            if len(going) < len(batch):
                rows = torch.tensor(going, device=device)
                cache.reorder_cache(rows)
                batch, tokens, mask = [batch[row] for row in going], tokens[rows], mask[rows]
            ids, mask = tokens[:, None], torch.nn.functional.pad(mask, (0, 1), value=1)
        return chosen

    # Each step reads all the weights, so long replies want large batches.
    tokens = min(max(256 * steps, 1024), 8192)
    results: dict[int, list[int]] = {}
    for part in in_batches(
        [len(sequence) for sequence in sequences], decode, device, rows=128, tokens=tokens
    ):
        results.update(part)
    return [results[index] for index in range(len(sequences))]
