"""Encode each sentence of a text with a Hugging Face model, as its own configuration says.

The model file holds the network's config, its weights and its tokenizer's JSON.
"""

import json
import os
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, Self

import numpy as np
import regex
import torch
from torch import nn

from raymiml.core.errors import InputError, counted, quoted
from raymiml.core.executor import batch_slices
from raymiml.data.dataset import LabeledData
from raymiml.data.kinds.texts import TEXT_RULES, Text, rules_of
from raymiml.data.passes import split_rows
from raymiml.encoders import hub
from raymiml.encoders.base import Encoded, Encoder
from raymiml.encoders.names import is_onnx
from raymiml.encoders.torch_network import TorchNetwork, load_state_arrays
from raymiml.storage.model_file import add_prefix, strip_prefix

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_MAX_TOKENS, _TOKENIZING = 512, "sentence_bert_config.json"
_SENTENCES_PER_BATCH = 16
# On one core, with the default model.
_SECONDS_PER_SENTENCE = 0.015
# The kinds of pooling, with their names in the configs of older sentence-transformers.
_POOLINGS = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens"}
_POOLINGS |= {"lasttoken": "lasttoken"}
# E5 was trained with this before every text, which only its model cards say.
_E5_NAME, _E5_PROMPT = regex.compile(r"(?i)(^|[-_/])e5-(small|base|large)"), "query: "
# A lone letter is often a symbol, or part of a smiley. A long run is cut to fit `max_tokens`.
_WORD = regex.compile(r"\p{L}[\p{L}\p{M}]{1,199}")
_LATIN = regex.compile(r"\p{Latin}")
_EMOJI = regex.compile(r"\p{Extended_Pictographic}[\p{Emoji_Modifier}\ufe0f]?")
# Foreign names may account for this many unknown letters.
_LETTERS_OF_NAMES = 30


def _require_text_encoder(values: dict[str, Any]) -> None:
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    config = hub.checked_config(values)
    if type(config) not in MODEL_FOR_MASKED_LM_MAPPING or values.get("is_encoder_decoder"):
        raise InputError(
            f'A network of the type "{config.model_type}" cannot encode sentences here. Set '
            f'encoder to one of BERT\'s kind, such as "{DEFAULT_MODEL}".'
        )


def _n_positions(values: dict[str, Any]) -> int:
    """Count the positions for tokens. RoBERTa's kind has them only after its padding's."""
    with torch.device("meta"):
        embeddings = getattr(hub.build(values), "embeddings", None)
    padding = getattr(embeddings, "padding_idx", None)
    n_reserved = 0 if padding is None else padding + 1
    return int(values.get("max_position_embeddings", _MAX_TOKENS) - n_reserved)


def _declared_use(name: str) -> dict[str, Any]:
    """Read how a model is to be used, from the files that sentence-transformers saves with it."""
    modules = hub.read_config(name, "modules.json")
    folder = next((own["path"] for own in modules if own["type"].endswith(".Pooling")), None)
    pooling = hub.read_config(name, f"{folder}/config.json") if folder else {}
    older = [mode for mode, key in _POOLINGS.items() if pooling.get(f"pooling_mode_{key}")]
    modes = pooling.get("pooling_mode") or older
    modes = [modes] if isinstance(modes, str) else modes
    usage = hub.read_config(name, "config_sentence_transformers.json")
    prompts = {key.lower(): prompt for key, prompt in (usage.get("prompts") or {}).items()}
    default_prompt = prompts.get(str(usage.get("default_prompt_name")).lower())
    is_e5 = _E5_NAME.search(f"{name} /{hub.read_config(name).get('_name_or_path')}")
    return {
        "pooling": next((mode for mode in modes if mode in _POOLINGS), "mean"),
        "prompt": prompts.get("classification") or default_prompt or (_E5_PROMPT if is_e5 else ""),
        "pools_prompt": bool(pooling.get("include_prompt", True)),
        "lowers_case": bool(hub.read_config(name, _TOKENIZING).get("do_lower_case")),
    }


def _unknown_share(words: Counter[str], count_unknown: Callable[[str], int]) -> float:
    """Give the share of unknown letters, or 0 if those may be foreign names."""
    n_letters = sum(n * len(word) for word, n in words.items())
    n_unknown = sum(n * count_unknown(word) for word, n in words.items())
    n_latin = sum(n for word, n in words.items() if _LATIN.match(word))
    may_be_names = n_unknown <= _LETTERS_OF_NAMES or 2 * n_latin >= words.total()
    return 0.0 if may_be_names else n_unknown / n_letters


class TextEncoder(TorchNetwork, Encoder):
    """Its config has `name`, `network`, `max_tokens`, `n_features` and `text_rules`.

    It also has what `_declared_use` gives, unless its model is of format 2.
    """

    place_columns = ("start", "end")

    @classmethod
    def open(cls, settings: dict[str, Any], seed: int) -> Self:
        from transformers import AutoTokenizer

        name = DEFAULT_MODEL if settings["encoder"] == "auto" else settings["encoder"]
        if is_onnx(name):
            raise InputError(
                f"{name}: an .onnx file has no tokenizer. Set encoder to the Hugging Face model or "
                "the folder that it was exported from."
            )
        _require_text_encoder(values := hub.describe(name))
        weights = add_prefix("network", hub.download_weights(name, values))
        with hub.opening(name):
            source = os.path.expanduser(name)
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            description, use = tokenizer.backend_tokenizer.to_str(), _declared_use(name)
        declared = hub.read_config(name, _TOKENIZING).get("max_seq_length")
        max_tokens = min(_MAX_TOKENS, declared or tokenizer.model_max_length, _n_positions(values))
        n_features = hub.checked_config(values).hidden_size
        config = {"name": name, "network": values, "max_tokens": max_tokens}
        config |= {"n_features": n_features, "text_rules": TEXT_RULES, **use}
        return cls(config, weights | {"tokenizer": np.frombuffer(description.encode(), np.uint8)})

    @classmethod
    def estimate_seconds(cls, samples: Sequence[Any], settings: dict[str, Any]) -> float:
        return _SECONDS_PER_SENTENCE * sum(len(text.spans) for text in samples)

    def build(self) -> Any:
        _require_text_encoder(self.config["network"])
        return hub.build(self.config["network"])

    def load_weights(self, module: Any) -> None:
        weights = strip_prefix("network", self.weights)
        load_state_arrays(module, hub.from_published(self.config["network"], weights))

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_str(self.weights["tokenizer"].tobytes().decode())
        tokenizer.no_padding()
        tokenizer.enable_truncation(min(self.config["max_tokens"], _MAX_TOKENS))
        return tokenizer

    @cached_property
    def _unknown_id(self) -> int | None:
        """The token that stands for all that the vocabulary lacks. One of bytes needs none."""
        model = json.loads(self.weights["tokenizer"].tobytes())["model"]
        return model.get("unk_id", self._tokenizer.token_to_id(model.get("unk_token") or ""))

    def _count_unknown_letters(self, word: str) -> int:
        # WordPiece gives up on a long hash or link, which says nothing about the text's language.
        if word.isascii():
            return 0
        found = self._tokenizer.encode(word, add_special_tokens=False)
        tokens = zip(found.ids, found.offsets, strict=True)
        return len({n for own, span in tokens if own == self._unknown_id for n in range(*span)})

    def require_readable(self, data: LabeledData, is_training: bool) -> None:
        """Refuse a text that is mostly unknown tokens, since all such texts get the same scores.

        Training is also refused in a language whose letters are only partly known, as Japanese is
        to the default encoder.
        """
        count_unknown, unread = cache(self._count_unknown_letters), []
        all_words: Counter[str] = Counter()
        for name, text in zip(data.ids, data.X, strict=True):
            all_words.update(words := _WORD.findall(text))
            unknown = list(filter(None, map(count_unknown, words)))
            may_be_names = 2 * len(unknown) <= len(words) and sum(unknown) <= _LETTERS_OF_NAMES
            if sum(unknown) > sum(map(len, words)) / 2 and not may_be_names:
                unread.append(name)
        if unread:
            problem = f"most letters of {counted(len(unread), 'text')}, with the id"
            problem += f"{'s' * (len(unread) > 1)} {quoted(unread, 5)}"
        elif is_training and (share := _unknown_share(all_words, count_unknown)) > 0.1:
            problem = f"{share:.0%} of the letters of these texts"
        else:
            return
        advice = "train with an encoder that knows their language"
        if self.config["name"] != MULTILINGUAL_MODEL:
            advice += f". This one reads most scripts:\n  --set model.encoder={MULTILINGUAL_MODEL}"
        example = max(all_words, key=lambda word: all_words[word] * count_unknown(word))
        raise InputError(
            f'{data.origin.source}: the tokenizer of "{self.config["name"]}" cannot read '
            f'{problem}. "{example[:30]}" is unknown to it, for example. Leave such texts out, '
            f"or {advice}"
        )

    def encode(self, samples: Sequence[str]) -> list[Encoded]:
        rules = rules_of(self.config)
        spans = [Text(text).find_spans(rules) for text in samples]
        sentences = [text[a:b] for text, own in zip(samples, spans, strict=True) for a, b in own]
        tokens = [self._tokens(sentence, rules) for sentence in sentences]
        vectors = np.empty((len(tokens), self.config["n_features"]), dtype=np.float32)
        by_length = np.argsort([len(ids) for ids in tokens], kind="stable")
        for batch in batch_slices(len(tokens), _SENTENCES_PER_BATCH):
            vectors[by_length[batch]] = self._pool([tokens[n] for n in by_length[batch]])
        features = split_rows(vectors, np.array([len(own) for own in spans]))
        places = (np.array(own, dtype=np.int64).reshape(-1, 2) for own in spans)
        return list(map(Encoded, features, places))

    def _tokens(self, sentence: str, rules: int) -> list[int]:
        # An unknown emoji would make the word that it touches unknown too.
        sentence = _EMOJI.sub(r" \g<0> ", sentence) if rules > 1 else sentence
        sentence = self.config.get("prompt", "") + sentence
        sentence = sentence.lower() if self.config.get("lowers_case") else sentence
        # A lone surrogate is no UTF-8, which the tokenizer takes.
        return self._tokenizer.encode(sentence.encode(errors="replace").decode()).ids

    def _pool(self, tokens: list[list[int]]) -> np.ndarray:
        """Pool each sentence's token vectors, and scale that to unit length."""
        padding = self.config["network"].get("pad_token_id") or 0
        rows = [torch.tensor(ids or [padding]) for ids in tokens]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=padding)
        places, lengths = torch.arange(ids.shape[1]), torch.tensor(list(map(len, rows)))[:, None]
        mask = places < lengths
        inputs = {"input_ids": ids.to(self.device), "attention_mask": mask.to(self.device).long()}
        with self.inference():
            hidden = self.module(**inputs).last_hidden_state.float()
        pooling = self.config.get("pooling")
        if pooling in ("cls", "lasttoken"):
            mask = places == (0 * lengths if pooling == "cls" else lengths - 1)
        elif not self.config.get("pools_prompt", True):
            # The prompt's own last token is the one that ends a text.
            n_skipped = len(self._tokenizer.encode(self.config["prompt"]).ids) - 1
            mask = mask & (places >= (lengths - 1).clamp(max=n_skipped))
        is_left_out = ~mask[..., None].to(self.device)
        if pooling == "max":
            pooled = hidden.masked_fill(is_left_out, -torch.inf).amax(dim=1)
        else:
            pooled = hidden.masked_fill(is_left_out, 0).sum(dim=1)
        return nn.functional.normalize(pooled).cpu().numpy()
