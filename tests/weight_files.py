"""Opening the weights of a folder or repo, and comparing what is read."""

import numpy as np

from pree_hf.errors import ModelError
from pree_hf.models.checkpoints import find_checkpoints
from pree_hf.models.source import locate
from pree_hf.tensors.opening import open_weights


def weights_in(place, base=None):
    with open_weights(find_checkpoints(locate(place))[0], base) as weights:
        return weights


def matrices_of(model):
    return {
        name: one.detach().float().flatten(0, -2) for name, one in model.named_parameters() if one.dim() > 1
    }


def assert_reads(matrix, expected, tolerance=0.0):
    """All of it, and slices that cut through blocks. `tolerance` is a share of the largest weight."""
    expected = np.asarray(expected, np.float32)
    rows, columns = expected.shape
    assert (matrix.rows, matrix.columns) == (rows, columns)
    for start, stop, width in (
        (0, rows, None),
        (0, 1, 256),
        (3, 4, 7),
        (5, rows - 3, 41),
        (rows - 9, rows + 9, None),
    ):
        found = matrix.read(start, stop, width)
        assert found.dtype == np.float32
        np.testing.assert_allclose(
            found, expected[start:stop, :width], rtol=0, atol=tolerance * abs(expected).max(), strict=True
        )


def assert_holds(weights, expected, tolerance=0.0):
    assert weights.matrices.keys() == expected.keys()
    for name, matrix in weights.matrices.items():
        assert_reads(matrix, expected[name], tolerance)


def assert_true_costs(open_anew, name):
    """What a first read fetches is what it was said to cost."""
    for read in (0, 1, 32), (3, 11, None), (0, 10**6, None):
        weights = open_anew()
        before, matrix = weights.traffic.bytes, weights.matrices[name]
        cost = matrix.cost(*read)
        assert weights.traffic.bytes == before
        matrix.read(*read)
        assert 0.8 * cost - 1500 <= weights.traffic.bytes - before <= cost


def read_or_refuse(place):
    """Whether all of it could be read. Any error but a `ModelError` fails the test."""
    try:
        for matrix in weights_in(place).matrices.values():
            assert matrix.cost(0, matrix.rows) > 0
            assert matrix.read(0, matrix.rows).shape == (matrix.rows, matrix.columns)
    except ModelError:
        return False
    return True
