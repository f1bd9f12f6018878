from edited import CONFIG
from tiny import make_model, make_tokenizer

from pree_hf.editing.calibration_texts import composed_texts


def test_composed_texts_are_left_out_where_they_do_not_fit():
    roomy, cramped = (
        composed_texts(make_model(max_position_embeddings=size), make_tokenizer(), CONFIG.calibration)
        for size in (512, 16)
    )
    assert roomy and not cramped
