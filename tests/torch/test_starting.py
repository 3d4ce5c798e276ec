"""Starting and ending, under each launcher and each way of finding the store."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import ringcomm.torch
from ringcomm.config.checks import generate_token
from ringcomm.support import system, users
from ringcomm.torch import bootstrap
from tests.torch.nursery import ENVIRONMENT, REPOSITORY, join, on_ranks, outwait, scratch

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def python(*arguments, cwd=REPOSITORY):
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | ENVIRONMENT
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def count_ranks(group=None):
    dist.all_reduce(x := torch.ones(1), group=group)
    return x.item()


def test_importing_torch_loads_nothing_that_could_break(tmp_path):
    (tmp_path / "ringcomm.py").write_text("raise SystemExit('a script that shadows the package')")
    script = "import torch; print(torch.distributed.is_backend_available('ringcomm'))"
    done = python("-c", script, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_the_example_under_ringcomm_run():
    done = python("-m", "ringcomm", "run", "-n", 2, "examples/ddp.py")
    assert "learned [1.0, 2.0, 3.0]" in done.stdout


def test_torchrun_restarts_after_a_crash(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("""
import os, torch, torch.distributed as dist
dist.init_process_group("ringcomm")
dist.barrier()
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
if attempt == "0" and dist.get_rank() == 1:
    os._exit(3)
dist.all_reduce(x := torch.ones(1))
os.write(1, f"attempt {attempt}: {x.item()}\\n".encode())
""")
    assert python(*TORCHRUN, "--max-restarts=1", script).stdout == "attempt 1: 2.0\n" * 2


def test_spawned_ranks_exit_cleanly_with_work_in_flight(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("""
import os, sys, time, torch, torch.distributed as dist

def slowly(future):
    time.sleep(0.2)
    os.write(1, b"%d " % future.value()[0].sum().item())  # one write, as the ranks share a pipe

def main(rank, store):
    dist.init_process_group("ringcomm", store, rank=rank, world_size=2)
    dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().then(slowly)

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (sys.argv[1],), 2)
""")
    done = python(script, f"file://{tmp_path}/store")
    assert (done.stdout, done.stderr) == ("2097152 " * 2, "")


@pytest.mark.parametrize("method", ["env", "tcp"])
def test_joining_again_at_once_on_one_port(nursery, method):
    with system.reserved_port() as port:
        join_again(nursery, method=method, port=port)


@on_ranks(3, backend=None)
def join_again(rank, size, method, port):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    url = "env://" if method == "env" else f"tcp://127.0.0.1:{port}"
    for _ in range(5):
        dist.init_process_group("ringcomm", url, timedelta(seconds=20), size, rank)
        assert count_ranks() == count_ranks(dist.new_group()) == size
        dist.destroy_process_group()


@on_ranks(2, backend=None)
def test_a_store_with_the_remains_of_failed_attempts(rank, size):
    store = dist.FileStore(str(scratch() / "store"))
    for turn in range(size):
        if rank == turn:
            brief = timedelta(seconds=0.1)
            with pytest.raises(dist.DistStoreError):
                dist.init_process_group("ringcomm", None, brief, size, rank, store)
            store.set(f"tried {turn}", "")
        store.wait([f"tried {turn}"])
    dist.distributed_c10d._world.group_count = 0
    for turn in range(size):
        time.sleep(0.1 * (rank == turn))
        dist.init_process_group("ringcomm", store=store, rank=rank, world_size=size)
        assert count_ranks() == size
        dist.destroy_process_group()


@on_ranks(2, backend=None)
def test_one_host_stays_on_loopback_and_leaves_nothing_behind(rank, size):
    me = psutil.Process()
    for attempt in range(2):  # the first also starts what lasts as long as the process
        before = me.num_fds(), {thread.id for thread in me.threads()}
        join(rank, size, name=f"store {attempt}")
        dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().wait()
        assert {each.laddr.ip for each in me.net_connections()} == {"127.0.0.1"}
        dist.destroy_process_group()
        time.sleep(0.1)
    deadline = time.monotonic() + 10  # a thread that has been joined may be listed a little longer
    while me.num_fds() != before[0] or {thread.id for thread in me.threads()} - before[1]:
        assert time.monotonic() < deadline, (before, me.num_fds(), me.threads())
        time.sleep(0.01)


@on_ranks(2, backend=None)
def test_a_token_from_the_environment_stays_out_of_the_store(rank, size):
    os.environ["RINGCOMM_TOKEN"] = "hush-hush"
    join(rank, size)
    assert count_ranks() == size
    assert b"127.0.0.1" in (contents := (scratch() / "store").read_bytes())
    assert b"hush-hush" not in contents


@pytest.mark.parametrize("variable", ["GLOO_SOCKET_IFNAME", "RINGCOMM_TCP_INTERFACE"])
@on_ranks(2, backend=None)
def test_on_one_host_only_the_same_user_gets_in(rank, size, variable):
    ringcomm.torch.replace_gloo()
    os.environ[variable] = "127.0.0.2"
    with mock.patch.object(users, "key_for", wraps=users.key_for) as asked_who:
        join(rank, size, "gloo")
    assert count_ranks() == size
    assert asked_who.called
    assert dist.group.WORLD._group.config.token is None
    assert {each.laddr.ip for each in psutil.Process().net_connections()} == {"127.0.0.1"}


@pytest.mark.parametrize("misled", [0, 1])
def test_the_store_cannot_open_a_job_on_one_host(monkeypatch, misled):
    for name, value in {"RANK": misled, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    far = bootstrap._Request("key", False, "", None)
    monkeypatch.setattr(bootstrap, "_collect_requests", lambda *_: [far])
    monkeypatch.setattr(bootstrap, "_await_reply", lambda *_: [["127.0.0.1"], 1, False, "token"])
    config = ringcomm.BackendConfig()
    with pytest.raises(ringcomm.ConfigurationError, match="all ranks on one host"):
        bootstrap.join_options(dist.HashStore(), misled, 2, config)
    assert config.token is None


@pytest.mark.parametrize("launched", [[0, 1], [0], [1]])
@on_ranks(2, backend=None)
def test_ranks_of_jobs_that_were_launched_apart(rank, size, launched):
    if rank in launched:
        os.environ.update(RINGCOMM_TOKEN=generate_token(), RINGCOMM_WORKER_ID=f"0/{rank}")
        os.environ.update(RINGCOMM_ADDRESS=f"127.0.0.1:{rank}", WORLD_SIZE="2")
    join(rank, size)
    assert count_ranks() == size


@pytest.mark.frameworks
def test_a_trainer_and_its_server_under_two_launchers(tmp_path):
    (script := tmp_path / "script.py").write_text("""
import sys, torch, torch.distributed as dist
from datetime import timedelta
from torch.distributed.distributed_c10d import _new_process_group_helper as new
dist.init_process_group("gloo")
store, me = dist.FileStore(sys.argv[1]), int(sys.argv[2])
bridge, _ = new(2, me, [], "gloo", store, group_name="bridge", timeout=timedelta(seconds=60))
bridge.allreduce([x := torch.ones(1)]).wait()
print(type(bridge).__name__, x.item())
""")
    run = (
        "-m",
        "ringcomm",
        "run",
        "-n",
        1,
        "--no-prefix",
        "--replace-gloo",
        script,
        tmp_path / "store",
    )
    with ThreadPoolExecutor() as pool:
        outputs = [done.stdout for done in pool.map(partial(python, *run), range(2))]
    assert outputs == ["GlooStandIn 2.0\n"] * 2


@on_ranks(2, backend=None)
def test_a_users_token_is_never_given_up(rank, size):
    os.environ["RINGCOMM_TOKEN"] = generate_token() if rank else "hush-hush"
    with pytest.raises(ringcomm.RendezvousError, match="token differs" if rank else "rank 1"):
        join(rank, size, timeout=1)


@on_ranks(3, backend="gloo")
def test_subgroups_of_another_backend(rank, size):
    for ranks in ([0, 1, 2], [1, 2]):
        group = dist.new_group(ranks, backend="ringcomm")
        if rank in ranks:
            assert count_ranks(group) == len(ranks)
            assert group.name() == "ringcomm"
    assert count_ranks() == size
    dist.destroy_process_group()


@pytest.mark.parametrize("backend", ["cpu:ringcomm", "cpu:ringcomm,cuda:nccl"])
@on_ranks(2, backend=None)
def test_backend_strings(rank, size, backend):
    join(rank, size, backend)
    assert count_ranks() == count_ranks(dist.new_group()) == size


@on_ranks(2)
def test_forked_data_loaders_leave_the_group_alone(rank, size):
    for _ in torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork"):
        assert count_ranks() == size
    assert count_ranks() == size


@on_ranks(2)
def test_a_forked_child_cannot_use_its_parents_groups(rank, size):
    group = dist.new_group()
    receive = dist.irecv(x := torch.zeros(1), 1 - rank)

    def child():
        send = partial(dist.send, torch.full([1], 9.0), 1 - rank)
        for call in count_ranks, partial(count_ranks, group), send, receive.wait, dist.new_group:
            with pytest.raises(dist.DistBackendError, match="forked"):
                call()
        group.abort()
        dist.destroy_process_group()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    assert count_ranks() == count_ranks(group) == size
    dist.send(torch.ones(1), 1 - rank)
    receive.wait()
    assert x == 1


@pytest.mark.parametrize("destroy", [False, True])
@on_ranks(3, exits={0: 3})
def test_rank_0_exits_while_the_others_work_on(rank, size, destroy):
    others = dist.new_group([1, 2])
    dist.broadcast(pid := torch.tensor(os.getpid()), 0)
    outwait(rank, size, 0)
    if rank == 0:
        if destroy:
            dist.destroy_process_group()
        sys.exit(3)
    with contextlib.suppress(psutil.NoSuchProcess):
        while psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.02)
    assert count_ranks(others) == 2
