import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

import ringcomm
from ringcomm.cli import main

QUICK = ["--rounds", "1", "--seconds", "0.002"]
ALONE = {"RANK": "0", "WORLD_SIZE": "1"}


def ringcomm_command(*arguments):
    command = [sys.executable, "-m", "ringcomm", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_json_from_ranks_that_it_starts():
    flags = ["-n", "3", "-s", "3K..12K", "--dtype", "int32", "--backend", "tcp", "--json"]
    run = json.loads(ringcomm_command("bench", "all_gather", "--algorithm", "ring", *flags, *QUICK))
    results = run.pop("results")
    assert run == {"collective": "all_gather", "ranks": 3, "dtype": "int32", "backend": "tcp"}
    assert [(each["bytes"], each["algorithm"], each["wrong"]) for each in results] == [
        (3072, "ring", 0),
        (12288, "ring", 0),
    ]
    for each in results:
        assert each["busbw"] == pytest.approx(each["bytes"] / each["seconds"] / 1e9 * 2 / 3)


def test_one_table_from_the_launchers_ranks():
    output = ringcomm_command("run", "-n", "3", "-m", "ringcomm", "bench", "-s", "64K", *QUICK)
    assert output.count("world size 3") == output.count("64 KiB") == 1


@pytest.mark.parametrize(
    "variables",
    [
        "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=3"
        " PMIX_NAMESPACE=job",
        "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=3 SLURM_JOB_ID=1 SLURM_STEP_ID=0"
        " SLURM_STEP_NODELIST=localhost",
        "JOB_COMPLETION_INDEX=0 WORLD_SIZE=3 MASTER_ADDR=127.0.0.1",
    ],
    ids=["mpirun", "srun", "kubernetes"],
)
def test_other_launchers_ranks_are_recognised(variables):
    env = dict(pair.split("=") for pair in variables.split())
    done = CliRunner().invoke(main, ["bench", "-n", "2", "-s", "1K", *QUICK], env=env)
    assert "the launcher has 3 ranks" in done.output


def test_a_wrong_result_fails_the_command(monkeypatch):
    real = ringcomm.ProcessGroup.scan

    async def off_by_one(self, x, **options):
        result = await real(self, x, **options)
        result[-1] += len(x) > 256
        return result

    monkeypatch.setattr(ringcomm.ProcessGroup, "scan", off_by_one)
    done = CliRunner().invoke(main, ["bench", "scan", "-s", "1K,4K", *QUICK], env=ALONE)
    assert done.exit_code == 1
    assert "results differ from numpy's at 4 KiB" in done.output


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["all_reduse"], "all_reduse"),
        (["-n", "0"], "--ranks"),
        (["-n", "2"], "the launcher has 1"),
        (["-s", "12Q"], "'12Q' is not a size"),
        (["-s", "0"], "'0' is not a size"),
        (["-s", "1K.."], "'' is not a size"),
        (["-s", "1M..1K"], "runs backwards"),
        (["-s", "9999G"], "goes up to 64 GiB"),
        (["--dtype", "object"], "--dtype"),
        (["--seconds", "nan"], "--seconds"),
        (["barrier", "--algorithm", "ring"], "barrier has no algorithm 'ring': use dissemination"),
    ],
)
def test_bad_flags_are_refused(arguments, complaint):
    done = CliRunner().invoke(main, ["bench", *arguments], env=ALONE)
    assert done.exit_code == 2
    assert complaint in done.output


def test_a_terminal_gets_a_progress_bar_apart_from_the_json():
    command = [sys.executable, "-m", "ringcomm", "bench", "-s", "1K,4K", "--json", *QUICK]
    terminal = os.environ | {"FORCE_COLOR": "1", "TERM": "xterm"}
    done = subprocess.run(command, env=terminal, capture_output=True, text=True, check=True)
    assert "  0%" in done.stderr
    assert "100%" in done.stderr
    assert len(json.loads(done.stdout)["results"]) == 2
