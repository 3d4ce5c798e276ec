"""What each launcher's variables mean. Nothing here opens a socket."""

import os
import random
import subprocess
import sys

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
HYDRA = {"PMI_RANK": "1", "PMI_SIZE": "3", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "3"}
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
ONE_TASK = SRUN | {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_STEP_NUM_TASKS": "1"}
ONE_TASK |= {"SLURM_STEP_NODELIST": "n01"}
ALONE = {"RANK": "0", "WORLD_SIZE": "1"}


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
        (ONE_TASK, WorldInfo(launch_id="srun/81.2")),
        (SRUN | ALONE | {"RINGCOMM_ADDRESS": "a:7"}, WorldInfo(rendezvous="a:7")),
        (ONE_TASK | HYDRA, WorldInfo(1, 3, 1, 3, launch_id=f"mpiexec/proxy-{os.getppid()}")),
        (
            HYDRA | {"MPI_LOCALNRANKS": "2", "MASTER_ADDR": "n01", "I_MPI_HYDRA_UUID": "1f"},
            WorldInfo(1, 3, 1, 2, "n01", launch_id="mpiexec/1f"),
        ),
        (
            SRUN | {"PMI_RANK": "5", "PMI_SIZE": "7"},
            WorldInfo(5, 7, 1, 2, "n01", launch_id="srun/81.2"),
        ),
        ({"PMI_RANK": "1", "PMI_SIZE": "3", "MASTER_ADDR": "n01"}, WorldInfo(1, 3, 0, 1, "n01")),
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
        *[({name: rank}, "RANK") for name in ("PMIX_RANK", "PALS_RANKID") for rank in "01"],
        ({"PMI_RANK": "1", "PMI_SIZE": "2"}, "MASTER_ADDR"),
        *[(HYDRA, name) for name in ("PMI_RANK", "PMI_SIZE")],
    ],
)
def test_a_missing_variable_is_named(read, variables, missing):
    with pytest.raises(ConfigurationError, match=rf"but {missing} is not|-x {missing}"):
        read(variables | {missing: ""})


def test_hydra_on_several_hosts_needs_rank_0s_address(read):
    with pytest.raises(ConfigurationError, match="-genv MASTER_ADDR"):
        read(HYDRA | {"MPI_LOCALNRANKS": "2"})


@pytest.mark.parametrize(
    "variables",
    [
        *[ALONE | larger for larger in (SRUN, MPI, HYDRA)],
        *[ONE_TASK | {name: "2"} for name in ("PMI_SIZE", "PMI_RANK", "PMIX_RANK", "WORLD_SIZE")],
    ],
)
def test_a_job_of_one_is_refused_beside_signs_of_a_larger_one(read, variables):
    with pytest.raises(ConfigurationError, match="describes a job of one rank, but"):
        read(variables)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows the order of launchers")
@pytest.mark.parametrize(
    ("outer", "inner", "expected"),
    [
        (ALONE, MPI, "1 of 3"),
        (TORCHRUN, HYDRA, "1 of 3"),
        (MPI, SRUN, "5 of 7"),
        (HYDRA, MPI | {"OMPI_COMM_WORLD_RANK": "2"}, "2 of 3"),
        (MPI, ALONE, "0 of 1"),
    ],
)
def test_the_variables_that_were_set_last_win(outer, inner, expected):
    show = (
        "from ringcomm import WorldInfo as W; w = W.from_env(); print(w.rank, 'of', w.world_size)"
    )
    settings = [f"{name}={value}" for name, value in inner.items()]
    command = ["sh", "-c", 'env "$@"; exit', "sh", *settings, sys.executable, "-c", show]
    assert subprocess.check_output(command, env=os.environ | outer, text=True).strip() == expected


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
