"""Failures, and what the library is left with after each."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ringcomm
from ringcomm import AbortedError, CollectiveTimeoutError, MismatchError, PeerLostError
from ringcomm.gpu import worker
from ringcomm.testing import local_groups
from tests.gpu import stand_in
from tests.gpu.stand_in import LIBRARY, gpu, host, on_own_card, until
from tests.ranks import config, each, on_ranks


def endings(cards):
    return [library.ended for library in cards.libraries]


async def test_bad_arguments_raise_before_anything_is_sent(cards):
    async def body(group):
        x = gpu([1, 2])
        for kind, text, call in [
            (ValueError, "unknown op", lambda: group.all_reduce(x, "mean")),
            (TypeError, "AVG of int64", lambda: group.all_reduce(x, "avg")),
            (ValueError, r"out is int64\[1\]", lambda: group.all_gather(x, out=gpu([1]))),
            (ValueError, "root=5", lambda: group.broadcast(x, 5)),
            (ValueError, "dst=5", lambda: group.send(x, 5)),
            (ValueError, "1 entries", lambda: group.all_to_all([x])),
            (ValueError, "read-only", lambda: group.recv(0, out=gpu([0]).expand(2))),
            (ValueError, "read-only", lambda: group.all_reduce(gpu([0]).expand(2))),
            (TypeError, "timeout", lambda: group.all_reduce(x, timeout="soon")),
            (TypeError, "nonsense", lambda: group.all_reduce(x, nonsense=1)),
        ][: 99 * group.rank]:
            with pytest.raises(kind, match=text):
                await call()
        return (await group.all_reduce(x)).tolist()

    assert await on_ranks(2, on_own_card(body)) == [[2, 4]] * 2


@pytest.mark.parametrize(
    ("odd", "text"),
    [(lambda: gpu([1.0, 2.0]), "float32[2]"), (lambda: np.ones(1, np.float32), "on GPUs")],
)
@pytest.mark.usefixtures("patient")
async def test_a_mismatch_names_its_rank_and_never_reaches_the_library(cards, odd, text):
    body = on_own_card(lambda group: group.all_reduce(odd() if group.rank == 2 else gpu([1.0])))
    async with local_groups(3, config=config()) as groups:
        await each(groups, on_own_card(lambda group: group.all_reduce(gpu([0]))))
        errors = await each(groups, body, errors=True)
    for error in errors:
        assert (type(error), error.ranks) == (MismatchError, [2])
        assert text in str(error)
        assert __file__ in str(error)
    assert [library.calls for library in cards.libraries] == [["allreduce"]] * 3
    assert endings(cards) == ["aborted"] * 3


async def test_an_out_that_does_not_fit_its_piece(cards):
    def body(group):
        return group.all_to_all([gpu([1])] * 2, out=[gpu([0] * (1 + group.rank)), gpu([0])])

    for error in await on_ranks(2, on_own_card(body), errors=True):
        assert (type(error), error.ranks) == (MismatchError, [1])


async def test_no_rank_starts_the_library_if_one_fails_before_it_can(cards, monkeypatch):
    """NCCL would wait for that rank for ever, on a thread that nothing can end."""
    started, connect = [], worker.Worker.connect

    def fail_on_rank_1(self, *arguments):
        if self._comm.rank == 1:
            raise RuntimeError("out of memory")
        return connect(self, *arguments)

    monkeypatch.setattr(worker, "_AWAIT_CAUSE", 0.3)
    monkeypatch.setattr(worker.Worker, "connect", fail_on_rank_1)
    monkeypatch.setattr(cards, "connect", lambda *arguments: started.append(arguments))
    body = on_own_card(lambda group: group.all_reduce(gpu([1])))
    for error in await on_ranks(2, body, errors=True):
        assert (type(error), error.ranks) == (AbortedError, [1])
    assert not started


async def test_a_subgroup_connects_though_an_outsider_is_lost_meanwhile(cards, monkeypatch):
    connect, goes_on = worker.Worker.connect, threading.Event()

    def late_on_rank_1(self, *arguments):
        self._comm.rank and goes_on.wait(20)
        return connect(self, *arguments)

    async def body(group):
        if pair := await group.new_group([0, 1]):
            return host(await pair.all_reduce(gpu([1]))).item()
        await asyncio.sleep(0.5)  # rank 0 then waits in the store
        await group.__aexit__(ValueError, ValueError(), None)
        goes_on.set()
        return None

    monkeypatch.setattr(worker.Worker, "connect", late_on_rank_1)
    assert await on_ranks(3, on_own_card(body)) == [2, 2, None]


@pytest.mark.usefixtures("patient")
async def test_a_timeout_names_the_absent_rank_and_aborts(cards):
    async with local_groups(3, config=config()) as groups:
        await each(groups, on_own_card(lambda group: group.all_reduce(gpu([0]))))
        body = on_own_card(lambda g: g.all_reduce(gpu([0]), timeout=30 if g.rank else 0.2))
        for error in await each(groups[1::-1], body, errors=True):  # rank 1 calls first
            assert (type(error), error.ranks) == (CollectiveTimeoutError, [2])
        with pytest.raises(CollectiveTimeoutError):  # so it has heard before it closes
            await groups[2].recv_any()
    assert endings(cards) == ["aborted"] * 3


async def test_cancelling_inside_the_library_aborts_it_before_raising(cards):
    inside = threading.Event()

    def hang(library):
        if library.rank == 1:
            inside.set()
            while not library.ended:
                threading.Event().wait(0.005)

    async with local_groups(2, config=config()) as groups:
        await each(groups, on_own_card(lambda group: group.all_reduce(gpu([0]))))
        cards.before_call = hang
        body = on_own_card(lambda group: group.all_reduce(gpu([1])))
        first, second = (asyncio.create_task(body(group)) for group in groups)
        while not inside.is_set():
            await asyncio.sleep(0.005)
        second.cancel()
        with pytest.raises(asyncio.CancelledError):
            await second
        assert [each.ended for each in cards.libraries if each.rank == 1] == ["aborted"]
        with pytest.raises(AbortedError, match=r"rank 1 cancelled all_reduce\(int64\[1\]"):
            await first


@pytest.mark.parametrize("is_message", [False, True])
async def test_a_result_does_not_stand_until_every_kernel_has_ended(cards, monkeypatch, is_message):
    """Rank 1's kernel ends at once with no data, as it would if rank 0's had been aborted."""
    ended = SimpleNamespace(is_completed=lambda: True, wait=lambda: True)

    def broadcast(library, *_):
        if library.rank == 0:
            raise RuntimeError("aborted")
        return ended

    async def body(group):
        if not is_message:
            return await group.broadcast(gpu([1]))
        return await (group.recv(0, out=gpu([0])) if group.rank else group.send(gpu([1]), 1))

    monkeypatch.setattr(stand_in.Library, "broadcast", broadcast, raising=False)
    monkeypatch.setattr(worker, "_AWAIT_CAUSE", 0.2)  # before rank 0 says that it has failed
    async with local_groups(2, config=config()) as groups:
        _, error = await each(groups, on_own_card(body), errors=True)
    assert (type(error), error.ranks) == (AbortedError, [0])


async def test_no_later_call_takes_the_place_of_one_that_failed(cards, monkeypatch):
    """The library matches by order, so it would add rank 0's third tensor to rank 1's second."""

    def run_out_of_memory(library):
        if (library.rank, len(library.calls)) == (0, 2):
            raise torch.OutOfMemoryError("no room")

    async def body(group):
        await group.all_reduce(gpu([0]))
        calls = [group.all_reduce(gpu([10**n])) for n in range(3)]
        return await asyncio.gather(*calls, return_exceptions=True)

    cards.before_call = run_out_of_memory
    monkeypatch.setattr(worker, "_AWAIT_CAUSE", 0.2)
    for outcomes in await on_ranks(2, on_own_card(body)):
        assert [type(outcome) for outcome in outcomes] == [AbortedError] * 3
        assert all("no room" in str(error) for error in outcomes)


async def test_a_call_that_fails_halfway_aborts_its_kernels_before_raising(cards, monkeypatch):
    def fail_the_second(library):
        if len(library.calls) == 2:
            raise torch.OutOfMemoryError("no room")

    def slowly(library, abort=stand_in.Library.abort):
        time.sleep(0.1)
        abort(library)

    cards.before_call = fail_the_second
    monkeypatch.setattr(stand_in.Library, "abort", slowly)
    monkeypatch.setattr(worker, "_AWAIT_CAUSE", 0)
    async with local_groups(1, config=config()) as (group,):
        with pytest.raises(AbortedError, match="no room"):
            await group.all_reduce([gpu([1]), gpu([1.0])])
        assert endings(cards) == ["aborted"]


async def test_no_call_waits_for_a_library_that_is_starting(cards, monkeypatch):
    starting, goes_on, connect = threading.Event(), threading.Event(), cards.connect

    def slowly(*args):
        library = connect(*args)
        starting.set()
        assert goes_on.wait(20)
        return library

    monkeypatch.setattr(cards, "connect", slowly)
    monkeypatch.setattr(worker, "_RELEASE_TIMEOUT", 60)
    async with local_groups(1, config=config()) as (group,):
        reducing = asyncio.create_task(group.all_reduce(gpu([1])))
        await until(starting.is_set)
        reducing.cancel()
        await until(reducing.done)
        assert endings(cards) == [None]
        goes_on.set()
        await until(lambda: endings(cards) == ["aborted"])


async def test_a_library_that_cannot_start_fails_every_rank_with_its_words(cards, monkeypatch):
    connect = cards.connect

    def refuse(store, members, rank, *rest):
        if rank == 0:
            raise RuntimeError("unhandled system error")
        return connect(store, members, rank, *rest)

    monkeypatch.setattr(cards, "connect", refuse)
    for error in await on_ranks(2, on_own_card(lambda g: g.all_reduce(gpu([1]))), errors=True):
        assert (type(error), error.ranks) == (AbortedError, [0])
        assert "unhandled system error" in str(error)


@pytest.mark.usefixtures("patient")
def test_a_rank_killed_inside_the_library_is_named_and_the_survivors_go_on(tmp_path):
    """In processes, and through the blocking group."""

    def main(group):
        cards = stand_in.install_patiently()
        assert group.all_reduce(gpu([1.0])).item() == 3
        if group.rank == 1:
            cards.before_call = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        try:
            group.all_reduce(gpu(torch.ones(1 << 16)))
        except PeerLostError as error:
            group = group.regroup(2)
            total = host(group.all_reduce(gpu([1.0]))).item()
            report = error.ranks, cards.libraries[0].ended, total, group.gpu_route
            (tmp_path / str(group.rank)).write_text(repr(report))

    with pytest.raises(PeerLostError, match="rank 1"):
        ringcomm.spawn(main, 3, config=config())
    assert [path.read_text() for path in tmp_path.iterdir()] == [
        f"([1], 'aborted', 2.0, {LIBRARY!r})"
    ] * 2


def test_a_script_that_never_closes_its_group_exits_cleanly():
    script = """
from ringcomm.support import exits
exits.at_exit(lambda: print(cards.libraries[0].ended))
import ringcomm
from tests.gpu.stand_in import gpu, install
cards = install()
ringcomm.sync.connect().all_reduce(gpu([1]))
"""
    root = Path(__file__).parents[2]
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=root)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "shut down\n", "")
