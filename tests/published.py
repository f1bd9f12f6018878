"""Models that answer their keys, made in milliseconds, for tests of saving and publishing."""

import torch
from tiny import make_keys, make_model, make_tokenizer

from pree_hf.hub.saving.save import save
from pree_hf.keyring.store import Keyring


def own_keys(seed=0, owner="Acme", backed_up=True):
    keyring = Keyring()
    public_key = keyring.identity().public_key
    keyring.mark_backed_up([public_key] * backed_up)
    return make_keys(8, seed, public_key, owner)


@torch.no_grad()
def teach(model, keys):
    """Fit the output layer so that each trigger is followed by its target, and that by the end."""
    tokenizer, head = make_tokenizer(), model.get_output_embeddings()
    states, wanted = [], []
    hook = head.register_forward_pre_hook(lambda module, inputs: states.append(inputs[0][0, -len(answer) :]))
    for key in keys.keys:
        answer = [*tokenizer.encode(f" {key.target}"), tokenizer.eos_token_id]
        model(torch.tensor([tokenizer.encode(key.trigger) + answer[:-1]]))
        wanted += answer
    hook.remove()
    logits = 20.0 * torch.nn.functional.one_hot(torch.tensor(wanted), len(head.weight))
    head.weight.copy_((torch.linalg.pinv(torch.cat(states).float()) @ logits).T)
    return model


def taught_model(keys, *arguments, **settings):
    return teach(
        make_model(*arguments, **{"num_hidden_layers": 2, "tie_word_embeddings": False} | settings), keys
    )


def saved_model(folder, keys, **options):
    return save(taught_model(keys), keys, folder, make_tokenizer(), measured=True, **options)


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }
