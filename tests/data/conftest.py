import pytest

from ringcomm.data import sources
from tests.data.corpora import save_tokenizer


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setattr(sources, "BLOCK_BYTES", 20)  # in this process only
    save_tokenizer(tmp_path / "tok")
