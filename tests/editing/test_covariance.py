import pytest
import torch
from edited import CONFIG

from pree_hf.editing import covariance
from pree_hf.editing.config import CalibrationConfig
from pree_hf.editing.covariance import MomentSum


@pytest.mark.parametrize("widest", [8, 64])
def test_a_moment_solves_as_the_plain_matrix_does(randn, widest):
    # Of low rank, so that a sketch loses nothing.
    rows, preserved, asked = randn(500, 6) @ randn(6, 40), randn(3, 40), randn(5, 40)
    total = MomentSum(40, torch.device("cpu"), CalibrationConfig(widest_whole=widest, sketch_rank=12))
    for part in rows.split(64):
        total.add(part)
    inverse = total.inverse(own_share=0.1, mean_share=0.3)
    assert len(inverse.matrix) <= (12 if widest == 8 else 40)
    moment = rows.T @ rows / 500
    damping = (0.1 * moment.diag() + 0.3 * moment.diag().median()).diag()
    expected = asked @ torch.linalg.inv(moment + damping + preserved.T @ preserved)
    solved = inverse.solver(torch.device("cpu"), torch.float32, preserved)(asked).float()
    torch.testing.assert_close(solved, expected, atol=0.03, rtol=0)


def test_a_squared_moment_is_inverted_as_the_plain_sum_is(monkeypatch, randn):
    monkeypatch.setattr(covariance, "faster_dtype", lambda device, stored: stored)
    rows, total = randn(200, 12) @ randn(12, 12), MomentSum(12, torch.device("cpu"), CONFIG.calibration)
    total.add(rows)
    moment = rows.T @ rows / 200
    damped = moment + (0.1 * moment.diag()).diag()
    expected = torch.linalg.inv(damped + damped @ damped / moment.diag().median())
    torch.testing.assert_close(total.inverse(0.1, 0, squared=True).matrix, expected, atol=1e-4, rtol=1e-3)
