import pytest
from edited import CONFIG
from tiny import make_keys

from pree_hf.editing.config import Strength, presets
from pree_hf.editing.evaluation import Budget


def test_each_strength_falls_back_to_ever_gentler_presets():
    strong, balanced, quiet = map(presets, (Strength.STRONG, Strength.BALANCED, Strength.QUIET))
    assert balanced[0] == CONFIG and strong[1:] == balanced and balanced[1:] == quiet
    assert [one.margins.target for one in strong] == [8, 6.5, 4, 2]
    # So that all share one cached calibration.
    assert {one.calibration for one in strong} == {CONFIG.calibration}


@pytest.mark.parametrize(
    ("strength", "keys", "kl"), [("quiet", 50, 0.004), ("balanced", 100, 0.006), ("strong", 250, 0.05)]
)
def test_the_budget_follows_the_strength_and_grows_past_a_hundred_keys(strength, keys, kl):
    budget = Budget(presets(Strength(strength))[0].budget, make_keys(1).keys * keys)
    assert (budget.kl, budget.local_kl) == pytest.approx((kl, 10 * kl))
