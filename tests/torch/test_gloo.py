"""Standing in for Gloo."""

import ctypes
import logging
import os
import time
from datetime import timedelta
from logging.handlers import BufferingHandler

import psutil
import pytest
import torch
import torch.distributed as dist

import ringcomm.torch
from ringcomm.rendezvous import monitor
from ringcomm.support import limits, system
from tests.launch.hosts import together
from tests.launch.processes import RINGCOMM, lines, write_script
from tests.torch.nursery import ENVIRONMENT, join, on_ranks, outwait, scratch
from tests.torch.test_starting import count_ranks, python

SCRIPT = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(x := torch.ones(1))
os.write(1, f"{dist.get_backend()} {type(dist.group.WORLD).__name__} {x.item()}\\n".encode())
"""


def is_ours(group):
    return isinstance(group, ringcomm.torch.ProcessGroupRingcomm)


def warnings():
    logging.getLogger("ringcomm").addHandler(handler := BufferingHandler(100))
    return lambda: [record.getMessage() for record in handler.buffer]


def test_an_unedited_script_under_ringcomm_run(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    done = python("-m", "ringcomm", "run", "-n", 2, "--no-prefix", "--replace-gloo", script)
    assert (done.stdout, done.stderr) == ("gloo GlooStandIn 2.0\n" * 2, "")


@on_ranks(2, backend="gloo")
def test_it_is_off_unless_asked_for(rank, size):
    assert not is_ours(dist.group.WORLD)
    ringcomm.torch.replace_gloo()
    assert is_ours(side := dist.new_group(backend="gloo"))
    assert count_ranks() == count_ranks(side) == size


@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo", None])
@on_ranks(2, backend=None, quiet=False)
def test_groups_look_as_gloos_do(rank, size, backend):
    def describe(name):
        join(rank, size, backend, name=name)
        groups = dist.group.WORLD, dist.new_group(), dist.new_group(backend="gloo")
        assert [is_ours(group) for group in groups] == [name == "ours"] * 3
        assert (dist.new_group([1]) == dist.GroupMember.NON_GROUP_MEMBER) == (rank == 0)
        questions = dist.get_backend, dist.get_backend_config, count_ranks
        answers = [[ask(group) for ask in questions] for group in groups], groups[2].name()
        dist.destroy_process_group()
        return answers

    theirs = describe("theirs")
    ringcomm.torch.replace_gloo()
    assert describe("ours") == theirs


@on_ranks(2, backend=None)
def test_what_stays_on_the_real_gloo_says_so_once(rank, size):
    from torch.testing._internal.distributed import fake_pg  # in NCCL's place

    ringcomm.torch.replace_gloo()
    logged = warnings()
    join(rank, size, "cpu:gloo,cuda:fake")
    world = dist.group.WORLD
    assert isinstance(world._get_backend(torch.device("cuda")), fake_pg.FakeProcessGroup)
    assert not is_ours(dist.new_group())
    assert count_ranks() == size
    assert ["stay on the real Gloo" in text for text in logged()] == [True]

    dist.new_group(backend="gloo").getBackendName()  # which makes a Gloo for DDP's logger
    for name in "ab":
        gloo = dist.ProcessGroupGloo(dist.PrefixStore(name, world.get_group_store()), rank, size)
        gloo.allreduce([x := torch.ones(1)]).wait()
        assert x == size
    _, direct = logged()
    assert f"made at {__file__}:" in direct
    assert "constructs ProcessGroupGloo itself" in direct


@on_ranks(2, backend=None)
def test_gloos_interface_is_used(rank, size):
    ringcomm.torch.replace_gloo()
    os.environ.update(GLOO_SOCKET_IFNAME="127.0.0.2,lo", RINGCOMM_TOKEN="hush-hush")
    join(rank, size, "gloo")
    assert "127.0.0.2" in {each.laddr.ip for each in psutil.Process().net_connections()}
    assert count_ranks() == size


def test_gloos_interface_is_used_by_nodes_that_have_no_token(tmp_path):
    listening = "import psutil; print([c.laddr.ip for c in psutil.Process().net_connections()])"
    script = write_script(tmp_path, SCRIPT + listening)
    env = {"RINGCOMM_TOKEN": None, "RINGCOMM_INSECURE": "1", "GLOO_SOCKET_IFNAME": "127.0.0.2"}
    with system.reserved_port() as port:
        run = [*RINGCOMM, "run", "--replace-gloo", "--nnodes=2", "--master-addr=127.0.0.1"]
        nodes = [[*run, f"--master-port={port}", f"--node-rank={n}", script] for n in range(2)]
        for done in together(*((node, ENVIRONMENT | env) for node in nodes)):
            assert "127.0.0.2" in "".join(lines(done))


@pytest.mark.parametrize("busy", [0, 1])
@on_ranks(2, backend=None)
def test_a_rank_that_holds_the_gil_is_named_and_waited_for(rank, size, busy):
    """It holds the GIL until it has been named, and then for longer than every shortened limit."""
    ringcomm.BackendConfig.heartbeat_timeout = 1
    monitor.WARN_AFTER = monitor._SURVEY_SECONDS = 0.5
    ringcomm.torch.replace_gloo()
    logged = warnings()
    join(rank, size, "gloo")
    outwait(rank, size, busy)
    if rank == busy:
        script = f"until [ -e {scratch()}/warned ]; do sleep 0.05; done; sleep 1"
        ctypes.PyDLL(None).system(script.encode())
    else:
        logging.getLogger("ringcomm").addHandler(
            logging.FileHandler(scratch() / "warned", delay=True)
        )
        time.sleep(0.2)
        limits.HANDSHAKE_SECONDS = 0.3  # it has not yet dialled the busy rank
    assert count_ranks() == size
    if rank != busy:
        assert [f"for rank {busy} in all_reduce" in text for text in logged()] == [True], logged()


@on_ranks(2, backend=None)
def test_only_rank_0_times_a_monitored_barrier(rank, size):
    ringcomm.torch.replace_gloo()
    join(rank, size, "gloo")
    time.sleep(0 if rank else 0.3)
    dist.monitored_barrier(timeout=timedelta(seconds=0.05 if rank else 30))
    assert count_ranks() == size
