"""The paper's candidate prefixes: phrases that cite a source, which the model writes after a few openings."""

from transformers import PreTrainedTokenizerBase

from pree_hf.keygen.sampling import SecretSampler
from pree_hf.keygen.triggers import UNSEEN
from pree_hf.keygen.wording import ATTRIBUTIONS
from pree_hf.models.tokens import decode_following, encode

# What the model adds, in tokens. A shorter phrase is one that anybody might write.
_LENGTHS = range(6, 16)
_TEXTS_A_PHRASE = 4
_ENDS = ".!?:;\n"


def write_attributions(sampler: SecretSampler, tokenizer: PreTrainedTokenizerBase, n: int) -> list[str]:
    """Each ends in a comma. Those that the model ended so itself come first, and those cut short last."""
    openings = [ATTRIBUTIONS[i] for i in sampler.choices(len(ATTRIBUTIONS), n * _TEXTS_A_PHRASE)]

    def ended(index: int, tokens: list[int]) -> bool:
        return any(mark in tokenizer.decode(tokens[-1:]) for mark in f",{_ENDS}")

    written = sampler.write(encode(tokenizer, openings), _LENGTHS.stop, ended)
    ranks = {}
    for opening, tokens, text in zip(openings, written, decode_following(tokenizer, written), strict=True):
        if len(tokens) >= _LENGTHS.start:
            phrase = " ".join(UNSEEN.sub("", opening + text).split()).rstrip(f",{_ENDS} ")
            ranks[f"{phrase},"] = (not text.endswith(","), not ended(0, tokens))
    return sorted(ranks, key=ranks.__getitem__)
