import pytest

from tests.gpu import stand_in


@pytest.fixture
def cards(monkeypatch):
    """Stand-in GPUs, with Gloo for their library."""
    return stand_in.install(monkeypatch.setattr)
