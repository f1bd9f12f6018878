import pytest
import torch
from edited import CONFIG, upper_decoder
from tiny import make_model, make_tokenizer

from pree_hf.editing.calibration_texts import CalibrationText, Sampler, name_tokens, write_texts
from pree_hf.editing.covariance import MomentSum


def test_random_errors_have_the_fisher_information_as_their_covariance(randn):
    logits = randn(6)
    errors = Sampler(CONFIG.calibration).fisher_errors(logits.repeat(8000, 1))
    chances = logits.softmax(0)
    torch.testing.assert_close(errors.T.cov(), chances.diag() - chances.outer(chances), atol=0.01, rtol=0)


def test_the_model_writes_more_names_except_where_harm_is_measured():
    decoder, tokenizer = upper_decoder(make_model()), make_tokenizer()
    names = name_tokens(tokenizer)
    assert {tokenizer.decode([token])[:2].istitle() for token in names} == {True}
    texts = [CalibrationText([5], 20, held_out=index % 2 == 1) for index in range(80)]
    written = torch.tensor(
        write_texts(
            decoder,
            texts,
            [MomentSum(256, decoder.device, CONFIG.calibration).add] * 3,
            Sampler(CONFIG.calibration, names),
            int,
        )
    )
    used, held_out = (
        torch.isin(written[start::2, 1:], torch.tensor(names)).float().mean() for start in (0, 1)
    )
    assert held_out == pytest.approx(len(names) / len(tokenizer), abs=0.07) and used > 1.5 * held_out
