"""Generated backgrounds are made only for the fits that learn from them."""

import pytest
import soundfile

from raymiml import IMIMLC
from raymiml.core import progress
from tests import media


@pytest.mark.parametrize(
    ("settings", "is_generated", "is_advised"),
    [({}, True, True), ({"recipe": "paper"}, False, True), ({"exclusive": True}, False, False)],
)
def test_a_fit_without_backgrounds_neither_encodes_nor_mentions_them(
    settings, is_generated, is_advised, tmp_path, caplog
):
    labels, stages = list(media.PITCHES) * 3, []
    paths = [tmp_path / f"{n}.wav" for n in range(len(labels))]
    for n, label in enumerate(labels):
        soundfile.write(paths[n], media.sound([(label, 1)], seed=n), 8000)
    with caplog.at_level("INFO", "raymiml"), progress.listening(stages.append):
        IMIMLC(**settings, **media.SOUND).fit(paths, [[label] for label in labels])
    assert any(stage.name == "Generating backgrounds" for stage in stages) == is_generated
    assert ("Add a dozen recordings without any label" in caplog.text) == is_advised
    assert "backgrounds" not in caplog.text.lower()
