"""One script with a bare `connect()`, under the real launchers."""

import contextlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bench.namespaces import network
from tests.launch.hosts import TOKEN, findings, named, needs_namespaces, probe, together
from tests.launch.processes import lines, started, wait_until, write_script

pytestmark = needs_namespaces
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
MPIRUN = shutil.which("mpirun", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
HYDRA = shutil.which("mpiexec.hydra")
needs_hydra = pytest.mark.skipif(not HYDRA, reason="needs MPICH or Intel MPI")
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
needs_mpirun = pytest.mark.skipif(not MPIRUN, reason="needs Open MPI")


@pytest.fixture
def nodes(tmp_path):
    """Command prefixes for the hosts n01 and n02."""
    with network(2) as hosts:
        known = {f"n0{index + 1}": host.address for index, host in enumerate(hosts)}
        yield [named(host, tmp_path, name, known) for host, name in zip(hosts, known, strict=True)]


def two_jobs_on_one_host(launcher, tmp_path, variables=None):
    one, other = together(*[([*launcher, *probe(tmp_path), scale], variables) for scale in (1, 10)])
    for facts in findings([one], 2) + findings([other], 2, 10):
        assert {ip for ip, _ in facts["listening"]} == {"127.0.0.1"}
        assert facts["local"] == [facts["rank"], 2]


@needs_torch
def test_torchrun(nodes, tmp_path):
    launcher = [*nodes[0], *TORCHRUN, "--standalone", "--nproc-per-node", 2, "--no-python"]
    two_jobs_on_one_host(launcher, tmp_path)


@needs_torch
@pytest.mark.parametrize("backend", ["static", "c10d"])
def test_torchrun_on_two_nodes_with_a_restart(nodes, tmp_path, backend):
    source = """
        import os, pathlib, ringcomm.sync
        mark = pathlib.Path(__file__ + ".crashed")
        for _ in range(2):
            with ringcomm.sync.connect() as group:
                crash = group.broadcast_object(not mark.exists())
                if crash and group.rank == 1:
                    mark.touch()
                    os._exit(1)
                os.write(1, b"%r\\n" % group.all_gather_object(group.rank))
    """
    options = ["--nnodes", 2, "--nproc-per-node", 2, "--max-restarts", 3]
    options += ["--rdzv-backend", backend, "--rdzv-endpoint", "n01:29500"]
    script = write_script(tmp_path, source)
    jobs = [
        ([*n, *TORCHRUN, *options, "--node-rank", i, script], TOKEN) for i, n in enumerate(nodes)
    ]
    for done in together(*jobs):
        assert lines(done) == ["[0, 1, 2, 3]"] * 4
    assert Path(f"{script}.crashed").exists()


@needs_mpirun
def test_mpirun(nodes, tmp_path):
    launcher = [*nodes[0], MPIRUN, "--allow-run-as-root", "--oversubscribe", "-n", 2]
    two_jobs_on_one_host(launcher, tmp_path)


@needs_mpirun
def test_mpirun_on_two_nodes(nodes, tmp_path):
    ssh = tmp_path / "enter"
    ssh.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(map(str, nodes[1]))} sh -c "$*"\n')
    ssh.chmod(0o700)
    options = ["--allow-run-as-root", "--prtemca", "plm_ssh_agent", ssh, "-H", "n01:2,n02:2"]
    options += ["--bind-to", "none", "-x", "RINGCOMM_TOKEN", "-x", "MASTER_ADDR=n01"]
    ranks = findings(together(([*nodes[0], MPIRUN, *options, *probe(tmp_path)], TOKEN)), 4)
    assert [facts["local"] for facts in ranks] == [[0, 2], [1, 2]] * 2


@needs_hydra
def test_hydra_inside_a_slurm_step_and_around_a_script(nodes, tmp_path):
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_PROCID": "0"}
    step |= {"SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_NODELIST": "n01"}
    launcher = [*nodes[0], HYDRA, "-launcher", "fork", "-hosts", "n01", "-n", 2]
    two_jobs_on_one_host([*launcher, "sh", "-c", '"$@"; exit', "sh"], tmp_path, step)


@needs_hydra
def test_hydra_on_two_nodes(nodes, tmp_path):
    ssh = tmp_path / "enter"
    skip = 'while [ "$1" != n02 ]; do shift; done; shift'
    ssh.write_text(f'#!/bin/sh\n{skip}\nexec {shlex.join(map(str, nodes[1]))} sh -c "$*"\n')
    ssh.chmod(0o700)
    options = ["-launcher", "ssh", "-launcher-exec", ssh, "-hosts", "n01,n02", "-ppn", 2, "-n", 4]
    options += ["-genv", "MASTER_ADDR", "n01"]
    ranks = findings(together(([*nodes[0], HYDRA, *options, *probe(tmp_path)], TOKEN)), 4)
    assert [facts["local"] for facts in ranks] == [[0, 2], [1, 2]] * 2


def test_hydras_variables_set_by_a_shell_in_place_of_its_proxy(nodes, tmp_path):
    rank = """PMI_RANK=$r MPI_LOCALRANKID=$r sh -c '"$@"; exit' sh "$@" """
    launcher = [*nodes[0], "sh", "-c", f"for r in 0 1; do {rank} & done; wait", "sh"]
    two_jobs_on_one_host(launcher, tmp_path, {"PMI_SIZE": "2", "MPI_LOCALNRANKS": "2"})


SLURM_CONF = """
ClusterName=test
SlurmctldHost=n01
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool-%n
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd-%n.pid
SlurmctldLogFile={0}/slurmctld.log
SlurmdLogFile={0}/slurmd-%n.log
NodeName=n[01-02] CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.mark.skipif(not shutil.which("slurmctld"), reason="needs Slurm's daemons")
def test_slurm(nodes, tmp_path):
    (tmp_path / "slurm.conf").write_text(SLURM_CONF.format(tmp_path))
    # Nothing above uses cgroups; naming a version only keeps slurmd from looking for them.
    (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    for name in ("spool-n01", "spool-n02"):
        (tmp_path / name).mkdir()
    conf = {"SLURM_CONF": str(tmp_path / "slurm.conf")}
    quiet = {"env": conf, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}

    def states():
        [done] = together(([*nodes[0], "sinfo", "-hNo", "%t"], conf))
        return done.stdout.split()

    with contextlib.ExitStack() as daemons:
        daemons.enter_context(started(*nodes[0], "slurmctld", "-D", **quiet))
        for node in nodes:
            daemons.enter_context(started(*node, "slurmd", "-D", **quiet))
        wait_until(lambda: states() == ["idle", "idle"])
        two_jobs_on_one_host([*nodes[0], "srun", "-w", "n01", "-N1", "-n2"], tmp_path, conf)
        uneven = [*nodes[0], "srun", "-N2", "-n3", *probe(tmp_path)]
        ranks = findings(together((uneven, conf | TOKEN)), 3)
        assert [facts["local"] for facts in ranks] == [[0, 2], [1, 2], [0, 1]]
        [done] = together(([*nodes[0], "salloc", "-n2", *probe(tmp_path)], conf))
        assert "start the script with `srun`" in done.stderr


def test_plain_variables_as_in_an_indexed_job(nodes, tmp_path):
    shared = TOKEN | {"WORLD_SIZE": "2", "MASTER_ADDR": "n01"}
    jobs = [
        ([*node, *probe(tmp_path), port], shared | {rank: str(index), "MASTER_PORT": str(port)})
        for port, rank in [(29500, "RANK"), (29501, "JOB_COMPLETION_INDEX")]
        for index, node in enumerate(nodes)
    ]
    results = together(*jobs)
    findings(results[:2], 2, 29500)
    findings(results[2:], 2, 29501)


def test_a_port_mapper_steps_past_another_jobs(nodes, tmp_path):
    """With a range no wider than the ports it may take, every job's mapper wants the same one."""
    source = """
        import asyncio
        from ringcomm.transport.address import Address
        from ringcomm.rendezvous.port_mapper import PortMapper
        async def main():
            mappers = [PortMapper(f"job {i}", "n01", range(30000, 30004)) for i in range(4)]
            for i in range(3):
                await mappers[i].publish(Address("0.0.0.0", 100 + i))
            print([(await mapper.look_up(10)).port for mapper in mappers[:3]])
            await mappers[3].look_up(0.2)
        asyncio.run(main())
    """
    [done] = together(([*nodes[0], sys.executable, write_script(tmp_path, source)], {}))
    assert done.stdout == "[100, 101, 102]\n"
    assert "looking for rank 0 on n01:30000-30003" in done.stderr


def test_a_port_mapper_tries_all_the_taken_ports_at_once(nodes, tmp_path):
    """The strangers there say nothing, and hang up only once each of them has been called."""
    source = """
        import asyncio
        from ringcomm.rendezvous import port_mapper
        from ringcomm.transport.address import Address
        port_mapper._READ_SECONDS = 600
        async def main():
            all_called = asyncio.Barrier(3)
            async def stranger(_, writer):
                await all_called.wait()
                writer.close()
            for port in range(30000, 30003):
                await asyncio.start_server(stranger, "0.0.0.0", port)
            mapper = port_mapper.PortMapper("job", "n01", range(30000, 30004))
            await asyncio.wait_for(mapper.publish(Address("0.0.0.0", 100)), 20)
            print((await mapper.look_up(20)).port)
        asyncio.run(main())
    """
    [done] = together(([*nodes[0], sys.executable, write_script(tmp_path, source)], {}))
    assert done.stdout == "100\n"
