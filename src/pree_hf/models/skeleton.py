"""A checkpoint's modules and tokenizer, without fetching its weights."""

import torch
from transformers import AutoConfig, PreTrainedModel, PreTrainedTokenizerBase

from pree_hf.models.download import locate
from pree_hf.models.download_plan import ADAPTER_CONFIG, TOKENIZER_FILES
from pree_hf.models.loading import auto_class_for, refuse_uneditable, tokenizer_of


def load_skeleton(name: str, revision: str | None) -> tuple[PreTrainedModel, PreTrainedTokenizerBase] | None:
    """None for an adapter, and for whatever `load_for_editing` refuses before it fetches any weights."""
    try:
        source = locate(name, revision, cached_will_do=True)
        if ADAPTER_CONFIG in source.files:
            return None
        folder = source.fetch({"config.json", *source.files.intersection(TOKENIZER_FILES)})
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            model = auto_class_for(config, name).from_config(config, trust_remote_code=False)
        refuse_uneditable(model)
        return model, tokenizer_of(model)
    except Exception:
        # Loading meets the same fault, and explains it.
        return None
