"""What a type checker makes of users' code, and of the manual's. One run of mypy checks it all."""

import re
import subprocess
import sys

import pytest

from tests.test_docs import ROOT, SAMPLES

PROGRAM = """
from typing import assert_type

import numpy as np
import numpy.typing as npt

import ringcomm

Floats = npt.NDArray[np.float32]


async def awaited(group: ringcomm.ProcessGroup, x: Floats) -> None:
    assert_type(await group.all_reduce(x), Floats)
    assert_type(await group.broadcast({"x": x}), dict[str, Floats])
    assert_type(await group.recv(0, out=x), Floats)
    assert_type(await group.start.all_reduce(x), Floats)
    assert_type(await group.split(0), ringcomm.ProcessGroup)
    assert_type(await group.split(0 if group.rank else None), ringcomm.ProcessGroup | None)
    await group.all_reduce(x, op="summ")  # arg-type
    group.barrier()  # unused-coroutine
    ringcomm.conect()  # attr-defined


def blocking(group: ringcomm.sync.ProcessGroup, x: Floats) -> None:
    assert_type(group.all_reduce(x), Floats)
    assert_type(group.reduce(x), Floats | None)
    assert_type(group.start.all_reduce(1.5).wait(), float)
    group.start.all_reduce(x, op="summ")  # arg-type
    group.send(x, 1, synch=True)  # call-arg
"""


@pytest.mark.timeout(600)
def test_types_are_kept_mistakes_are_caught_and_the_samples_pass(tmp_path):
    """It uses the project's settings, and so shares its cache with the check of the source."""
    pytest.importorskip("mypy")
    pytest.importorskip("torch")
    files = {"program": PROGRAM} | {each.id.replace("-", "_"): each.values[0] for each in SAMPLES}
    for name, code in files.items():
        (tmp_path / f"{name}.py").write_text(code, "utf-8")
    command = sys.executable, "-m", "mypy", "--strict", *tmp_path.iterdir()
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    found = re.findall(r"(\w+)\.py:(\d+): error: .*\[([\w-]+)\]$", output, re.M)
    marks = enumerate((line.partition("  # ")[2] for line in PROGRAM.splitlines()), 1)
    assert found == [("program", str(line), code) for line, code in marks if code], output
