import pytest


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write files by relative name into the current folder. A bare name gets no content."""
    monkeypatch.chdir(tmp_path)

    def write(*empty, files=None):
        for name, content in (dict.fromkeys(empty, "") | (files or {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content, encoding="utf-8")

    return write
