import pytest
import torch

from tests.gpu import stand_in


@pytest.fixture
def cards(monkeypatch):
    """The rig's GPUs, or else stand-ins. Nothing may touch a GPU that holds no tensor."""
    yield stand_in.install(monkeypatch.setattr)
    assert not (stand_in.ON_RIG and torch._C._cuda_hasPrimaryContext(0))
