"""Failures and waiting, with Gloo in NCCL's place."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import ringcomm
from ringcomm import AbortedError, Backend, CollectiveTimeoutError, MismatchError, PeerLostError
from ringcomm.gpu import worker
from ringcomm.testing import local_groups
from tests.gpu import stand_in
from tests.gpu.stand_in import CARD, gpu, host, on_own_card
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


class Endless:
    """A library, and its collective that never ends. It notes the calls that overlap its abort."""

    def __init__(self, stuck):
        self.stuck, self.entered, self.aborting = stuck, threading.Event(), threading.Event()
        self.inside, self.aborts, self.overlaps = None, 0, []

    def allreduce(self, *_):
        self.entered.set()
        if self.stuck:  # as torch is while it waits for a nonblocking communicator
            assert self.aborting.wait(20)
        return self

    def is_completed(self):
        if self.inside:
            self.overlaps.append(f"a poll during {self.inside}")
        self.inside = "a poll"
        time.sleep(0.02)
        self.inside = None
        return self.aborting.is_set()

    def wait(self):
        raise RuntimeError("aborted")

    def abort(self):
        if self.inside:
            self.overlaps.append(f"the abort during {self.inside}")
        self.inside, self.aborts = "the abort", self.aborts + 1
        self.aborting.set()
        time.sleep(0.1)
        self.inside = None


@pytest.mark.parametrize("stuck", [False, True], ids=["polling", "stuck in torch"])
async def test_the_library_is_not_polled_during_its_abort(cards, monkeypatch, stuck):
    """NCCL forbids that, and torch's poll would hold the GIL until the abort had ended."""
    library = Endless(stuck)
    monkeypatch.setattr(cards, "connect", lambda *_: library)
    monkeypatch.setattr(worker, "_STUCK_AFTER", 0.01 if stuck else 60)
    async with local_groups(1, config=config()) as (group,):
        reducing = asyncio.create_task(group.all_reduce(gpu([1.0])))
        while not library.entered.is_set():
            await asyncio.sleep(0.005)
        reducing.cancel()
        with pytest.raises(asyncio.CancelledError):
            await reducing
        assert (library.aborts, library.inside) == (1, None)
    assert (library.aborts, library.overlaps) == (1, [])


async def test_a_library_that_cannot_start_fails_every_rank_with_its_words(cards, monkeypatch):
    connect = cards.connect

    def refuse(store, members, rank, *rest):
        if rank == 1:
            raise RuntimeError("unhandled system error")
        return connect(store, members, rank, *rest)

    monkeypatch.setattr(cards, "connect", refuse)
    for error in await on_ranks(2, on_own_card(lambda g: g.all_reduce(gpu([1]))), errors=True):
        assert (type(error), error.ranks) == (AbortedError, [1])
        assert "unhandled system error" in str(error)


@pytest.mark.parametrize("backend", [Backend.AUTO, Backend.TCP])
async def test_a_call_follows_its_stream_and_leaves_the_loop_free(cards, backend):
    async with local_groups(2, config=config(backend=backend)) as groups:
        default, busy = cards.streams.current_stream(), stand_in.Stream()
        kernel, x, calls = busy.kernel(), gpu([0.0]), []
        for group, stream, tensor in zip(groups, (busy, default), (x, gpu([1.0])), strict=True):
            cards.streams.set_stream(stream)
            CARD.set(group.rank)
            calls.append(asyncio.create_task(group.all_reduce(tensor)))
        await asyncio.sleep(0.1)
        later = await each(groups, lambda group: group.all_reduce(np.ones(1)))
        assert (later, [call.done() for call in calls]) == ([2, 2], [False, False])
        x += 41  # what the kernel computes
        kernel.set()
        assert [each.item() for each in await asyncio.gather(*calls)] == [42, 42]


@pytest.mark.parametrize("dst", [0, 1])
async def test_a_message_keeps_its_place_while_its_gpu_is_busy(cards, dst):
    async with local_groups(2, config=config()) as groups:
        kernel, x = cards.streams.current_stream().kernel(), gpu([0])
        sending = asyncio.create_task(groups[0].send(x, dst))
        await asyncio.sleep(0)
        await groups[0].send(np.array([2]), dst)
        receiving = asyncio.gather(groups[dst].recv(0), groups[dst].recv(0))
        await asyncio.sleep(0.05)
        x += 1
        kernel.set()
        await sending
        assert [each.item() for each in await receiving] == [1, 2]


async def test_a_receive_cancelled_during_its_upload_loses_nothing(cards, monkeypatch):
    uploading, wait = threading.Event(), stand_in.Event.wait
    monkeypatch.setattr(stand_in.Event, "wait", lambda *args: (uploading.set(), wait(*args)))
    async with local_groups(2, config=config()) as (sender, receiver):
        for n in (1, 2):
            await sender.send(np.array([n]), 1)
        kernel = cards.streams.current_stream().kernel()
        receiving = asyncio.create_task(receiver.recv(0, out=gpu([0])))
        while not uploading.is_set():
            await asyncio.sleep(0.005)
        receiving.cancel()
        asyncio.get_running_loop().call_later(0.05, kernel.set)
        with pytest.raises(asyncio.CancelledError):
            await receiving
        assert kernel.is_set()
        assert [(await receiver.recv(0, out=gpu([0]))).item() for _ in range(2)] == [1, 2]


async def test_close_flushes_a_message_that_is_still_on_the_gpu(cards):
    async with local_groups(2, config=config()) as (sender, receiver):
        kernel = cards.streams.current_stream().kernel()
        asyncio.get_running_loop().call_later(0.1, kernel.set)
        results = await asyncio.gather(sender.send(gpu([7]), 1), sender.close(), receiver.recv(0))
        assert results[2].tolist() == [7]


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
        "([1], 'aborted', 2.0, 'gloo')"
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
