"""Opening a GGUF model as a suspect."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

from pree_hf.models.checkpoints import Checkpoint
from pree_hf.suspects.base import Suspect, SuspectOptions
from pree_hf.suspects.local.gguf.packed import open_packed
from pree_hf.suspects.local.gguf.process import RefusedError
from pree_hf.suspects.local.staging import scratch_folder

_INSTALL = "To ask it through llama.cpp, run: pip install 'pree-hf[gguf]'"
_UPGRADE = "A newer llama-cpp-python may."


@contextmanager
def open_gguf(name: str, checkpoint: Checkpoint, options: SuspectOptions) -> Iterator[Suspect]:
    with ExitStack() as stack:
        suspect: Suspect | None = None
        remedy = _INSTALL
        if has_binding():
            try:
                suspect = stack.enter_context(open_packed(checkpoint, _scratch(stack), options))
            except RefusedError as error:
                remedy = f"{error} {_UPGRADE}"
        if suspect is None:
            # Importing transformers' loader takes seconds.
            from pree_hf.suspects.local.gguf.unpacked import open_unpacked

            suspect = stack.enter_context(open_unpacked(checkpoint, _scratch(stack), options, remedy))
        suspect.name, suspect.commit, suspect.checkpoint = name, checkpoint.source.commit, checkpoint.path
        yield suspect


def has_binding() -> bool:
    """Only the child imports it."""
    return find_spec("llama_cpp") is not None


def _scratch(stack: ExitStack) -> Path:
    return Path(stack.enter_context(scratch_folder()))
