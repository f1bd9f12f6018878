"""The passes of an editor that optimises one key at a time, as ROME, MEMIT, AlphaEdit and PREE do.

It only does their forward and backward passes. Their moments, projections and solves would come on top.
"""

import time
from contextlib import nullcontext

import torch
from transformers import PreTrainedModel

from pree_hf.editing.config import LayerConfig
from pree_hf.editing.default_method import upper_layers
from pree_hf.models.layers import find_decoder
from pree_hf.models.precision import attention_for_backward, faster_dtype

STEPS, PROMPTS, TOKENS = 25, 7, 24
DEPTH = 8 / 30


def seconds_for_each_key(model: PreTrainedModel, keys: int, tuned: bool) -> list[float]:
    """Time this many keys, after one that warms the kernels up.

    `tuned` lends the baseline the editor's choice of attention kernel, in place of the default one.
    """
    decoder = find_decoder(model.requires_grad_(False), layers=lambda n: upper_layers(n, LayerConfig()))
    layer = decoder.layers[round(len(decoder.layers) * DEPTH)]
    config, device = model.config.get_text_config(), decoder.device

    def edit_one_key(steps: int) -> float:
        started = time.perf_counter()
        ids = torch.randint(config.vocab_size, (PROMPTS, TOKENS), device=device)
        vector = torch.zeros(config.hidden_size, device=device, requires_grad=True)
        optimizer = torch.optim.Adam([vector], lr=0.1)
        with layer.register_forward_hook(lambda module, inputs, output: output + vector.to(output.dtype)):
            for _ in range(steps):
                # Logits at the last token alone, which is less than the published editors compute.
                logits = model(input_ids=ids, use_cache=False, logits_to_keep=1).logits[:, -1]
                loss = torch.nn.functional.cross_entropy(logits.float(), ids[:, 0])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                loss.item()
        return time.perf_counter() - started

    model.to(faster_dtype(device, model.dtype)).eval()
    # Given a strided slice, torch would copy the head's matrix once for every row.
    model.get_output_embeddings().register_forward_pre_hook(lambda module, inputs: inputs[0].contiguous())
    with attention_for_backward(device) if tuned else nullcontext():
        edit_one_key(5)
        return [edit_one_key(STEPS) for _ in range(keys)]
