# ruff: noqa: RUF001
from time import process_time
from timeit import repeat

import pytest

from raymiml import IMIMLC, LabeledData, Texts, read_dataset
from raymiml.core.errors import InputError
from raymiml.data.kinds.texts import MAX_SENTENCE_LENGTH, TEXT_RULES, Text


@pytest.mark.parametrize(
    "sentences",
    [
        ["Owls hoot.", "Do wrens?", '"Yes!"', "p53 is not a bird."],
        ["Dr. Wren et al. saw 3.5 owls, e.g. S. aluco (Fig. 2).", "They left."],
        ["no capitals here.", "none here either."],
        ["Spaced tokens end here .", "miRNAs follow ."],
        ["フクロウが鳴く。", "雨だ。"],
        ["उल्लू बोला।", "रात हुई ॥", "हवा चली |", "सुबह हुई"],
        ["هل نامت البومة؟", "نعم.", "الو بولا۔", "رات ہوئی۔"],
        ["Բուն կանչեց։", "Գիշեր է:", "Անձրև է"],
        ["ጉጉት ጮኸ።", "ሌሊት ነው፡፡", "ዝናብ አለ፧", "አዎ"],
        ["ညမှာ၊ ဇီးကွက် အော်တယ်။", "មានភ្លៀង។", "ཆར་པ་འབབ།", "မိုးရွာတယ်။"],
        ["Πού είναι;", "Εδώ.", "TNF-α; IL-6 and a | b: c."],
        ["ბუ NATO-ში კივის.", "ღამეა."],
        ["«Сова кричит.»", "„Es regnet.“", "« Il pleut. »", "Oui."],
    ],
)
def test_sentences_and_their_spans(sentences):
    text = Text(f"  {' '.join(sentences)}\n")
    assert [text[start:end] for start, end in text.spans] == sentences


@pytest.mark.parametrize(
    "sentences",
    [
        ["真的吗？！", "“下雨了。”", "“对!”", "走吧"],
        ["値は３．５である．", "次へ｡", "終わり"],
        ["रात हुई।", "हवा चली।"],
    ],
)
def test_some_scripts_need_no_space_after_a_sentence(sentences):
    text = Text("".join(sentences))
    assert [text[start:end] for start, end in text.spans] == sentences


@pytest.mark.parametrize(
    "piece", ["a." + " " * 60, "क। ", ".", "。", "\n ", ".)", "中!"], ids=range(7)
)
def test_splitting_takes_linear_time(piece):
    def seconds(n_pieces):
        text = Text(piece * n_pieces)
        return min(
            repeat(lambda: text.find_spans(TEXT_RULES), timer=process_time, repeat=2, number=1)
        )

    assert seconds(16_000) < 64 * seconds(1000)


def test_paragraphs_part_sentences_and_a_wrapped_line_does_not():
    assert Text("A title\r\n\r\nA wrapped\nline").spans == [(0, 7), (11, 25)]
    assert Text(" \n").spans == []


@pytest.mark.parametrize("word", ["owl ", "x"])
def test_a_stretch_without_an_end_is_cut_and_loses_nothing(word):
    text = Text(word * 3000)
    assert max(end - start for start, end in text.spans) <= MAX_SENTENCE_LENGTH
    assert "".join(text[a:b] for a, b in text.spans).replace(" ", "") == text.replace(" ", "")


def test_a_column_of_texts_keeps_each_cell_as_it_is(tmp_path):
    rows = (
        'title,abstract,year,tags\nA,"  Two, lines.\nHere.",2001,owl\nB,,2002,wren\nC,=1+1,2003,owl'
    )
    (file := tmp_path / "papers.csv").write_text(rows)
    data = read_dataset(file, text="abstract")
    assert [text.strip() for text in data.X] == ["Two, lines.\nHere.", "", "=1+1"]
    assert (data.kind, data.ids, data.label_names) == ("texts", ["1", "2", "3"], ["owl", "wren"])


def test_rows_with_one_id_are_one_text_and_ballots_repeat_theirs():
    rows = {"id": ["a", "a", "b"], "text": ["One.", "Two.", "Three."], "labels": ["x", "x", "y"]}
    assert read_dataset(rows, text="text").X == ["One.\n\nTwo.", "Three."]
    votes = {"text": ["One.", "Two."] * 3, "who": [*"aabbcc"], "labels": ["owl", "wren"] * 3}
    data = read_dataset(votes, text="text", annotator="who")
    assert (data.X, data.Y.tolist()) == (["One.", "Two."], [[1, 0], [0, 1]])


def test_a_list_of_text_files(tmp_path):
    (tmp_path / "a.txt").write_text("\ufeffOne."), (tmp_path / "b.txt").write_text("Two.")
    (listed := tmp_path / "list.csv").write_text("file,tags\na.txt,owl\nb.txt,wren")
    assert (
        read_dataset(listed).X
        == LabeledData([tmp_path / "a.txt", tmp_path / "b.txt"]).X
        == ["One.", "Two."]
    )
    (tmp_path / "a.txt").write_bytes(b"\xff"), (tmp_path / "b.txt").unlink()
    with pytest.raises(InputError, match=r"(?s)2 of 2 texts.*a.txt.*UTF-8.*b.txt"):
        read_dataset(listed)


def test_bare_strings_are_paths_and_the_message_names_the_way_in():
    with pytest.raises(InputError, match=r"Texts\("):
        IMIMLC().fit(["An owl hoots.", "A wren sings."], [[1], [0]])
    with pytest.raises(InputError, match="text 2 is None"):
        Texts(["One.", None])
