"""Texts: a list of `Text`. Each becomes a bag of sentences."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice, pairwise, starmap
from typing import Any, ClassVar

import numpy as np
import regex

from raymiml.core import limits
from raymiml.core.errors import InputError, counted
from raymiml.data.kinds.base import SampleKind, as_paths, digest
from raymiml.storage.documents import read_text, record_documents
from raymiml.storage.location import Location
from raymiml.storage.prefetch import prefetch

PATHS_HINT = "A list of strings means paths: give texts as Texts([...])."
_MAX_CHARACTERS, _CHARACTERS_BEFORE = 2500, 200
# A longer stretch without a sentence's end is cut, since an encoder would not read all of it.
MAX_SENTENCE_LENGTH = 800
_BREAK = re.compile(r"""[.!?…]["'’”)\]]*\s+|[。！？][」』”）]*\s*|\n\s*\n\s*|\n(?=[-*•]\s)""")  # noqa: RUF001
# Unicode's list of sentence ends lacks the Tibetan ones, and has a Burmese and an Armenian comma.
_TERMINAL = r"[[\p{Sentence_Terminal}\u0f0d\u0f0e]--[.!?\u104a\u2024]]"
_CLOSERS = r"""(?:[\p{Pe}\p{Pf}]|["'\p{Pi}](?!\w))*"""
_ENDS_OF_ALL_SCRIPTS = (
    # A wide full stop also stands in numbers and in Latin abbreviations.
    rf"(?![\uff0e\ufe52][\d\p{{Latin}}]){_TERMINAL}(?:\s?{_TERMINAL}|[!?])*",
    r"[!?](?<=[\p{Han}\p{Hiragana}\p{Katakana}].)[!?]*",
    # Guillemets, and German quotes.
    r"[.!?…](?:\s?»|[«“‘›‹])(?=\s)",  # noqa: RUF001
    # Greek's question mark. One or two Greek letters are more often a symbol in another language.
    r"[;\u037e](?<=\p{Greek}{3}.)(?=\s)",
    # What keyboards offer in place of a script's own full stop.
    r":(?<=\p{Armenian}.)(?=\s)",
    r"(?:::|\u1361\u1361)(?<=\p{Ethiopic} ?..)",
    r"\|(?<=[\p{Devanagari}\p{Bengali}\p{Gurmukhi}] ?.)\|?",
    # Georgian letters count as small ones, but also start a sentence.
    r"\.(?<=\p{Georgian}{2}.)(?=\s)",
)
# A model splits texts by the rules that it was trained with, so each change gets a new number.
TEXT_RULES = 2
_BREAKS: dict[int, Any] = {
    1: _BREAK,
    2: regex.compile(
        rf"(?P<certain>{'|'.join(_ENDS_OF_ALL_SCRIPTS)}){_CLOSERS}\s*|{_BREAK.pattern}", regex.V1
    ),
}
_ABBREVIATION = re.compile(
    r"(?:\b(?:al|approx|ca|cf|dr|e\.g|eq|figs?|i\.e|mrs?|ms|prof|spp?|st|vs)|(?<![\w.])(?-i:[A-Z]))\.\s+\Z",
    re.IGNORECASE,
)


class Text(str):
    """A string that is a sample itself, and not the path of one."""

    @cached_property
    def spans(self) -> list[tuple[int, int]]:
        """Each sentence's start and end, as indices into the string."""
        return self.find_spans(TEXT_RULES)

    def find_spans(self, rules: int) -> list[tuple[int, int]]:
        """Find the sentences as the rules of this number do."""
        name = f"The text that starts with {self[:40]!r}"
        limits.require_within(len(self), limits.MAX_TEXT_CHARACTERS, "characters", name)
        breaks = (found.end() for found in _BREAKS[rules].finditer(self) if self._is_break(found))
        pieces = starmap(self._pieces, pairwise(chain([0], breaks, [len(self)])))
        spans = list(islice(chain.from_iterable(pieces), limits.MAX_TEXT_SENTENCES + 1))
        limits.require_within(len(spans), limits.MAX_TEXT_SENTENCES, "sentences", name)
        return spans

    def _is_break(self, found: re.Match[str]) -> bool:
        """A full stop ends no sentence after an abbreviation, or mostly before a small letter."""
        if found.lastgroup == "certain" or not found[0].startswith(".") or found[0].count("\n") > 1:
            return True
        before = self[max(0, found.start() - 8) : found.end()]
        after = self[found.end() : found.end() + 3]
        is_lower = after.isalpha() and after.islower() and not self._lacks_capitals
        goes_on = is_lower and not self[found.start() - 1].isspace()
        return not (goes_on or _ABBREVIATION.search(before))

    @cached_property
    def _lacks_capitals(self) -> bool:
        return self.islower()

    def _pieces(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """Trim a stretch of its spaces, and cut it between words if it is too long."""
        stretch = self[start:end]
        start, end = end - len(stretch.lstrip()), start + len(stretch.rstrip())
        while end - start > MAX_SENTENCE_LENGTH:
            limit = start + MAX_SENTENCE_LENGTH
            space = self.rfind(" ", start + MAX_SENTENCE_LENGTH // 2, limit)
            yield start, limit if space < 0 else space
            start = limit if space < 0 else space + 1
        if start < end:
            yield start, end


def rules_of(encoder_config: Mapping[str, Any]) -> int:
    """Give the number of the rules that a model was trained with. The first were not recorded."""
    return int(encoder_config.get("text_rules", 1))


class Texts(list[Text]):
    """Texts to learn from or to predict, where a plain list of strings would mean paths.

    Each becomes a bag of sentences. One without any is an empty bag.

    Parameters
    ----------
    texts : iterable of str

    Examples
    --------
    >>> from raymiml import LabeledData, Texts
    >>> LabeledData(Texts(["An owl hoots. A wren sings.", "Rain."]), [["owl", "wren"], []])
    <LabeledData: 2 texts, 2 labels>
    """

    def __init__(self, texts: Iterable[str]) -> None:
        if isinstance(texts, str):
            raise InputError("Texts takes a list of texts. Put a single one in a list.")
        if hasattr(texts, "columns") or isinstance(texts, Mapping):
            raise InputError("Texts takes a list of texts. Give one column of this table.")
        super().__init__()
        for number, text in enumerate(texts, start=1):
            if not isinstance(text, str):
                raise InputError(f'text {number} is {text!r:.60}. Give a string, or "" for none.')
            self.append(Text(text))


def read_each_text(paths: list[str]) -> tuple[list[Text], list[str]]:
    """Give each file's text and its problem. One of the two is empty."""
    texts, problems = [Text("")] * len(paths), [""] * len(paths)
    for row, file in enumerate(prefetch(paths)):
        try:
            texts[row] = Text(read_text(file))
        except (InputError, FileNotFoundError) as error:
            problems[row] = str(error)
    return texts, problems


def read_texts(paths: list[str]) -> list[Text]:
    """Read text files, and name all that cannot be read."""
    texts, problems = read_each_text(paths)
    if errors := list(filter(None, problems)):
        raise InputError(
            f"{len(errors):,} of {counted(len(paths), 'text')} cannot be read. Replace them, take "
            "them off the list, or name their folder with --root:\n  " + "\n  ".join(errors)
        )
    record_documents(map(Location.of, paths))
    return texts


class TextKind(SampleKind):
    """Samples that are texts in memory. A caller may also give the paths of .txt files."""

    name, noun, default_method = "texts", "text", "imimlc"
    endings = (".txt",)
    has_instances = has_spans = joins_gaps = True
    encoder, encoder_settings = "raymiml.encoders.text_encoder:TextEncoder", ("encoder",)
    batch_size, shard_size = 256, 2048
    hints: ClassVar = {"pictures": PATHS_HINT}

    def check(self, X: Any, ids: list[str]) -> list[Text] | None:
        if not (paths := as_paths(X)):
            return None
        if any(isinstance(item, Text) for item in X):
            return [item if isinstance(item, Text) else Text(item) for item in X]
        return read_texts(paths) if all(map(self.has_name, paths)) else None

    def bag_sizes(self, X: Any) -> np.ndarray:
        return np.array([len(text.spans) for text in X])

    def fingerprint(self, X: Any) -> str:
        return digest([], X)

    def preview(self, sample: Any, span: Sequence[float], n_shown: int) -> str:
        if len(sample) <= _MAX_CHARACTERS:
            return sample
        start = max(0, int(span[0]) - _CHARACTERS_BEFORE)
        end = min(len(sample), start + _MAX_CHARACTERS)
        excerpt = "…" * (start > 0) + sample[start:end] + "…" * (end < len(sample))
        return f"[Characters {start + 1:,} to {end:,} of {len(sample):,}]\n{excerpt}"
