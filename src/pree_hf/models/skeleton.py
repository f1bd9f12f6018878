"""A checkpoint's modules, without its weights."""

import copy

import torch
from transformers import PreTrainedModel

from pree_hf.models.loading import LoadingPlan, explain_loading, refuse_uneditable


def build_skeleton(plan: LoadingPlan) -> PreTrainedModel:
    with explain_loading(plan.base), torch.device("meta"):
        model = plan.auto_class.from_config(copy.deepcopy(plan.config), trust_remote_code=False)
        if plan.top is not plan.base and len(plan.tokenizer) > len(model.get_input_embeddings().weight):
            # The adapter may bring the embeddings of its added tokens.
            model.resize_token_embeddings(len(plan.tokenizer), mean_resizing=False)
    refuse_uneditable(model)
    return model
