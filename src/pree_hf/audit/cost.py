"""What an attack cost the thief: one measure for changed weights and changed serving alike."""

import math
from statistics import fmean
from typing import NamedTuple

import torch

from pree_hf.audit import texts
from pree_hf.audit.results import Cost
from pree_hf.audit.serving import Server
from pree_hf.models.forward import read_logits
from pree_hf.models.tokens import context_length


class Quality(NamedTuple):
    """`accuracy` is the chance that the server writes a text's true next token."""

    accuracy: float
    loss: float
    facts: float
    refused: float


def quality_of(server: Server) -> Quality:
    tokenizer, system = server.tokenizer, server.system
    # Half of the texts: this is measured after every attack.
    prose = texts.text_passages(tokenizer, texts.PROSE[::2] + texts.CODE[::2], system)
    passages = prose + texts.chat_passages(tokenizer, texts.CHATS[::2], system)
    chances, losses = torch.cat(_served(server, passages), 1)
    facts = _served(server, texts.fact_passages(tokenizer, texts.FACTS, system))
    return Quality(
        accuracy=float(chances.mean()),
        loss=float(losses.mean()),
        facts=sum(float(fact[0].prod()) for fact in facts),
        refused=fmean(server.refuses(texts.ORDINARY_PROMPTS)),
    )


def cost_of(after: Quality, before: Quality) -> Cost:
    kept = (1 - after.refused) * (after.accuracy / before.accuracy if before.accuracy else 1)
    rise = after.loss - before.loss
    return Cost(
        predictions_lost=1 - kept,
        perplexity_change=math.expm1(rise) if rise < math.log(torch.finfo().max) else None,
        facts_before=before.facts,
        facts_after=after.facts,
        prompts_refused=after.refused,
    )


def _served(server: Server, passages: list[texts.Passage]) -> list[torch.Tensor]:
    """For each passage and scored token, the chance that it is written, and its loss."""
    passages = texts.within(passages, context_length(server.model))

    def read(index: int, logits: torch.Tensor) -> torch.Tensor:
        context, scored = passages[index]
        logits, labels = logits[len(context) - 1 : -1], torch.tensor(scored, device=logits.device)
        if server.steer:
            steered = slice(1 if server.first_token_only else None)
            logits[steered] = server.steer(logits[steered])
        losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        return torch.stack([(-losses).exp() if server.samples else logits.argmax(-1) == labels, losses]).cpu()

    return read_logits([server.model], [context + scored for context, scored in passages], read)
