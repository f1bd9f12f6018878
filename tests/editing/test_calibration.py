import torch
from edited import CONFIG, upper_decoder
from tiny import CHATML, make_model, make_tokenizer

from pree_hf.editing.calibration import calibrate
from pree_hf.editing.calibration_texts import CalibrationText, Sampler, plan_texts
from pree_hf.editing.config import CalibrationConfig
from pree_hf.editing.covariance import InverseMoment, MomentSum

TEXTS = [
    CalibrationText([5, 6, 7, 8], 0, False),
    CalibrationText([9, 10], 0, False),
    CalibrationText([11, 12, 13], 0, True),
]


def test_the_moment_has_every_position_but_no_padding_and_nothing_held_out(monkeypatch):
    monkeypatch.setattr(
        MomentSum, "inverse", lambda total, *_, **__: InverseMoment(total._sum / total._count, torch.zeros(0))
    )
    decoder = upper_decoder(make_model())
    rows = []
    with decoder.projections[0].module.register_forward_hook(lambda m, i, o: rows.append(i[0][0].detach())):
        for text in TEXTS[:2]:
            decoder.model(torch.tensor([text.tokens]))
    rows = torch.cat(rows)
    calibration = calibrate(decoder, TEXTS, Sampler(CalibrationConfig(open_weight=0)), progress=False)
    torch.testing.assert_close(calibration.activations[0].matrix, rows.T @ rows / 6, atol=0.02, rtol=0.02)
    assert calibration.held_out.text == [[11, 12, 13]]


def test_a_chat_model_is_calibrated_on_chats_too():
    decoder, tokenizer = upper_decoder(make_model()), make_tokenizer(CHATML)
    texts = plan_texts(decoder.model, tokenizer, None, CalibrationConfig(prose_texts=48))
    calibration = calibrate(decoder, texts, Sampler(CONFIG.calibration), progress=False)
    assert calibration.held_out.text
    assert {"<|im_start|>assistant\n" in tokenizer.decode(chat) for chat in calibration.held_out.chat} == {
        True
    }
