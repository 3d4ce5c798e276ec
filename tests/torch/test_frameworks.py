"""Unedited programs of other frameworks give Gloo's results with one variable set.

These need the `frameworks` extra.
"""

import json
import os
from pathlib import Path

import pytest

from tests.torch.test_starting import TORCHRUN, python

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(600)]
PROGRAMS = Path(__file__).with_name("programs")
RUN = ["-m", "ringcomm", "run", "-n", 2]
LAUNCHERS = {
    "accelerate": TORCHRUN,
    "trainer": TORCHRUN,
    "lightning": [],  # it starts the other rank itself
    "fabric": [],
    "lightning_strategies": [],
    "torchmetrics": [],
    "tensordict": [],
    "deepspeed": TORCHRUN,
    "megatron": TORCHRUN,
    "sharded_tensor": RUN,
}


@pytest.mark.parametrize("name", LAUNCHERS)
def test_the_results_are_gloos(name, tmp_path, monkeypatch, capsys):
    def run(replace):
        (folder := tmp_path / replace).mkdir()
        monkeypatch.setenv("RINGCOMM_REPLACE_GLOO", replace)
        monkeypatch.setenv("RESULTS", str(folder))
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        before = os.times()
        python(*LAUNCHERS[name], PROGRAMS / f"with_{name}.py", cwd=folder)
        *_, user, system, wall = (now - then for now, then in zip(os.times(), before, strict=True))
        with capsys.disabled():
            print(f"\n{name}, replace={replace}: {user + system:.1f} s of CPU in {wall:.1f} s")
        return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]

    for theirs, ours in zip(run("0"), run("1"), strict=True):
        assert theirs[:2] == ["gloo", ["ProcessGroup"]]
        assert ours[:2] == ["gloo", ["GlooStandIn"]]
        assert ours[2] == pytest.approx(theirs[2], rel=1e-5, abs=1e-7)
        assert any(ours[2])
