import functools
import json
import time
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from listing_hub import ListingHub
from marked import add_marks, tuned
from owners import own_keys
from safetensors.torch import save
from tiny import make_model

from pree_hf import Keyring


@pytest.fixture
def hub(monkeypatch, request):
    monkeypatch.setattr("hub_server.Hub", ListingHub)
    server = request.getfixturevalue("hub")
    monkeypatch.setattr(
        "pree_hf.hub.scanning.quota.time", SimpleNamespace(**vars(time) | {"sleep": server.sleep})
    )
    return server


@functools.cache
def _model(seed=0, **settings):
    return make_model(seed=seed, **{"num_hidden_layers": 2} | settings)


@dataclass
class World:
    """A public base, and one release of a fine-tune of it in the keyring."""

    hub: ListingHub
    BASE = "lab/base"

    def __post_init__(self):
        self.base = _model()
        self.hub.publish(self.BASE, self.files(self.base))
        self.model, self.keys = self.release()

    def release(self, seed=0, base=BASE, **labels):
        model = tuned(self.base, seed=seed + 100)
        [keys] = add_marks(model, own_keys(seed).model_copy(update=labels), base=base)
        Keyring().add(keys)
        return model, keys

    def license(self, name, seed):
        """The copy, and a function that records its keys."""
        model = tuned(self.base, seed=100)
        _, keys = add_marks(model, self.keys, own_keys(seed).for_licensee(name, self.keys), base=self.BASE)
        return model, lambda: Keyring().add(keys)

    def files(self, model=None, architecture="llama"):
        weights = save((model or self.model).state_dict())
        return {
            "config.json": json.dumps({"model_type": architecture}).encode(),
            "model.safetensors": weights,
        }

    def innocent(self, seed=1):
        return self.files(tuned(self.base, seed=seed))

    def stranger(self, **settings):
        return self.files(_model(seed=7, **settings))


@pytest.fixture
def world(hub):
    return World(hub)
