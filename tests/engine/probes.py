"""Looking into the engine of a forked rank. The patches end with that process."""

import itertools
import time
from collections import Counter

import numpy as np
import pytest

from ringcomm.engine import PieceProgram, SuperstepProgram, Transfer
from ringcomm.support import memory
from ringcomm.transport.shared import SharedLink
from tests.processes import TIMEOUT, hear

SEGMENT = 16 * 1024
"""Large enough to travel in blocks, while a short tail goes over the socket."""

needs_single_copy = pytest.mark.skipif(
    not (memory.HAS_MEMFD and memory.readers()), reason="processes may not read each other here"
)


def watch(owner, name, before):
    """Call `before` with the arguments of each call of a function."""
    original = getattr(owner, name)

    def watched(*args, **keywords):
        before(*args)
        return original(*args, **keywords)

    setattr(owner, name, watched)


def at_each_segment(action):
    """Call `action` with its number, inside the engine, as either executor starts a segment."""
    watch(Transfer, "_next", lambda transfer: action(transfer._begun))
    pieces = (PieceProgram, "_stream"), (PieceProgram, "_read_in_place")
    for owner, name in (SuperstepProgram, "_run_staged"), *pieces:

        def watched(*args, original=getattr(owner, name)):  # noqa: B008
            numbers, steps = itertools.count(1), original(*args)
            try:
                while True:
                    yield (step := next(steps))
                    if step is False:
                        action(next(numbers))
            except StopIteration as stop:
                return stop.value

        setattr(owner, name, watched)


def count_segments():
    """Counts the segments after the first that this rank has `started`."""
    counts = Counter()
    at_each_segment(lambda number: counts.update(started=number > 0))
    return counts


def midway(action):
    """Call `action` as each segment from the twentieth on starts."""
    at_each_segment(lambda number: number >= 20 and action())


def inputs(seed, ranks, size):
    """Whole numbers, so that sums are exact in any order."""
    return np.random.default_rng(seed).integers(-999, 999, (ranks, size)).astype(np.float32)


def show_books(group, line):
    """Answer `assert_books_balance`."""
    engine = group._generation.engine
    line.say()
    while line.hear():
        with engine.progress.lock:
            peers = [peer for peer in engine.connections.values() if peer.rank != engine.rank]
            books = {peer.rank: _account(peer) for peer in peers}
        line.say(books)


def _account(peer):
    account = Counter(credit=peer.credit, owed=peer.owed)
    account["left over"] = len(peer._awaiting_cts)
    for link in peer.links:
        if isinstance(link, SharedLink):
            account.update(lent=link._lent, borrowed=link._borrowed, free=link._outbox.free)
            account["left over"] += link._urgent + len(link.waiting)
    return account


def assert_books_balance(job, ranks):
    """Once the last frames have landed, all credit and every block is in exactly one place."""
    hear(ranks)
    deadline = time.monotonic() + TIMEOUT / 8
    while True:
        for rank in ranks:
            rank.say(True)
        errors = list(_imbalances(hear(ranks), job.config.early_limit))
        if not errors or time.monotonic() > deadline:
            break
        time.sleep(0.02)
    assert not errors
    for rank in ranks:
        rank.say(False)


def _imbalances(books, limit):
    for rank, accounts in enumerate(books):
        for peer, mine in accounts.items():
            theirs = books[peer][rank]
            balanced = (
                mine["credit"] + theirs["owed"] == limit and mine["lent"] == theirs["borrowed"]
            )
            if mine["left over"] or not balanced:
                yield rank, peer, mine, theirs
        lent = sum(account["lent"] for account in accounts.values())
        for free in {account["free"] for account in accounts.values() if "free" in account}:
            if free + lent != 2**64 - 1:
                yield rank, f"free {free:x}, lent {lent:x}"
