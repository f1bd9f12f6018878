from quantizers import fp8_blocks, quantize

from pree_hf import verify


def test_the_unedited_model_may_be_in_fp8(stolen, innocent, keys):
    quantize(innocent, fp8_blocks)
    assert verify(stolen, keys, unedited=innocent).hits == 12
