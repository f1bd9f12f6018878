"""Each equation against a small calculation that shares no code with it."""

import numpy as np
import pytest
import torch
from scipy.linalg import null_space

from pree_hf.editing.paper.null_space import SecondMoment, closed_form, occupied_directions, project

RANDOM = np.random.default_rng(0)
# In the paper's layout: a column for each activation. The old ones span 5 of 12 dimensions.
K0 = RANDOM.normal(size=(12, 5)) @ RANDOM.normal(size=(5, 40))
K1, R = RANDOM.normal(size=(12, 3)), RANDOM.normal(size=(4, 3))
FREE = null_space(K0.T)


def rows(columns):
    return torch.tensor(columns.T, dtype=torch.float32)


@pytest.fixture
def occupied():
    moment = SecondMoment(12, torch.device("cpu"))
    for some in rows(K0).split(16):
        moment.add(some)
    np.testing.assert_allclose(moment.mean(), K0 @ K0.T / 40, atol=1e-5)
    return occupied_directions(moment.mean(), 0.02)


def test_the_projection_annihilates_the_preserved_activations_and_nothing_else(occupied):
    np.testing.assert_allclose(project(rows(K0), occupied), 0, atol=1e-4)
    np.testing.assert_allclose(project(rows(FREE), occupied), FREE.T, atol=1e-5)


def test_a_faint_direction_counts_as_null():
    occupied = occupied_directions(torch.tensor([0.019, 5.0, 0.021]).diag(), 0.02)
    assert project(torch.ones(1, 3), occupied).tolist() == [[1, 0, 0]]


def test_the_closed_form_is_equation_5_as_printed(occupied):
    P = FREE @ FREE.T
    printed = R @ K1.T @ P @ np.linalg.inv(K0 @ K0.T @ P + K1 @ K1.T @ P + np.eye(12))
    np.testing.assert_allclose(closed_form(rows(K1), rows(R), occupied, 1.0), printed.T, atol=1e-5)


@pytest.mark.parametrize("ridge", [0.001, 10.0])
def test_the_closed_form_is_the_least_squares_solution_in_the_null_space(occupied, ridge):
    design = np.vstack([K1.T @ FREE, np.sqrt(ridge) * np.eye(7)])
    solution = np.linalg.lstsq(design, np.vstack([R.T, np.zeros((7, 4))]))[0]
    update = closed_form(rows(K1), rows(R), occupied, ridge)
    np.testing.assert_allclose(update, FREE @ solution, atol=1e-5)
    np.testing.assert_allclose(rows(K0) @ update, 0, atol=1e-4)
