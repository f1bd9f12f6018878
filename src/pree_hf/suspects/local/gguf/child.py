"""The process in which llama.cpp runs a suspect, since a file can make it abort, crash or hang.

A request is a line of JSON. So is a reply, which float32 logits may follow.
"""

import ctypes
import json
import os
import sys
from typing import Any

from pree_hf.suspects.local.sandbox import confine

# Run side by side. Sequence 0 holds the start that they share.
SEQUENCES = 16
TOKENS_AT_ONCE = 512
# Room in the cache, in tokens.
USUAL_CELLS = 2048

_ALL_LAYERS = 9999
_LOGGED_ERROR = "error loading model: "


class Refusal(Exception):
    pass


class Session:
    """Its public methods are the requests. The binding's own classes run only one sequence at a time."""

    def load(self, paths: list[str], threads: int, gpu: bool, memory: int) -> dict[str, Any]:
        try:
            import llama_cpp
        except (ImportError, OSError, RuntimeError, AttributeError) as error:
            raise Refusal(f"llama-cpp-python cannot be imported: {error}") from None
        self._api: Any = llama_cpp
        api, self._threads, self._context = self._api, threads, None
        logged: list[bytes] = []
        self._log = api.llama_log_callback(lambda level, text, data: logged.append(text))
        api.llama_log_set(self._log, None)
        api.llama_backend_init()
        gpu = gpu and api.llama_supports_gpu_offload()
        # Mapped weights do not count as data. A GPU's driver reserves far more than it takes.
        confine("RLIMIT_DATA", 2**50 if gpu else memory)

        options = api.llama_model_default_params()
        # A copy of the weights in another layout is faster, but cannot be paged out as the file can.
        options.use_extra_bufts = sum(map(os.path.getsize, paths)) < memory / 2
        names = (ctypes.c_char_p * len(paths))(*map(os.fsencode, paths))
        for options.n_gpu_layers in (_ALL_LAYERS, 0) if gpu else (0,):
            if model := api.llama_model_load_from_splits(names, len(paths), options):
                self._model = model
                if self._make_context(USUAL_CELLS):
                    break
                api.llama_model_free(model)
        else:
            errors = (text.decode(errors="replace").partition(_LOGGED_ERROR)[2].strip() for text in logged)
            raise Refusal(next(filter(None, errors), "memory ran out"))
        if api.llama_model_has_encoder(model) or not api.llama_get_memory(self._context):
            raise Refusal("it is not a causal language model")
        self._batch = api.llama_batch_init(TOKENS_AT_ONCE, 0, 1)
        self._vocabulary = api.llama_model_get_vocab(model)
        self._rows = api.llama_vocab_n_tokens(self._vocabulary)
        return {
            "rows": self._rows,
            "context": api.llama_model_n_ctx_train(model),
            "size": api.llama_model_n_params(model) - self._rows * api.llama_model_n_embd(model),
            "adds_start": bool(api.llama_vocab_get_add_bos(self._vocabulary)),
        }

    def clear(self, cells: int) -> None:
        if cells > self._api.llama_n_ctx(self._context) and not self._make_context(cells):
            raise Refusal("memory ran out")
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), False)

    def branch(self, count: int) -> None:
        """Begin this many sequences anew, each as a copy of sequence 0."""
        memory = self._api.llama_get_memory(self._context)
        for sequence in range(1, SEQUENCES + 1):
            self._api.llama_memory_seq_rm(memory, sequence, -1, -1)
        for sequence in range(1, count + 1):
            self._api.llama_memory_seq_cp(memory, 0, sequence, -1, -1)

    def decode(self, tokens: list[tuple[int, int, int, bool]]) -> bytes:
        """Each has its sequence, position and id, and whether the logits after it are wanted."""
        batch = self._batch
        batch.n_tokens = len(tokens)
        for index, (sequence, position, token, wanted) in enumerate(tokens):
            batch.token[index], batch.pos[index], batch.logits[index] = token, position, wanted
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
        if status := self._api.llama_decode(self._context, batch):
            raise Refusal(f"decoding gave status {status}")
        rows = [self._api.llama_get_logits_ith(self._context, i) for i, one in enumerate(tokens) if one[3]]
        if not all(rows):
            raise Refusal("it gives no logits")
        return b"".join(ctypes.string_at(row, 4 * self._rows) for row in rows)

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        """Special tokens are read in the texts, and none is added."""

        def spell(text: bytes) -> list[int]:
            ids = (self._api.llama_token * (len(text) + 1))()
            count = self._api.llama_tokenize(self._vocabulary, text, len(text), ids, len(ids), False, True)
            return ids[: max(count, 0)]

        return [spell(text.encode()) for text in texts]

    def _make_context(self, cells: int) -> bool:
        if self._context:
            self._api.llama_free(self._context)
        options = self._api.llama_context_default_params()
        options.n_ctx, options.n_seq_max, options.kv_unified = cells, SEQUENCES + 1, True
        options.n_batch = options.n_ubatch = TOKENS_AT_ONCE
        options.n_threads = options.n_threads_batch = self._threads
        self._context = self._api.llama_init_from_model(self._model, options)
        return bool(self._context)


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    # What llama.cpp prints goes where the errors go, which is nowhere.
    os.dup2(2, 1)
    session = Session()
    for line in sys.stdin.buffer:
        name, *arguments = json.loads(line)
        try:
            result = getattr(session, name)(*arguments)
            reply, data = ({}, result) if isinstance(result, bytes) else ({"result": result}, b"")
        except Refusal as error:
            reply, data = {"refusal": str(error)}, b""
        replies.writelines([json.dumps(reply | {"bytes": len(data)}).encode(), b"\n", data])
        replies.flush()


if __name__ == "__main__":
    main()
