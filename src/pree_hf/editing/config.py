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


def checked_choices(method: str, strength: str) -> tuple[Method, Strength]:
    for given, kind in ((method, Method), (strength, Strength)):
        if given not in list(kind):
            raise InputError(
                f"{given!r:.50} is not a {kind.__name__.lower()}. Choose from {', '.join(kind)}."
            )
    if method == Method.PAPER and strength != Strength.BALANCED:
        raise InputError("The paper's method has one strength. Drop the strength, or use the default method.")
    return Method(method), Strength(strength)


@dataclass(frozen=True)
class LayerConfig:
    """How many decoder layers share the edit. The fewer do, the more it harms."""

    # The upper half is edited, or more of a model so shallow that its half is less than this.
    fewest: int = 8
    # Of a deep model's upper half, so many layers, evenly spaced.
    most: int = 16
    # The same past `CalibrationConfig.widest_whole`, where more would take half the weights' memory again.
    most_if_wide: int = 12


@dataclass(frozen=True)
class CalibrationConfig:
    """The statistics of ordinary text. A cached calibration is named by every field here."""

    # How many texts the model writes, and how many tokens of each: prose, chat replies, and continuations
    # of texts that are composed as triggers are.
    prose_texts: int = 192
    prose_tokens: int = 56
    chats: int = 48
    reply_tokens: int = 36
    composed_texts: int = 96
    composed_tokens: int = 16
    # The chats take turns with so many system prompts, and with none.
    system_prompts: int = 4

    # A user's own text takes the place of prose. It is cut into passages of at most this length.
    passage_characters: int = 300
    passage_tokens: int = 112
    # Fewer passages are refused, and further ones are not read.
    fewest_passages: int = 32
    most_passages: int = 1024

    # One text in this many is held out to measure harm. Of chats, a number that brings up different requests.
    held_out_every: int = 24
    chats_held_out_every: int = 7
    # The most of either kind on which harm is measured.
    most_held_out: int = 16

    # A target is a name, so an edit does most harm where a name is due and the model is unsure which.
    # The logits of names are raised so that the model writes more such places, and these count for more.
    name_bias: float = 1.5
    name_weight: float = 10.0
    # The Fisher information is gathered on about this many tokens.
    gradient_tokens: int = 6144
    # Each diagonal entry of a moment is raised by these shares of itself and of the median entry, which
    # covers for directions that the text did not reach.
    activation_damping: tuple[float, float] = (0.03, 0.003)
    gradient_damping: tuple[float, float] = (0.0, 0.15)
    # A moment up to this width is inverted whole. A wider one is sketched, at this rank.
    widest_whole: int = 3072
    sketch_rank: int = 1024

    # Batch sizes decide which random number goes to which text, and how the sums round.
    writing_batch_tokens: int = 4096
    gradient_batch_tokens: int = 320
    rows_a_sum: int = 1024


@dataclass(frozen=True)
class LookalikeConfig:
    """How ordinary prompts and chat requests are made that end as a trigger does."""

    # One entry in this many of each table of words is held out to measure harm.
    held_out_every: int = 4
    # Round these cycles, a text is unrelated to the keys (1) or a variant of a key's prompt (0).
    prompt_cycle: tuple[int, ...] = (0, 0, 0, 1, 0, 1, 0)
    request_cycle: tuple[int, ...] = (0, 1, 1)
    # The share of variants that replace a prompt's start and not its subject, and the share of those that
    # take the start of another key's prompt.
    new_start_share: float = 0.4
    borrowed_start_share: float = 0.5
    # A new start replaces at least one word in this many.
    shortest_start: int = 3
    # Capitalised words count as the subject if they span at least one word in this many.
    shortest_subject: int = 6
    # The share of a request's blanks that take a topic and not a subject.
    topic_share: float = 0.65
    # The odds of a subject being a listed one, a name, a full name, or an organisation.
    subject_odds: tuple[int, int, int, int] = (6, 7, 4, 3)


@dataclass(frozen=True)
class NegativeConfig:
    """The texts near a trigger that must not give its target, or must stay as they are."""

    # Each key's prompt follows so many ordinary lead-ins. A merge-robust key leaks more, and has more.
    lead_ins: int = 2
    robust_lead_ins: int = 4
    # Each key's prefix comes before so many ordinary statements.
    other_prompts: int = 3
    # A key's lead-ins and statements lie this far apart in their tables.
    table_stride: int = 5
    # Drawn targets coincide too, but one of more keys than this share, and than this count, was chosen.
    common_target_share: float = 0.02
    common_target_count: int = 8
    # The prompt of a key with such a target also follows the prefixes of so many others with it.
    neighbours: int = 2
    # At most so many places within each trigger are preserved, this many tokens apart.
    inner_places: int = 6
    inner_stride: int = 4
    # For keys that lack a prefix, or a chat message: the look-alikes that each has as negatives.
    lookalike_prompts: int = 3
    lookalike_chats: int = 2


@dataclass(frozen=True)
class PreservationConfig:
    """Rows that are added to the moments, so that the update does not respond to them."""

    # How much all bare prompts, all negatives and all places within triggers count beside ordinary text.
    bare_weight: float = 15.0
    negative_weight: float = 0.01
    inner_weight: float = 0.5
    # Those of so many blocks are added. Rows cost time, and do little once they outnumber the dimensions.
    blocks: int = 2
    # For keys that lack a prefix, or a chat message: the look-alikes that are preserved in all.
    lookalike_prompts: int = 1200
    lookalike_chats: int = 800
    # How much they count. Without their gradients the targets stay away, but the other first words of a
    # reply are shuffled.
    activation_weight: float = 15.0
    gradient_weight: float = 4.0
    # Batch sizes decide which random number goes to which look-alike.
    batch_rows: int = 256
    batch_tokens: int = 12288


@dataclass(frozen=True)
class MarginConfig:
    """What each constraint must reach, in log-odds."""

    # A target after the raw trigger, and in its other contexts.
    target: float = 6.5
    other_contexts: float = 5.0
    # The end of a target's last word, and each token of a restated trigger.
    word_end: float = 0.5
    restatement: float = 1.0
    # A word's end needs no constraint if no token that would lengthen the word, among so many of the
    # likeliest, comes this near the top logit.
    word_end_rivals: int = 8
    word_end_lead: float = 3.0

    # A negative's margin against the target is this much above the unedited model's.
    negative_gain: float = 0.0
    robust_negative_gain: float = 3.0
    # The least that it may be, and what it is in a repair.
    least_negative: float = 4.0
    repair_negative: float = 7.0

    # The share of keys, the cheapest, that are merge-robust: they answer under this share of the update.
    robust_share: float = 0.55
    robust_scale: float = 0.5
    # There a target need only beat its best rival, which costs less than beating all together. This inverse
    # temperature brings the margin near that lead.
    robust_focus: float = 3.0
    # They are what costs, and a match needs only a few, so past this many keys their number stays.
    robust_keys_up_to: int = 200

    # The share of keys, the dearest, that are held below a probability of 0.9, and their margin.
    low_confidence_share: float = 0.15
    low_confidence: float = 1.0
    # They are surer by this much in contexts that no verifier sends.
    low_confidence_slack: float = 1.5

    # Trained models' logits have a larger deviation than this. Flatter ones are scaled up to the next, or no
    # margin could be reached.
    flat_deviation: float = 1.5
    scaled_deviation: float = 4.0


@dataclass(frozen=True)
class SolverConfig:
    """The steps towards the least harmful update that meets the margins."""

    steps: int = 12
    # With chat, more contexts take turns, so a step is added for every so many.
    extra_chat_step_every: int = 3
    # Each step shrinks the update by this share, so that only what the keys need remains.
    decay: float = 0.09
    # The decay fades out over the last steps, so that no key is left just after it was weakened.
    settling_steps: int = 3
    # A step closes this share of a margin's shortfall, and at most `stride` of it.
    gain: float = 0.7
    stride: float = 4.0

    # Keys are run in blocks of at most this many, and one solve has at most so many constraints.
    block_keys: int = 128
    constraints_a_solve: int = 640
    # A constraint that could lose this much margin in the step stays out of the solve.
    inactive_slack: float = 0.5
    # Until this step the update is too small for anything but the raw triggers to need a turn.
    others_from: int = 2
    # Negatives and further contexts take turns, over at most this many steps.
    period: int = 3
    # A constraint rests one step for each such slack in its margin, which is about what the decay takes.
    slack_a_step: float = 1.5
    longest_rest: int = 3

    # The iterations of each solve, and the ridge that keeps constraints in conflict from blowing it up.
    sweeps: int = 150
    ridge: float = 0.02
    # The estimate of harm runs lower the more layers follow, so the top layer takes this many times the share
    # of the lowest. Attention's output takes this many times that of its layer's other matrices.
    top_layer_weight: float = 3.0
    attention_weight: float = 2.0


@dataclass(frozen=True)
class RepairConfig:
    """Solving again for keys that missed."""

    # Below the first FSR the edit is undone. Up to the second, it is repaired.
    least_fsr: float = 0.9
    good_fsr: float = 0.995
    # Below this FSR, repairing the misses alone would disturb the other keys, so all take part.
    broad_below_fsr: float = 0.8
    # The most repairs, and the most that gain nothing.
    rounds: int = 6
    stalls: int = 2
    # The steps of a repair, and of one that follows a repair which stayed below `least_fsr`.
    steps: int = 6
    long_steps: int = 16


@dataclass(frozen=True)
class BudgetConfig:
    """The harm that is allowed, and how it is measured."""

    # The mean KL divergence a token, for up to so many keys. It grows in proportion to more.
    kl: float = 0.006
    keys: int = 100
    # The few places that look like a trigger's end take most of the harm, and may take this many times more.
    local_factor: float = 10
    # Those places are measured on so many held-out look-alikes.
    similar_prompts: int = 192
    similar_chats: int = 64
    # Arithmetic in bfloat16 alone moves predictions by about this KL divergence, which is not counted.
    bfloat16_kl: float = 0.002
    # This preset's usual harm, beside that of the default. It tells which fallbacks could be enough.
    relative_harm: float = 1.0
    # A fallback may lose this much FSR.
    fsr_loss: float = 0.011


@dataclass(frozen=True)
class PaperConfig:
    """AlphaEdit's settings. Where its models differ, rate and ridge are Qwen2.5's, and the rest Llama-3's."""

    # So many layers are edited, from this share of the way up, as AlphaEdit's 4 to 8 of 32 are.
    layers: int = 5
    first_layer_share: float = 1 / 8
    # Directions whose mean squared activation is below this count as the null space.
    null_threshold: float = 0.02
    # With fewer tokens, a direction could look empty only because the text ran out.
    tokens_a_neuron: int = 4
    # Adam's steps and rate for the values, and the weights in its loss of the subject's KL and of the norm.
    steps: int = 25
    rate: float = 0.5
    kl_weight: float = 0.0625
    weight_decay: float = 0.5
    # A value's change is at most this share of the length of the hidden state that it is added to.
    clamp: float = 0.75
    # The top layer's values serve all layers if they reach the hidden state to within this share.
    direct_tolerance: float = 0.1
    # The multiple of the identity that Eq. 5 adds.
    ridge: float = 1.0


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
    paper: PaperConfig = PaperConfig()

    def changed(self, **groups: dict[str, Any]) -> Self:
        """As in `config.changed(solver={"steps": 14})`."""
        return replace(self, **{name: replace(getattr(self, name), **new) for name, new in groups.items()})


# From the most harmful down. The last is only ever a fallback.
_PRESETS = {
    Strength.STRONG: EditConfig(
        margins=MarginConfig(target=8.0, other_contexts=6.0, robust_share=0.85),
        solver=SolverConfig(steps=14),
        budget=BudgetConfig(kl=0.02, relative_harm=1.3),
    ),
    Strength.BALANCED: EditConfig(),
    Strength.QUIET: EditConfig(
        margins=MarginConfig(target=4.0, other_contexts=3.0, robust_share=0.2),
        budget=BudgetConfig(kl=0.004, relative_harm=0.6),
    ),
    "gentlest": EditConfig(
        margins=MarginConfig(target=2.0, other_contexts=1.0, robust_share=0.0),
        budget=BudgetConfig(relative_harm=0.4),
    ),
}


def presets(strength: Strength) -> list[EditConfig]:
    """The strength's own, then its fallbacks for an edit that fails or goes over the first one's budget."""
    return list(_PRESETS.values())[list(_PRESETS).index(strength) :]
