"""`ringcomm status`, against live jobs."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from click.testing import CliRunner

import ringcomm
from ringcomm.cli import main
from ringcomm.cli.status import _look_here
from ringcomm.rendezvous import diagnosis, local_status
from ringcomm.support import system
from tests.processes import TIMEOUT, Job, failure, hear
from tests.ranks import on_ranks
from tests.transport.test_users import as_nobody, as_root


def status(*arguments, **environment):
    return CliRunner().invoke(main, ["status", *arguments], env=environment)


def once(address, condition, *arguments):
    """What `status` prints, once that meets `condition`: a slow rank can miss one survey."""
    deadline = time.monotonic() + TIMEOUT
    while not condition(text := status(address, *arguments).output):
        assert time.monotonic() < deadline, text
        time.sleep(0.1)
    return text


def jobs_once(address, condition):
    text = once(address, lambda text: condition(json.loads(text)["jobs"]), "--json")
    return json.loads(text)["jobs"]


def test_it_points_at_the_straggler_then_at_a_frozen_rank_then_at_who_does_not_regroup():
    async def body(group, line):
        await group.commit()
        line.say()
        if group.rank == 2:
            line.hear()
        await failure(group.all_reduce, np.ones(5), algorithm="ring")
        if group.rank == 3:
            line.hear()
        await group.regroup()

    def states(jobs):
        return jobs[0]["stragglers"], [each["state"] for each in jobs[0]["ranks"]]

    with Job() as job:
        ranks = job.ranks(4, body)
        hear(ranks)
        (shown,) = jobs_once(job.address, lambda jobs: states(jobs) == ([2], ["alive"] * 4))
        assert (shown["name"], shown["generation"], shown["world_size"]) == ("default", 0, 4)
        for rank, (each, process) in enumerate(zip(shown["ranks"], ranks, strict=True)):
            assert (each["rank"], each["pid"]) == (rank, process.pid)
            assert each["host"] == socket.gethostname()
            if rank == 2:
                assert each["operation"] is None
                assert each["last_operation"].startswith("commit()")
            else:
                assert each["operation"].startswith("all_reduce(float64[5]")
                assert each["seconds"] > 0
        text = once(job.address, lambda text: text.endswith("others are waiting for rank 2.\n"))
        assert text.splitlines()[4].split()[:2] == [">", "2"]

        ranks[2].freeze()
        jobs_once(job.address, lambda j: states(j) == ([2], ["alive", "alive", "silent", "alive"]))
        ranks[2].kill()
        jobs_once(job.address, lambda j: states(j) == ([3], ["alive", "alive", "lost", "alive"]))


def test_it_shows_who_has_yet_to_join_and_keeps_names_from_steering_the_terminal():
    with Job() as job:
        assert status(job.address).output == "no jobs\n"
        job.join(None, rank=1, world_size=3, name="a\x1b[2J[bold]")
        jobs_once(job.address, bool)
        text = status(RINGCOMM_ADDRESS=job.address).output
    assert text.startswith("job 'a\\x1b[2J[bold]': 1 of 3 have joined\n")
    assert text.endswith("waiting for ranks 0, 2.\n")


def test_watch_goes_on_until_it_is_interrupted():
    with Job() as job:
        job.ranks(1, lambda group, line: asyncio.sleep(100))
        jobs_once(job.address, bool)
        command = [sys.executable, "-m", "ringcomm", "status", job.address, "--watch", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
            shown = [json.loads(watcher.stdout.readline()) for _ in range(2)]
            watcher.send_signal(signal.SIGINT)
            assert watcher.wait() == 0
    assert [each["jobs"][0]["world_size"] for each in shown] == [1, 1]


def test_it_needs_a_server_and_its_token():
    with Job(token="right") as job:
        assert status(job.address, RINGCOMM_TOKEN="right").exit_code == 0
        refused = status(job.address, RINGCOMM_TOKEN="wrong")
    with Job(hosted=True) as job:
        absent = status(job.address)
    assert (refused.exit_code, absent.exit_code) == (1, 1)
    assert "token differs" in refused.output
    assert f"no rendezvous server answers at {job.address}" in absent.output


def test_stragglers_are_found_through_chains_and_circles_but_not_in_a_healthy_job():
    def waits(awaits, seconds=5):
        return {"doing": "recv", "seconds": seconds, "awaits": awaits, "counts": []}

    idle = {"counts": []}
    assert diagnosis.stragglers({0: waits([1]), 1: waits([2]), 2: idle, 3: idle}) == [2]
    assert diagnosis.stragglers({0: waits([1]), 1: waits([0]), 2: idle}) == [0, 1]
    assert diagnosis.stragglers({0: waits([1], 0.01), 1: idle}) == []


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists local sockets")


@pytest.fixture
def only_ours(monkeypatch):
    """Has this test's ranks, which are forked, use socket names that no other job has."""
    prefix = f"test{os.getpid()}-"
    monkeypatch.setattr(local_status, "_prefix", lambda: prefix)


@on_linux
@pytest.mark.usefixtures("only_ours")
def test_with_no_address_or_token_it_finds_the_job_and_shows_where_the_straggler_is():
    def load_checkpoint(line):
        line.hear()

    async def wait_for_a_client():
        await asyncio.sleep(1000)

    async def body(group, line):
        if group.rank == 1:
            serving = asyncio.create_task(wait_for_a_client(), name="serving")
            await asyncio.sleep(0)
            load_checkpoint(line)
            serving.cancel()
        await group.barrier()

    assert status().output == "no jobs\n"
    with Job(token="secret") as job:
        ranks = job.ranks(2, body)
        text = once("--stacks", lambda text: "thread MainThread" in text)
        (shown,) = json.loads(status("--json", "--stacks").output)["jobs"]
        ranks[1].freeze()
        frozen = once("--stacks", lambda text: "rank 1 does not answer" in text)
        ranks[0].freeze()
        stopped = status()
    assert text.startswith(f"job 'default' at {job.address}: generation 0, world size 2\n")
    assert text.count("job 'default'") == 1
    assert "waiting for rank 1.\n\nrank 1, thread MainThread (most recent call last):" in text
    assert "stacks" not in shown["ranks"][0]
    functions = {
        stack["name"]: [frame["function"].split(".")[-1] for frame in stack["frames"]]
        for stack in shown["ranks"][1]["stacks"]
    }
    assert "load_checkpoint" in functions["thread MainThread"]
    assert functions["task serving"] == ["wait_for_a_client", "sleep"]
    assert f"py-spy dump --pid {ranks[1].pid}" in frozen
    assert (stopped.exit_code, "is stopped" in stopped.output) == (1, True)


@as_root
@pytest.mark.usefixtures("only_ours")
def test_two_users_see_only_their_own_jobs_though_their_sockets_have_one_prefix():
    async def stay(line, name):
        with ringcomm.RendezvousServer() as server:
            async with ringcomm.connect(server.address, world_size=1, name=name):
                line.say()
                line.hear()

    async def look(line):
        return [job["name"] for job in await _look_here(True)]

    async def pry(line):
        """This end does not care who the other is."""
        system.same_user = lambda _: True
        return await look(line)

    asyncio.run(on_ranks(1, look))  # loads the modules that another user may not read
    with Job(hosted=True) as job:
        ours = job.process(lambda line: stay(line, "root's"))
        theirs = job.process(as_nobody(lambda line: stay(line, "nobody's")))
        hear([ours, theirs])
        assert len(local_status.find()) == 2
        seen = hear([job.process(each) for each in (look, as_nobody(look), as_nobody(pry))])
    assert seen == [["root's"], ["nobody's"], ["nobody's"]]


@on_linux
@pytest.mark.usefixtures("only_ours")
def test_a_rank_tells_only_of_its_own_job_and_only_to_its_own_user(monkeypatch):
    with ringcomm.RendezvousServer() as server, contextlib.ExitStack() as stack:
        stack.enter_context(ringcomm.sync.connect(server.address, world_size=1, name="mine"))
        with monkeypatch.context() as patch:
            patch.setattr(local_status, "_prefix", lambda: "elsewhere-")
            stack.enter_context(ringcomm.sync.connect(server.address, world_size=1, name="theirs"))
        assert [job["name"] for job in json.loads(status("--json").output)["jobs"]] == ["mine"]
        asking = threading.current_thread()
        for doubts in (lambda thread: thread is asking), (lambda thread: thread is not asking):
            monkeypatch.setattr(
                system, "same_user", lambda _, f=doubts: not f(threading.current_thread())
            )
            assert status().output == "no jobs\n"
