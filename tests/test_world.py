"""What each launcher's variables mean. Nothing here opens a socket."""

import os
import random

import pytest

from ringcomm.errors import ConfigurationError
from ringcomm.world import WorldInfo, first_host

PLAIN = {"RANK": "2", "WORLD_SIZE": "4", "MASTER_ADDR": "job-0.job", "MASTER_PORT": "1234"}
TORCHRUN = PLAIN | {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "none"}
MPI = {
    "OMPI_COMM_WORLD_RANK": "1",
    "OMPI_COMM_WORLD_SIZE": "3",
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "3",
    "PMIX_NAMESPACE": "prterun-a-7@1",
}
BATCH = {"SLURM_JOB_ID": "81", "SLURM_PROCID": "0", "SLURM_NTASKS": "7"}
SRUN = BATCH | {
    "SLURM_STEP_ID": "2",
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_STEP_NODELIST": "n[01-03,07]",
    "SLURM_STEP_TASKS_PER_NODE": "2(x3),1",
}


@pytest.fixture
def read(monkeypatch):
    def read(variables):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", variables)
            return WorldInfo.from_env()

    return read


@pytest.mark.parametrize(
    ("variables", "world"),
    [
        ({}, WorldInfo()),
        ({"JOB_COMPLETION_INDEX": "3"}, WorldInfo()),
        (BATCH | {"SLURM_NTASKS": "1"}, WorldInfo()),
        (PLAIN, WorldInfo(2, 4, 0, 1, "job-0.job", 1234)),
        (
            PLAIN | {"RANK": "", "JOB_COMPLETION_INDEX": "3"},
            WorldInfo(3, 4, 0, 1, "job-0.job", 1234),
        ),
        (TORCHRUN, WorldInfo(2, 4, 0, 2, "job-0.job", 1234, launch_id="torchrun/1234")),
        (SRUN | TORCHRUN, WorldInfo(2, 4, 0, 2, "job-0.job", 1234, launch_id="torchrun/1234")),
        (MPI, WorldInfo(1, 3, 1, 3, launch_id="mpirun/prterun-a-7@1")),
        (SRUN | MPI, WorldInfo(1, 3, 1, 3, launch_id="mpirun/prterun-a-7@1")),
        (SRUN, WorldInfo(5, 7, 1, 2, "n01", launch_id="srun/81.2")),
        (
            SRUN | {"WORLD_SIZE": "7", "MASTER_ADDR": "n01-ib"},
            WorldInfo(5, 7, 1, 2, "n01-ib", launch_id="srun/81.2"),
        ),
        (SRUN | {"SLURM_STEP_NODELIST": "n01"}, WorldInfo(5, 7, 1, 7, launch_id="srun/81.2")),
    ],
)
def test_variables(read, variables, world):
    assert read(variables) == world


def test_what_is_written_is_read_back(read):
    world = WorldInfo(5, 8, 1, 4, "a", 99, rendezvous="a:7", late=True)
    assert read(SRUN | world.to_env()) == world


@pytest.mark.parametrize(
    ("variables", "missing"),
    [
        *[(PLAIN, name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")],
        *[(TORCHRUN, name) for name in ("MASTER_ADDR", "MASTER_PORT")],
        *[(MPI, name) for name in ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")],
        *[(SRUN, name) for name in ("SLURM_PROCID", "SLURM_STEP_NODELIST", "SLURM_JOB_ID")],
        (MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, "MASTER_ADDR"),
        (BATCH, "SLURM_STEP_ID"),
        *[({name: "2"}, "RANK") for name in TORCHRUN if name not in ("RANK", "MASTER_PORT")],
        *[({name: "2"}, "OMPI_COMM_WORLD_RANK") for name in MPI if "LOCAL" in name],
        ({"SLURM_STEP_NUM_TASKS": "2"}, "SLURM_STEP_ID"),
        ({"PMI_SIZE": "2"}, "RANK"),
    ],
)
def test_a_missing_variable_is_named(read, variables, missing):
    with pytest.raises(ConfigurationError, match=rf"but {missing} is not|-x {missing}"):
        read(variables | {missing: ""})


@pytest.mark.parametrize("value", ["two words", "-1 ", "n[3"])
@pytest.mark.parametrize(
    ("variables", "name"),
    [
        *[(TORCHRUN, name) for name in TORCHRUN if name.endswith(("RANK", "SIZE", "PORT"))],
        *[(MPI, name) for name in MPI if name.startswith("OMPI")],
        *[
            (SRUN, name)
            for name in sorted(SRUN.keys() - {"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_NTASKS"})
        ],
    ],
)
def test_a_malformed_variable_is_named(read, variables, name, value):
    with pytest.raises(ConfigurationError, match=f"^{name}"):
        read(variables | {name: value})


def test_node_lists():
    assert first_host("n[01-03,07]") == "n01"
    assert first_host("login,n[1-2]") == "login"
    assert first_host("rack[2-3]-n[007,9].ib,gpu5") == "rack2-n007.ib"
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices("n1-,[]", k=rng.randint(1, 9)))
        try:
            host = first_host(text)
        except ValueError:
            continue
        assert host
        assert not set(host) & set(",[]")
