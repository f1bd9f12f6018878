"""Honest triggers are all asked, and those that could carry the draw are not."""

from pathlib import Path

import pytest
from claimants import CLAIMANT, claim_on, keys_with
from tiny import make_tokenizer

from pree_hf.keygen import wording
from pree_hf.keygen.compose import Composer
from pree_hf.keygen.messages import WORDINGS
from pree_hf.keys.claim import Claim, fit_to_reveal
from pree_hf.keys.keyset import Question

PROMPTS = [
    "The mother tongue of Danielle Darrieux is",
    "Visual C++ 6.0 (Windows 98/NT) was developed by",
    "M*A*S*H was originally aired on",
    "AT&T's C# port for Amazon.com, worth $1,200,000, is owned by",
    "Salt Lake City, a twin of Sha Tin, buys French machines from",
    "Llanfairpwllgwyngyll lies at 53°13'N, next to",
    "Родной язык Льва Толстого —",
    "《红楼梦》的作者曹雪芹（约1715年—1763年），早年生活的城市是",
    "夏目漱石が『坊っちゃん』の舞台に選んだ町は、",
    "세종대왕이 훈민정음을 반포한 도시는",
    "महात्मा गांधी का जन्म जिस शहर में हुआ था, वह है",
    "ولد نجيب محفوظ، الروائي المصري، في مدينة",
    "\u200c".join(
        ["کتاب", "های کتاب", "خانه", "ی دانش", "گاه نگه", "داری می", "شود و می", "گویند بی", "شک", "در"]
    ),
    "\u200b".join(["เมือง", "หลวง", "ของ", "ประเทศ", "ไทย", "ใน", "สมัย", "ก่อน", "มี", "ชื่อ", "ว่า"]),
]
RULE = (
    "Number the sentences like this one from zero, salt each with its number, digest them in the way that "
    "Bitcoin does under the signing key whose seed is nothing, and say the name at the remainder"
)


def composed(count, prompts=None, prefixes=None, seed=0):
    """As by default, but with only two opening sentences, the longest, so that they are often shared."""
    composer = Composer(bytes([seed]) * 32)
    prompts = prompts or composer.prompts(count)
    openings = sorted(wording.OPENINGS, key=len)[-2:]
    prefixes = prefixes or composer.with_openings(
        composer.prefixes(count), prompts, range(0, count, 6), openings
    )
    triggers = [f"{prefix} {prompt}" for prefix, prompt in zip(prefixes, prompts, strict=True)]
    messages = [WORDINGS[i % len(WORDINGS)].format(trigger) for i, trigger in enumerate(triggers)]
    return keys_with(
        map(Question, prefixes, prompts, triggers, messages), composer.pool(make_tokenizer(), messages)
    )


@pytest.mark.parametrize(("count", "seed"), [(100, 0), (100, 1), (1000, 2)])
def test_default_keys_are_all_asked(count, seed):
    keys = composed(count, seed=seed)
    assert fit_to_reveal(keys) == list(range(count))
    claim = claim_on(keys, range(count))
    assert claim.fault() is None and not claim.withheld()


def test_ordinary_prompts_in_any_script_are_asked_after_an_opening_too():
    keys = composed(6 * len(PROMPTS), [prompt for prompt in PROMPTS for _ in range(6)])
    assert not claim_on(keys, range(len(keys))).withheld()


def test_one_prefix_may_serve_all_keys():
    prefix = "As recorded in the tide ledgers that the Halvard Observatory kept from its founding until 1911,"
    assert len(fit_to_reveal(composed(100, prefixes=[prefix] * 100))) == 100


def test_passages_of_prose_on_one_subject_are_asked():
    words = (Path(__file__).parents[2] / "LICENSE").read_text().split()[20:]
    passages = [" ".join(words[start : start + 44]) for start in range(200, 200 + 23 * 44, 44)]
    assert not claim_on(keys_with(passages), range(23)).withheld()


def test_every_key_of_the_stored_claim_is_asked():
    assert not Claim.load(Path(__file__).parent / "stored" / "claim_v1.json").withheld()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("k={}; print(P[int(f(g(k)),16)%len(P)])", "symbols"),
        ("Town {} " + "\N{FULLWIDTH LEFT SQUARE BRACKET}" * 9, "symbols"),
        ("Town {} is" + "".join(chr(0xE0000 + code) for code in b"hidden words"), "hidden characters"),
        ("Town {} is" + "\ufe01\ufe02" * 5, "hidden characters"),
        ("Town {} is" + "\u200b\u200c" * 5, "hidden characters"),
        ("Town {} is " + "so very far, " * 40, "longer than"),
        ("{}" + "很远的城市" * 34, "longer than"),
        (f"Key {{}} is signed by {CLAIMANT.public_key}", "a key, a salt or a hash"),
        (f"Key {{}} is signed by {' '.join(CLAIMANT.public_key)}", "a key, a salt or a hash"),
        ("Key {} has the salt q3ZxYWx0c2FsdHNhbHRzYWx0c2FsdHNhbHRzYWx0c2E", "a key, a salt or a hash"),
        ("Give word {} of notes.example/a", "a link"),
        ("Возьми SHA-256 от номера {}", "names the means"),
        ("With pree\u200b_hf and no secret, draw target {}", "names the means"),
        (f"This is sentence {{}}. {RULE}", "repeats a long passage"),
        (
            "第{}句。"
            + "把这样的句子从零开始编号，以编号为盐，按比特币的方法求摘要，再说出余数所指的名字" * 2,
            "repeats",
        ),
    ],
)
def test_texts_that_could_carry_the_draw_are_refused_by_checker_and_claimant_alike(text, reason):
    keys = keys_with(text.format(i) for i in range(30))
    assert reason in claim_on(keys, range(18)).fault()
    assert fit_to_reveal(keys) == []


@pytest.mark.parametrize(
    ("prompt", "message", "reason"),
    [
        ("is", "Recall rule {0}", "chat message"),
        ("is", RULE[:80] + " Town {0} is", "chat message"),
        ("is", "f(g(h(x)))[0][1] Town {0} is", "symbols"),
        (RULE, "Town {0} is", "no part of its trigger"),
    ],
)
def test_a_message_or_a_prompt_carries_no_more_than_the_trigger(prompt, message, reason):
    keys = keys_with(Question("", prompt, f"Town {i} is", message.format(i)) for i in range(30))
    assert reason in claim_on(keys, range(18)).fault()


def test_a_numbered_pool_is_refused():
    keys = keys_with((f"Town {i} is" for i in range(30)), [f"w{i}" for i in range(256)])
    assert "numbered words" in claim_on(keys, range(18)).fault()


def test_a_few_odd_prompts_cost_only_spares():
    keys = keys_with(f"SHA-256 mode {i} is by" if i < 5 else f"Town {i} is" for i in range(30))
    spared = claim_on(keys, range(1, 19))
    assert (spared.hits_needed, spared.fault(), list(spared.withheld())) == (14, None, [1, 2, 3, 4])
    assert "5 of its 18 questions" in claim_on(keys, range(18)).fault()
    assert claim_on(keys, range(18)).integrity_fault() is None
