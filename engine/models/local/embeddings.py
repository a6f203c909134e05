"""Texts as unit vectors, so that a dot product says how near two meanings are."""

import threading
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from llmobs_tui.engine.models.local.files import EMBEDDER, fetch

Vectors: TypeAlias = NDArray[np.float32]

_DIMENSIONS = 384
_MAX_TOKENS = 256
# More than those tokens can hold; it spares the tokenizer the rest of a huge text.
_MAX_CHARS = 4000
_BATCH = 32
_loading = threading.Lock()


def embed(texts: Sequence[str]) -> Vectors:
    """One row a text. Only about the first 200 words of each count."""
    vectors = np.empty((len(texts), _DIMENSIONS), dtype=np.float32)
    # Texts of like length share a batch, which keeps the padding short.
    order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
    for start in range(0, len(order), _BATCH):
        batch = order[start : start + _BATCH]
        vectors[batch] = _embed_batch([texts[index][:_MAX_CHARS] for index in batch])
    return vectors


def normalised(vectors: Vectors) -> Vectors:
    unit: Vectors = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
    return unit


def _embed_batch(texts: list[str]) -> Vectors:
    with _loading:
        tokenizer, session = _load()
    encodings = tokenizer.encode_batch([text.encode(errors="replace").decode() for text in texts])
    ids = np.array([encoding.ids for encoding in encodings], dtype=np.int64)
    mask = np.array([encoding.attention_mask for encoding in encodings], dtype=np.int64)
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    by_token = session.run(None, feed)[0]
    return normalised((by_token * mask[:, :, None]).sum(axis=1))


@cache
def _load() -> tuple[Any, Any]:
    folder = fetch(EMBEDDER)
    import onnxruntime
    from tokenizers import Tokenizer

    onnxruntime.disable_telemetry_events()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(_MAX_TOKENS)
    options = onnxruntime.SessionOptions()
    # Threads that spin while idle would take the cores from an app's other workers.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return tokenizer, onnxruntime.InferenceSession(
        folder / "onnx" / "model.onnx", options, providers=["CPUExecutionProvider"]
    )
