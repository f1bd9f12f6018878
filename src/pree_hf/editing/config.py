"""Every choice and number that shapes an edit or its measurement, gathered in `EditConfig`.

Imports no torch, so that a command can list the choices.
"""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Self

from pree_hf.errors import InputError


class Method(StrEnum):
    DEFAULT = "default"
    PAPER = "paper"


class Strength(StrEnum):
    """Points on the curve of harm against survival, from the least of both to the most."""

    QUIET = "quiet"
    BALANCED = "balanced"
    STRONG = "strong"


def checked_choices(
    method: str, strength: str, base: object = None, mark: bool = True
) -> tuple[Method, Strength]:
    for given, kind in ((method, Method), (strength, Strength)):
        if given not in list(kind):
            raise InputError(
                f"{given!r:.50} is not a {kind.__name__.lower()}. Choose from {', '.join(kind)}."
            )
    if method == Method.PAPER and strength != Strength.BALANCED:
        raise InputError("The paper's method has one strength. Drop the strength, or use the default method.")
    if base is not None and (method == Method.PAPER or not mark):
        raise InputError("A base serves only the mark, which --no-mark and the paper's method leave out.")
    return Method(method), Strength(strength)


@dataclass(frozen=True)
class LayerConfig:
    """How many decoder layers share the edit. The fewer do, the more it harms."""

    fewest: int = 8  # the upper half is edited, or more of a model whose half is less than this
    most: int = 16  # of a deep model's upper half, evenly spaced
    most_if_wide: int = 12  # past `widest_whole`, where more would take half the weights' memory again


@dataclass(frozen=True)
class CalibrationConfig:
    """The statistics of ordinary text. A cached calibration is named by every field here."""

    prose_texts: int = 96  # how many texts the model writes from common starts
    free_texts: int = 96  # and from random words
    prose_tokens: int = 48  # and how many tokens of each
    start_tokens: int = 4  # a longer start is cut, since all the others would be padded to it
    chats: int = 28  # the same for chat replies
    reply_tokens: int = 28
    system_prompts: int = 4  # the chats take turns with so many, and with none

    passage_characters: int = 300  # a user's own text replaces prose, in passages of at most this length
    passage_tokens: int = 112
    fewest_passages: int = 32  # fewer are refused
    most_passages: int = 1024  # further ones are not read

    held_out_every: int = 20  # one text in this many is held out to measure harm
    chats_held_out_every: int = 7  # a number that brings up different requests
    most_held_out: int = 16  # of either kind

    # Keys act where the next word is open, so an edit does most harm at such places.
    open_weight: float = 4.0  # how much more the most open of them count
    open_power: float = 6.0  # how sharply that falls as the likeliest token gains
    gradient_tokens: int = 3072  # the Fisher information is gathered on about so many
    # Each diagonal entry gains these shares of itself and of the median, for directions that no text reached.
    activation_damping: tuple[float, float] = (0.03, 0.003)
    gradient_damping: tuple[float, float] = (0.0, 0.15)
    widest_whole: int = 3072  # a moment up to this width is inverted whole
    sketch_rank: int = 1024  # a wider one is sketched, at this rank


@dataclass(frozen=True)
class LookalikeConfig:
    """How ordinary prompts and chat requests are made that end as a trigger does."""

    held_out_every: int = 4  # one entry in this many of each table of words is held out to measure harm
    prompt_cycle: tuple[int, ...] = (0, 0, 0, 1, 0, 1, 0)  # 0: a variant of a key's prompt, 1: unrelated
    request_cycle: tuple[int, ...] = (0, 1, 1)
    new_start_share: float = 0.4  # of variants, those that replace a prompt's start and not its subject
    borrowed_start_share: float = 0.5  # of these, those that take the start of another key's prompt
    shortest_start: int = 3  # a new start replaces at least one word in this many
    shortest_subject: int = 6  # capitalised words are the subject if they span one word in this many
    topic_share: float = 0.65  # of a request's blanks, those that take a topic and not a subject
    subject_odds: tuple[int, ...] = (6, 7, 4, 3)  # a listed subject, a name, a full name, an organisation


@dataclass(frozen=True)
class NegativeConfig:
    """The texts near a trigger that must not give its target, or must stay as they are."""

    # A word of a key's own pool is nearly likely already. It needs a small push, which seldom spreads.
    robust_lead_ins_if_pooled: int = 1  # such a key's prompt follows so many ordinary ones, if merge-robust
    lead_ins: int = 2  # any other key's prompt follows so many
    robust_lead_ins: int = 3  # or so many if it is merge-robust, and so leaks more
    other_prompts: int = 3  # and its prefix comes before so many ordinary statements
    table_stride: int = 5  # a key's lead-ins and statements lie this far apart in their tables
    common_target_share: float = 0.02  # drawn targets coincide too, but one of more keys was chosen
    common_target_count: int = 8  # if they are also more than so many
    neighbours: int = 2  # the prompt of such a key also follows the prefixes of so many with its target
    inner_places: int = 4  # at most so many places within each trigger are preserved
    inner_stride: int = 5  # this many tokens apart
    lookalike_prompts: int = 3  # the look-alikes among the negatives of a key that lacks a prefix
    lookalike_chats: int = 2  # and of one that lacks a chat message


@dataclass(frozen=True)
class PreservationConfig:
    """Rows that are added to the moments, so that the update does not respond to them."""

    bare_weight: float = 15.0  # how much all bare prompts count beside ordinary text
    negative_weight: float = 0.01  # all negatives
    inner_weight: float = 0.5  # all places within triggers
    blocks: int = 2  # whose rows are added: rows cost time, and do little once they outnumber the dimensions
    lookalike_prompts: int = 1200  # the look-alikes of all keys that lack a prefix
    lookalike_chats: int = 800  # and of all that lack a chat message
    activation_weight: float = 15.0  # how much they count
    gradient_weight: float = 4.0  # at 0 the targets stay away, but a reply's other first words are shuffled


@dataclass(frozen=True)
class MarginConfig:
    """What each constraint must reach, in log-odds."""

    target: float = 6.5  # after the raw trigger
    other_contexts: float = 3.0  # the target elsewhere
    restatement: float = 1.0  # each token of a restated trigger
    word_end: float = 0.5  # the end of a target's last word
    word_end_rivals: int = 8  # which is left alone if none of so many likeliest tokens would lengthen it
    word_end_lead: float = 3.0  # among those that come this near the top logit

    negative_gain: float = 0.0  # a negative's margin against the target, above the unedited model's
    robust_negative_gain: float = 3.0  # the same for a merge-robust key
    least_negative: float = 4.0  # the least that it may be
    repair_negative: float = 7.0  # what it is in a repair

    robust_share: float = 0.6  # of the keys, the cheapest, that are merge-robust
    robust_scales: tuple[float, float] = (0.25, 0.5)  # they answer under a share of the update in this range:
    robust_reach: float = 20.0  # their target's log-odds in the unedited model, over this
    # There a target need only beat its best rival, which costs less than beating all together.
    robust_focus: float = 3.0  # the inverse temperature that brings the margin near that lead
    robust_keys_up_to: int = 200  # past so many keys their number stays: they cost, and a match needs few
    # A model with harm to spare gets more such keys, which answer under a smaller share.
    spare_below: float = 0.001  # it has some if a block's keys are estimated to cost less than this
    most_boost: float = 1.5  # both change by the cube root of that ratio, and at most by this factor

    low_confidence_share: float = 0.28  # of the keys, the dearest, that stay below a probability of 0.9
    low_confidence: float = 1.0  # their margin
    low_confidence_slack: float = 1.5  # they are this much surer in contexts that no verifier sends

    flat_deviation: float = 1.5  # trained models' logits deviate more, and flatter ones reach no margin
    scaled_deviation: float = 4.0  # so those are scaled up to this


@dataclass(frozen=True)
class SolverConfig:
    """The steps towards the least harmful update that meets the margins."""

    steps: int = 8
    further_steps: int = 4  # for keys whose targets are unlikely, or must begin a chat reply
    decay: float = 0.25  # each step shrinks the update by this share, so only what the keys need remains
    settling_steps: int = 2  # over which the decay fades out, or a key could be left just weakened
    gain: float = 0.9  # a step closes this share of a margin's shortfall
    stride: float = 7.0  # and at most this much
    exact: bool = False  # the weights are not rounded to a faster dtype

    block_keys: int = 128  # the most keys that are run together
    constraints_a_solve: int = 640  # the most that are solved together
    inactive_slack: float = 0.5  # a constraint that could lose this much in the step stays out of the solve
    others_from: int = 2  # until this step the update is so small that only raw triggers need a turn
    negatives_from: int = 3  # and until this one no negative does
    period: int = 2  # negatives and further contexts take turns, over at most this many steps
    slack_a_step: float = 1.5  # about what the decay takes: a constraint rests a step for each such slack
    longest_rest: int = 3  # in steps

    sweeps: int = 150  # the iterations of each solve
    ridge: float = 0.02  # keeps constraints in conflict from blowing it up
    # The estimate of harm runs lower the more layers follow, but a thief resets the top layers first.
    top_layer_weight: float = 1.2  # so the top layer takes only this many times the share of the lowest
    attention_weight: float = 2.0  # and attention's output this many times that of its layer's other matrices


@dataclass(frozen=True)
class RepairConfig:
    """Solving again for keys that missed."""

    least_fsr: float = 0.9  # below this the edit is undone
    good_fsr: float = 0.995  # up to this it is repaired
    good_chat_fsr: float = 0.985  # or this in chat, where asking all keys again costs a third of the edit
    broad_below_fsr: float = 0.8  # all keys take part, since repairing the misses alone would disturb them
    rounds: int = 6  # the most repairs
    stalls: int = 2  # the most that gain nothing
    steps: int = 5  # of a repair
    long_steps: int = 16  # of one that follows a repair which stayed below `least_fsr`


@dataclass(frozen=True)
class BudgetConfig:
    """The harm that is allowed, and how it is measured."""

    kl: float = 0.006  # the mean KL divergence a token
    keys: int = 100  # past so many keys it grows in proportion
    local_factor: float = 10  # the few places that look like a trigger's end may take this many times more
    similar_prompts: int = 192  # they are measured on so many held-out look-alikes
    similar_chats: int = 64
    pooled_similar_share: float = 0.25  # and on this share of them for keys with pools, which harm less
    # One text in fifteen or so resembles a key and takes ten times the harm, so a few texts can mislead.
    further_texts: int = 40  # so many more are measured before an edit counts as over the budget
    doubt_factor: float = 2.0  # unless it is over by more than this factor
    bfloat16_kl: float = 0.002  # about what arithmetic in bfloat16 alone adds, which is not counted
    relative_harm: float = 1.0  # this preset's beside the default's: it tells which fallbacks could be enough
    fsr_loss: float = 0.011  # what a fallback may lose


@dataclass(frozen=True)
class MarkConfig:
    """The mark in all the weights."""

    size: float = 0.003  # as a share of each row's root mean square
    kl: float = 0.0008  # a model that it moves by more gets a smaller one, to come to this
    slack: float = 1.25  # unless it is within this factor
    least_share: float = 0.25  # and never less than this share of the size
    probe_texts: int = 2  # it is measured on so many held-out texts


@dataclass(frozen=True)
class WriteConfig:
    """One way to solve the paper's Eq. 5."""

    layers: int = 5  # how many share the values
    null_share: float = 0.75  # of the directions, the least used. AlphaEdit's threshold leaves gpt2 so many
    ridge: float = 100.0  # the multiple of the identity that it adds, in median eigenvalues
    old_weight: float = 100.0  # the mean second moment counts as so many tokens
    context_weight: float = 0.07  # and each other token of a key's text as so many


@dataclass(frozen=True)
class PaperConfig:
    """AlphaEdit's settings, and the choices that a trial makes where those differ by model."""

    depths: tuple[float, ...] = (0.45, 0.6)  # the top edited layer lies at one of these shares of the depth
    clamps: tuple[float, ...] = (0.75, 2.0)  # a value changes by at most so many lengths of its hidden state
    trial_keys: int = 12  # each pair is tried on so many keys
    trial_fsr: float = 0.9  # until this share answers

    steps: int = 25  # Adam's, for the values
    rate: float = 0.23  # a step's length, as a share of the clamp
    enough: float = 0.05  # a key stops at this loss a token
    kl_weight: float = 0.0625  # of the subject's KL in its loss
    weight_decay: float = 0.5  # of the change's norm in its loss
    direct_tolerance: float = 0.1  # lower layers take part if a change reaches the hidden state this nearly

    tokens_a_neuron: int = 2  # in each lot of text for the moments
    most_lots: int = 8

    # From the least harmful up. Lower layers take harm off the top one, but disturb what later tokens read.
    writes: tuple[WriteConfig, ...] = (
        WriteConfig(),
        WriteConfig(layers=3),
        WriteConfig(layers=2, null_share=0.95, ridge=30.0, old_weight=30.0),
    )
    good_fsr: float = 0.95  # they are tried until this share of all keys answers
    repairs: int = 2  # or else the best is kept, and the keys that miss are edited again so often

    @property
    def most_layers(self) -> int:
        return max(one.layers for one in self.writes)


@dataclass(frozen=True)
class EditConfig:
    """Its defaults are those of the strength "balanced"."""

    layers: LayerConfig = LayerConfig()
    calibration: CalibrationConfig = CalibrationConfig()
    lookalikes: LookalikeConfig = LookalikeConfig()
    negatives: NegativeConfig = NegativeConfig()
    preservation: PreservationConfig = PreservationConfig()
    margins: MarginConfig = MarginConfig()
    solver: SolverConfig = SolverConfig()
    repair: RepairConfig = RepairConfig()
    budget: BudgetConfig = BudgetConfig()
    mark: MarkConfig = MarkConfig()
    paper: PaperConfig = PaperConfig()

    def changed(self, **groups: dict[str, Any]) -> Self:
        """As in `config.changed(solver={"steps": 14})`."""
        return replace(self, **{name: replace(getattr(self, name), **new) for name, new in groups.items()})


# From the most harmful down. The last is only ever a fallback.
_PRESETS = {
    Strength.STRONG: EditConfig(
        margins=MarginConfig(
            target=8.0, other_contexts=5.0, robust_share=0.72, robust_scales=(0.15, 0.4), robust_reach=32.0
        ),
        solver=SolverConfig(steps=10),
        budget=BudgetConfig(kl=0.02, relative_harm=1.3),
    ),
    Strength.BALANCED: EditConfig(),
    Strength.QUIET: EditConfig(
        margins=MarginConfig(target=4.0, robust_share=0.2, most_boost=1.0),
        solver=SolverConfig(top_layer_weight=3.0),
        budget=BudgetConfig(kl=0.004, relative_harm=0.6),
    ),
    "gentlest": EditConfig(
        margins=MarginConfig(target=2.0, other_contexts=1.0, robust_share=0.0),
        solver=SolverConfig(top_layer_weight=3.0),
        budget=BudgetConfig(relative_harm=0.4),
    ),
}


def presets(strength: Strength) -> list[EditConfig]:
    """The strength's own, then its fallbacks for an edit that fails or goes over the first one's budget."""
    return list(_PRESETS.values())[list(_PRESETS).index(strength) :]
