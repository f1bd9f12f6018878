"""The sign of each marked weight, and the share that it belongs to.

A matrix is cut into blocks of whole rows, which take turns among the shares. Each share's signs are an
AES-CTR stream, which is the same on every machine and can be entered anywhere.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from numpy.typing import NDArray

from pree_hf.keys.keyset import KeySet
from pree_hf.keys.mark import (
    SHARES,
    Mark,
    MarkedMatrix,
    mark_root,
    parse_matrices,
    share_key,
)
from pree_hf.tensors.base import Values

BLOCK_WEIGHTS = 2**17
_AES_BYTES = 16
SIGNS_OF_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(np.float32) * 2 - 1


def block_rows(matrix: MarkedMatrix) -> int:
    return min(-(-BLOCK_WEIGHTS // matrix.columns), -(-matrix.rows // SHARES))


@dataclass(frozen=True)
class Signs:
    """Those of some shares of one mark. A matrix is named by its place among `matrices`."""

    matrices: tuple[MarkedMatrix, ...] = field(repr=False)
    share_keys: Mapping[int, bytes] = field(repr=False)

    @classmethod
    def of(cls, keys: KeySet, mark: Mark, spent: Collection[int] = ()) -> Self:
        salts = keys.share_salts
        leaves = mark.leaves(salts)
        root = mark_root(keys.public_key or "", keys.commitment, mark.matrices, mark.transposed, leaves)
        unspent = (share for share in range(SHARES) if share not in spent)
        share_keys = {share: share_key(root, share, salts[share]) for share in unspent}
        return cls(parse_matrices(mark.matrices), share_keys)

    def packed(self, index: int, start: int, stop: int) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
        """The rows' signs, eight to a byte with 1 for plus, and which rows belong to one of these shares."""
        matrix = self.matrices[index]
        height, stride = block_rows(matrix), -(-matrix.columns // (8 * _AES_BYTES))
        bits = np.zeros((stop - start, stride * _AES_BYTES), np.uint8)
        known, streams = np.zeros(stop - start, bool), dict[int, CipherContext]()
        for block in range(start // height, -(-stop // height)):
            if (share := (block + index) % SHARES) not in self.share_keys:
                continue
            first, last = max(start, block * height), min(stop, (block + 1) * height)
            # A share's next block goes on in the same stream.
            if share not in streams:
                counter = (index << 64) + (block // SHARES * height + first % height) * stride
                mode = modes.CTR(counter.to_bytes(_AES_BYTES, "big"))
                streams[share] = Cipher(algorithms.AES(self.share_keys[share]), mode).encryptor()
            stream = streams[share].update(bytes((last - first) * bits.shape[1]))
            rows = slice(first - start, last - start)
            bits[rows], known[rows] = np.frombuffer(stream, np.uint8).reshape(-1, bits.shape[1]), True
        return bits, known

    def score(self, index: int, start: int, values: Values) -> tuple[float, int]:
        """How these rows agree with the signs, in standard deviations, and on how many weights.

        For values that were made without the signs, P(z >= t) <= exp(-t^2 / 2).
        """
        bits, known = self.packed(index, start, start + len(values))
        if not known.all():
            bits, values = bits[known], values[known]
        flat = values.ravel()
        if not (norm := float(flat @ flat) ** 0.5):
            return 0.0, 0
        signs = SIGNS_OF_BYTE.take(bits[:, : -(-values.shape[1] // 8)], axis=0).reshape(len(bits), -1)
        return float(signs[:, : values.shape[1]].ravel() @ flat) / norm, flat.size
