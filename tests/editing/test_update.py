import torch
from edited import CONFIG, upper_decoder
from scipy.optimize import nnls
from tiny import make_model

from pree_hf.editing.calibration import Calibration
from pree_hf.editing.calibration_texts import HeldOut
from pree_hf.editing.covariance import InverseMoment
from pree_hf.editing.solver import PreservedRows, Update, nonnegative_solve, with_ridge


def test_the_nonnegative_solve_agrees_with_scipy(randn):
    factor, wanted = randn(60, 20) * randn(20).exp(), randn(60)
    expected = torch.tensor(nnls(factor.numpy(), wanted.numpy())[0]).float()
    assert 0 < expected.count_nonzero() < 20
    torch.testing.assert_close(
        nonnegative_solve(factor.T @ factor, factor.T @ wanted, torch.tensor(False), CONFIG.solver.sweeps),
        expected,
        atol=2e-3,
        rtol=0,
    )


def test_the_ridge_grows_only_for_a_matrix_that_rounding_has_spoilt():
    torch.testing.assert_close(with_ridge(torch.eye(3), 0.02), 1.02 * torch.eye(3))
    spoilt = with_ridge(torch.tensor([100.0, 50.0, -3.0]).diag(), 0.02)
    assert (
        nonnegative_solve(spoilt, torch.ones(3), torch.tensor(False), CONFIG.solver.sweeps).isfinite().all()
    )
    assert with_ridge(torch.zeros(0, 0), 0.02).shape == (0, 0)


def test_a_step_gives_each_row_its_gain_and_avoids_what_ordinary_text_excites(randn):
    busy = torch.ones(256)
    busy[:32] = 1e4
    c, f = (InverseMoment(matrix, torch.zeros(0)) for matrix in ((1 / busy).diag(), torch.eye(64)))
    nothing = PreservedRows([torch.zeros(0, 256)] * 3, [torch.zeros(0, 64)] * 3)
    update = Update(
        upper_decoder(make_model()), Calibration([c] * 3, [f] * 3, HeldOut([], [])), nothing, CONFIG.solver
    )
    activations, gradients, gains = randn(3, 3, 256), randn(3, 3, 64), torch.tensor([1.0, -2.0, 3.0])
    update.step(list(activations), list(gradients), gains, torch.ones(3, dtype=torch.bool), decay=0)
    matrices = torch.stack(update.matrices)
    torch.testing.assert_close(((activations @ matrices) * gradients).sum((0, 2)), gains, atol=0, rtol=0.05)
    assert matrices[:, :32].abs().mean() < 1e-3 * matrices[:, 32:].abs().mean()
