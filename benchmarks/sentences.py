"""Embed sentences with all-MiniLM-L6-v2. It needs transformers, which has to be installed."""

import hashlib
import json
import tempfile
from pathlib import Path

import numpy as np
import torch

from raymiml.core.executor import batch_slices

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def embed(texts: list[str]) -> np.ndarray:
    """Compute each text's mean token vector, at unit length, or read them from an earlier run."""
    key = hashlib.sha256(json.dumps([MODEL, texts]).encode()).hexdigest()[:16]
    if not (file := Path(tempfile.gettempdir()) / f"raymiml-sentences-{key}.npy").exists():
        np.save(file, _run_model(texts))
    return np.asarray(np.load(file))


@torch.no_grad()
def _run_model(texts: list[str]) -> np.ndarray:
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    vectors = np.empty((len(texts), model.config.hidden_size), dtype=np.float32)
    by_length = np.argsort([len(text) for text in texts])
    for batch in batch_slices(len(texts), 32):
        rows = by_length[batch]
        tokens = tokenizer(
            [texts[row] for row in rows], padding=True, truncation=True, return_tensors="pt"
        )
        summed = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
        vectors[rows] = torch.nn.functional.normalize(summed).numpy()
    return vectors
