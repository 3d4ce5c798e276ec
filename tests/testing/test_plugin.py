"""The fixtures, as a project that has ringcomm installed meets them."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PLUGIN = PROJECT["entry-points"]["pytest11"]["ringcomm"]

USER = """
import asyncio, numpy as np, pytest

async def total(group):
    return int(await group.all_reduce(np.array(group.rank + 1)))

@pytest.mark.ringcomm(3)
@pytest.mark.asyncio
async def test_async(ringcomm_groups):
    assert await asyncio.gather(*map(total, ringcomm_groups)) == [6] * 3

def test_plain(ringcomm_groups):
    async def main():
        return await asyncio.gather(*map(total, ringcomm_groups))
    assert asyncio.run(main()) == asyncio.run(main()) == [3, 3]

@pytest.mark.ringcomm(ranks=4, seeds=3, latency=1.0)
def test_simulated(ringcomm_simulation):
    if ringcomm_simulation.seed == 2:
        ringcomm_simulation.kill(1, at="all_reduce")
    assert ringcomm_simulation.run(total) == [10] * 4
    assert ringcomm_simulation.elapsed > 4
"""


def run_pytest(folder, source, *options):
    (folder / "test_user.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "-Werror", "-p", PLUGIN, *options]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(ROOT)}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_the_fixtures_work_and_a_failing_seed_can_be_run_alone(tmp_path):
    with_asyncio = [
        "-p",
        "pytest_asyncio.plugin",
        "-o",
        "asyncio_default_fixture_loop_scope=function",
    ]
    output = run_pytest(tmp_path, USER, *with_asyncio).stdout
    assert "1 failed, 4 passed" in output
    assert "test_simulated[seed2]" in output
    assert "Simulation(seed=2) replays this" in output
    alone = run_pytest(tmp_path, USER, *with_asyncio, "-k", "simulated", "--ringcomm-seed", "2")
    assert "1 failed, 2 deselected" in alone.stdout


CASES = """
import pytest
mark = pytest.mark.ringcomm

@mark(seeds=2, latency=1.0)
@pytest.mark.parametrize(
    "n", [2, pytest.param(3, marks=mark(3, seeds=4)), pytest.param(4, marks=mark(ranks=4, seeds=1))]
)
def test_case(ringcomm_simulation, n):
    async def size(group):
        return group.world_size
    assert ringcomm_simulation.run(size) == [n] * n
    assert ringcomm_simulation.elapsed > 1
    print(f"<{n} {ringcomm_simulation.seed}>")
"""
UNSEEN = """
@pytest.fixture(params=[pytest.param(1, marks=mark(seeds=3))])
def number():
    pass

def test_unseen(ringcomm_simulation, number):
    pass
"""


def test_a_parameter_s_mark_gives_it_its_own_seeds_or_is_refused(tmp_path):
    output = run_pytest(tmp_path, CASES, "-s").stdout
    assert "7 passed in" in output
    assert sorted(re.findall(r"<(.*)>", output)) == [
        "2 0",
        "2 1",
        "3 0",
        "3 1",
        "3 2",
        "3 3",
        "4 0",
    ]
    assert "seeds=3 is read only from" in run_pytest(tmp_path, CASES + UNSEEN).stderr


def test_a_project_that_does_not_use_them_does_not_load_numpy(tmp_path):
    source = (
        f"from sys import modules as m\ndef test(): assert {PLUGIN!r} in m and 'numpy' not in m"
    )
    assert "1 passed" in run_pytest(tmp_path, source).stdout


def test_the_kit_does_not_load_pytest():
    code = "import sys; from ringcomm.testing import *; assert 'pytest' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
