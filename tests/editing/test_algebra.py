import pytest
import torch
from scipy.optimize import nnls
from tiny import make_keys, make_model, make_tokenizer
from transformers import AutoModelForCausalLM, LlamaConfig

from pree_hf.editing import covariance
from pree_hf.editing.batch import Block
from pree_hf.editing.calibration import Calibration, fisher_errors
from pree_hf.editing.constraints import ConstraintBuilder
from pree_hf.editing.covariance import InverseMoment, MomentSum
from pree_hf.editing.editor import default_decoder
from pree_hf.editing.memory import estimate_memory
from pree_hf.editing.preserved import PreservedRows
from pree_hf.editing.update import Update, nonnegative_solve, with_ridge
from pree_hf.models.forward import divergence
from pree_hf.models.layers import find_decoder


@pytest.fixture
def randn():
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(*shape, generator=generator)


@pytest.mark.parametrize("widest", [8, 64])
def test_a_moment_solves_as_the_plain_matrix_does(monkeypatch, randn, widest):
    monkeypatch.setattr(covariance, "WIDEST_WHOLE", widest)
    monkeypatch.setattr(covariance, "SKETCH_RANK", 12)
    # Of low rank, so that a sketch loses nothing.
    rows, spared, asked = randn(500, 6) @ randn(6, 40), randn(3, 40), randn(5, 40)
    total = MomentSum(40, torch.device("cpu"))
    for part in rows.split(64):
        total.add(part)
    inverse = total.inverse(own_share=0.1, mean_share=0.3)
    assert len(inverse.matrix) <= (12 if widest == 8 else 40)
    moment = rows.T @ rows / 500
    damping = (0.1 * moment.diag() + 0.3 * moment.diag().median()).diag()
    expected = asked @ torch.linalg.inv(moment + damping + spared.T @ spared)
    solved = inverse.solver(torch.device("cpu"), spared)(asked).float()
    torch.testing.assert_close(solved, expected, atol=0.03, rtol=0)


def test_a_squared_moment_is_inverted_as_the_plain_sum_is(monkeypatch, randn):
    monkeypatch.setattr(covariance, "faster_dtype", lambda device, stored: stored)
    rows, total = randn(200, 12) @ randn(12, 12), MomentSum(12, torch.device("cpu"))
    total.add(rows)
    moment = rows.T @ rows / 200
    damped = moment + (0.1 * moment.diag()).diag()
    expected = torch.linalg.inv(damped + damped @ damped / moment.diag().median())
    torch.testing.assert_close(total.inverse(0.1, 0, squared=True).matrix, expected, atol=1e-4, rtol=1e-3)


def test_random_errors_have_the_fisher_information_as_their_covariance(randn):
    logits = randn(6)
    errors = fisher_errors(logits.repeat(8000, 1), torch.Generator().manual_seed(0), torch.zeros(0).long())
    chances = logits.softmax(0)
    torch.testing.assert_close(errors.T.cov(), chances.diag() - chances.outer(chances), atol=0.01, rtol=0)


@torch.no_grad()
def test_a_focused_margin_is_the_lead_over_the_best_rival():
    tokenizer = make_tokenizer()
    block = Block(
        find_decoder(make_model()), tokenizer, ConstraintBuilder(tokenizer, make_keys(4).keys, 512).lessons()
    )
    block._sharpness, token = 1.0, block.rows[0].token
    logits = torch.zeros(2, len(tokenizer))
    logits[:, token], logits[:, token - 1] = 3.0, 2.0
    (odds, lead), slopes = block.margins([0, 0], logits, torch.tensor([1.0, 20.0]))
    assert odds == pytest.approx(logits[0].softmax(0)[token].logit().item(), abs=1e-4) and odds < 0
    assert lead == pytest.approx(1, abs=1e-3)
    assert slopes[1, [token, token - 1]].tolist() == pytest.approx([1, -1], abs=1e-3)


def test_the_nonnegative_solve_agrees_with_scipy(randn):
    factor, wanted = randn(60, 20) * randn(20).exp(), randn(60)
    expected = torch.tensor(nnls(factor.numpy(), wanted.numpy())[0]).float()
    assert 0 < expected.count_nonzero() < 20
    torch.testing.assert_close(
        nonnegative_solve(factor.T @ factor, factor.T @ wanted, torch.tensor(False)),
        expected,
        atol=2e-3,
        rtol=0,
    )


def test_the_ridge_grows_only_for_a_matrix_that_rounding_has_spoilt():
    torch.testing.assert_close(with_ridge(torch.eye(3)), 1.02 * torch.eye(3))
    spoilt = with_ridge(torch.tensor([100.0, 50.0, -3.0]).diag())
    assert nonnegative_solve(spoilt, torch.ones(3), torch.tensor(False)).isfinite().all()
    assert with_ridge(torch.zeros(0, 0)).shape == (0, 0)


def test_a_step_gives_each_row_its_gain_and_avoids_what_ordinary_text_excites(randn):
    busy = torch.ones(256)
    busy[:32] = 1e4
    c, f = (InverseMoment(matrix, torch.zeros(0)) for matrix in ((1 / busy).diag(), torch.eye(64)))
    nothing = PreservedRows([torch.zeros(0, 256)] * 3, [torch.zeros(0, 64)] * 3)
    update = Update(find_decoder(make_model()), Calibration([c] * 3, [f] * 3, [], []), nothing)
    activations, gradients, gains = randn(3, 3, 256), randn(3, 3, 64), torch.tensor([1.0, -2.0, 3.0])
    update.step(list(activations), list(gradients), gains, torch.ones(3, dtype=torch.bool), decay=0)
    matrices = torch.stack(update.matrices)
    torch.testing.assert_close(((activations @ matrices) * gradients).sum((0, 2)), gains, atol=0, rtol=0.05)
    assert matrices[:, :32].abs().mean() < 1e-3 * matrices[:, 32:].abs().mean()


def test_kl_agrees_with_torch(randn):
    before, after = randn(2, 7, 30), randn(2, 7, 30)
    pair = (torch.distributions.Categorical(logits=logits) for logits in (before, after))
    torch.testing.assert_close(divergence(before, after), torch.distributions.kl_divergence(*pair))


def test_an_8b_model_is_estimated_to_need_less_than_half_its_weights():
    config = LlamaConfig(vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_key_value_heads=8)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    needed = estimate_memory(default_decoder(model), keys=100, tokens=6000, preserved=0)
    assert 4e9 < needed[torch.device("meta")] < model.get_memory_footprint() / 2
