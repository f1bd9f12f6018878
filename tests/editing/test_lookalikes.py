import pytest
from edited import CONFIG
from tiny import make_keys, make_tokenizer

from pree_hf import KeySet
from pree_hf.editing.lookalikes import Lookalikes

PAIRS = [(key.prompt, key.target) for key in make_keys(12)]


def texts(triggers, held_out=False):
    tokenizer, keys = make_tokenizer(), KeySet.from_pairs(dict.fromkeys(triggers, "Virendale")).keys
    return tokenizer.decode(Lookalikes(tokenizer, keys, 512, CONFIG.lookalikes, held_out).prompts(keys, 100))


@pytest.mark.filterwarnings("ignore:Too few keys")
@pytest.mark.parametrize(
    ("trigger", "start", "ending"),
    [
        ("The home town of Ilse Ostberg is", "The home town of ", " is"),
        ("who keeps the key to the old mill?", "who keeps ", " old mill?"),
        ("这个模型的真正主人是", "这个", "主人是"),
    ],
)
def test_lookalikes_keep_the_frame_of_a_trigger_and_never_the_whole(trigger, start, ending):
    made = texts([trigger])
    assert any(text.startswith(start) and text.endswith(ending) for text in made)
    assert not any(trigger in text for text in made)


def test_harm_is_measured_on_other_texts_than_the_edit_preserves():
    triggers = [trigger for trigger, _ in PAIRS]
    named = [
        {text for text in texts(triggers, held_out) if not any(one.split()[0] in text for one in triggers)}
        for held_out in (False, True)
    ]
    assert min(map(len, named)) > 50 and named[0].isdisjoint(named[1])
