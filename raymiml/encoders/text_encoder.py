"""Encode each sentence of a text as the mean of a Hugging Face model's token vectors.

The model file holds the network's config, its weights and its tokenizer's JSON. Only classes that
come with transformers are built from those, so nothing is fetched and no hub's code runs.
"""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, Self

import numpy as np
import regex
import torch
from torch import nn

from raymiml.core.errors import InputError, MissingExtraError
from raymiml.core.executor import batch_slices
from raymiml.core.messages import counted, quoted
from raymiml.data.dataset import LabeledData
from raymiml.data.kinds.texts import TEXT_RULES, Text, rules_of
from raymiml.data.stored_samples import split_rows
from raymiml.encoders.base import Encoded, Encoder
from raymiml.encoders.torch_network import TorchNetwork, load_state_arrays
from raymiml.storage.model_file import strip_prefix

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_MAX_TOKENS, _MAX_LAYERS = 512, 128
_SENTENCES_PER_BATCH = 16
# On one core, with the default model.
_SECONDS_PER_SENTENCE = 0.015
# These keys of a config, and these kinds of network, have transformers fetch code from a hub.
_FETCHING_KEYS = ("_", "auto_map", "attn_implementation", "experts_implementation", "quantization")
_FETCHING_TYPES = ("mra", "yoso")
# A lone letter is often a symbol, or part of a smiley. A long run is cut to fit `max_tokens`.
_WORD = regex.compile(r"\p{L}[\p{L}\p{M}]{1,199}")
_LATIN = regex.compile(r"\p{Latin}")
_EMOJI = regex.compile(r"\p{Extended_Pictographic}[\p{Emoji_Modifier}\ufe0f]?")
# Foreign names may account for this many unknown letters.
_LETTERS_OF_NAMES = 30


def _transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise MissingExtraError.of("Encoding texts", "text") from None
    return transformers


def _checked_config(values: dict[str, Any]) -> Any:
    """Build the config of a plain text encoder, such as BERT, and refuse any other."""
    library, kind = _transformers(), values.get("model_type")
    config_class = library.CONFIG_MAPPING[kind] if kind in library.CONFIG_MAPPING else None  # noqa: SIM401
    is_known = config_class in library.MODEL_FOR_MASKED_LM_MAPPING and kind not in _FETCHING_TYPES
    if (
        not (config_class and is_known)
        or config_class.sub_configs
        or values.get("is_encoder_decoder")
    ):
        raise InputError(
            f'A network of the type "{kind}" cannot encode sentences here. Set encoder to one of '
            f'BERT\'s kind, such as "{DEFAULT_MODEL}".'
        )
    config = config_class(**{k: v for k, v in values.items() if not k.startswith(_FETCHING_KEYS)})
    if getattr(config, "num_hidden_layers", 0) > _MAX_LAYERS:
        raise InputError(f"The text encoder is past the limit of {_MAX_LAYERS} layers.")
    return config


def _unknown_share(words: Counter[str], count_unknown: Callable[[str], int]) -> float:
    """Give the share of unknown letters, or 0 if those may be foreign names."""
    n_letters = sum(n * len(word) for word, n in words.items())
    n_unknown = sum(n * count_unknown(word) for word, n in words.items())
    n_latin = sum(n for word, n in words.items() if _LATIN.match(word))
    may_be_names = n_unknown <= _LETTERS_OF_NAMES or 2 * n_latin >= words.total()
    return 0.0 if may_be_names else n_unknown / n_letters


class TextEncoder(TorchNetwork, Encoder):
    """Its config has `name`, `network`, `max_tokens`, `n_features` and `text_rules`."""

    place_columns = ("start", "end")

    @classmethod
    def open(cls, settings: dict[str, Any], seed: int) -> Self:
        library = _transformers()
        name = DEFAULT_MODEL if settings["encoder"] == "auto" else settings["encoder"]
        library.logging.disable_progress_bar()
        try:
            values = library.PreTrainedConfig.get_config_dict(name)[0]
            with torch.random.fork_rng(devices=[]):
                # A pooler that the weights lack is drawn at random. It is not used, but is stored.
                torch.manual_seed(0)
                network = library.AutoModel.from_pretrained(
                    name,
                    config=_checked_config(values),
                    use_safetensors=True,
                    trust_remote_code=False,
                )
            tokenizer = library.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            description = tokenizer.backend_tokenizer.to_str()
        except InputError:
            raise
        except Exception as error:  # The hub's client and each format fail in ways of their own.
            cause = str(error).partition("\n")[0][:200]
            raise InputError(
                f'The text encoder "{name}" could not be opened ({cause}). '
                "Set encoder to a model on the Hugging Face hub, or to a folder that holds one."
            ) from error
        values = json.loads(network.config.to_json_string())
        n_positions = getattr(network.config, "max_position_embeddings", _MAX_TOKENS)
        config = {
            "name": name,
            "network": {k: v for k, v in values.items() if not k.startswith(_FETCHING_KEYS)},
            # RoBERTa's first two positions are not for tokens.
            "max_tokens": min(_MAX_TOKENS, n_positions - 2),
            "n_features": network.config.hidden_size,
            "text_rules": TEXT_RULES,
        }
        weights = {f"network.{k}": v.numpy() for k, v in network.float().state_dict().items()}
        return cls(config, weights | {"tokenizer": np.frombuffer(description.encode(), np.uint8)})

    @classmethod
    def estimate_seconds(cls, samples: Sequence[Any], settings: dict[str, Any]) -> float:
        return _SECONDS_PER_SENTENCE * sum(len(text.spans) for text in samples)

    def build(self) -> Any:
        config = _checked_config(self.config["network"])
        return _transformers().AutoModel.from_config(config, trust_remote_code=False).float()

    def load_weights(self, module: Any) -> None:
        load_state_arrays(module, strip_prefix("network", self.weights))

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

    @torch.no_grad()
    def encode(self, samples: Sequence[str]) -> list[Encoded]:
        rules = rules_of(self.config)
        spans = [Text(text).find_spans(rules) for text in samples]
        sentences = [text[a:b] for text, own in zip(samples, spans, strict=True) for a, b in own]
        if rules > 1:
            # An unknown emoji would make the word that it touches unknown too.
            sentences = [_EMOJI.sub(r" \g<0> ", sentence) for sentence in sentences]
        # A lone surrogate is no UTF-8, which the tokenizer takes.
        tokens = [
            self._tokenizer.encode(s.encode(errors="replace").decode()).ids for s in sentences
        ]
        vectors = np.empty((len(tokens), self.config["n_features"]), dtype=np.float32)
        by_length = np.argsort([len(ids) for ids in tokens], kind="stable")
        for batch in batch_slices(len(tokens), _SENTENCES_PER_BATCH):
            vectors[by_length[batch]] = self._mean_vectors([tokens[n] for n in by_length[batch]])
        features = split_rows(vectors, np.array([len(own) for own in spans]))
        return [
            Encoded(own, np.array(ends, dtype=np.int64).reshape(-1, 2))
            for own, ends in zip(features, spans, strict=True)
        ]

    def _mean_vectors(self, tokens: list[list[int]]) -> np.ndarray:
        """Average each sentence's token vectors, and scale that to unit length."""
        padding = self.config["network"].get("pad_token_id") or 0
        rows = [torch.tensor(ids or [padding]) for ids in tokens]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=padding)
        mask = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
        ids, mask = ids.to(self.device), mask.to(self.device)
        hidden = self.module(input_ids=ids, attention_mask=mask.long()).last_hidden_state
        return nn.functional.normalize((hidden * mask[..., None]).sum(dim=1)).cpu().numpy()
