"""A GGUF suspect in llama.cpp."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from pree_hf.errors import ModelError
from pree_hf.keys.keyset import KeySet
from pree_hf.models.checkpoints import Checkpoint
from pree_hf.models.loading import explain_loading
from pree_hf.suspects.base import Rendering, SuspectOptions
from pree_hf.suspects.local import staging
from pree_hf.suspects.local.gguf.process import Process
from pree_hf.suspects.local.gguf.runner import LlamaCppRunner
from pree_hf.suspects.local.gguf.tokenizer import build_tokenizer, is_byte_level
from pree_hf.suspects.local.untrusted import CheckpointSuspect
from pree_hf.suspects.local.untrusted_tokenizer import misfit
from pree_hf.tensors.gguf import read_headers


class PackedSuspect(CheckpointSuspect):
    model: LlamaCppRunner
    # Whether its texts are split into words by llama.cpp's rule, which its tokenizer here does not know.
    respelled = False

    def questions(self, keys: KeySet, rendering: Rendering) -> list[list[int]]:
        sequences = super().questions(keys, rendering)
        if not (self.respelled and rendering in ("text", "chat")):
            return sequences
        texts = self.tokenizer.backend_tokenizer.decode_batch(sequences, skip_special_tokens=False)
        if not all(sequences := self.model.tokenize(texts)):
            raise misfit("llama.cpp finds no tokens in the keys")
        return sequences


@contextmanager
def open_packed(checkpoint: Checkpoint, scratch: Path, options: SuspectOptions) -> Iterator[PackedSuspect]:
    with closing(Process()) as process:
        with explain_loading("It"):
            staging.stage_files(checkpoint, names := checkpoint.weight_files(), scratch)
            # Before llama.cpp sees them: this reader is bounded, and says what is wrong.
            settings = read_headers(checkpoint, whole=True)[0].settings
        runner = LlamaCppRunner(process, [scratch / name for name in names], options.device_map != "cpu")
        try:
            with explain_loading("Its tokenizer"):
                tokenizer = options.tokenizer or build_tokenizer(settings, runner.adds_start)
        except ModelError as error:
            tokenizer = ModelError(str(error))
        suspect = PackedSuspect(runner, tokenizer)
        suspect.respelled = options.tokenizer is None and is_byte_level(settings)
        yield suspect
