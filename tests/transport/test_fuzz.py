"""Seeded fuzzing. Whatever arrives, a parser accepts it or raises `ProtocolError`: nothing else."""

import asyncio
import contextlib
import random
import socket
import struct

import msgpack
import numpy as np
import pytest

from ringcomm import CommunicationError, ProtocolError
from ringcomm.support import limits, objects
from ringcomm.support.arrays import Layout
from ringcomm.testing import local_groups
from ringcomm.transport import frames
from ringcomm.transport.channel import Channel
from ringcomm.transport.frames import HEADER
from tests.ranks import config, each

seeds = pytest.mark.parametrize("seed", range(4))
ODDITIES = [None, True, -1, 0, 1, 2, 1 << 63, 0.5, float("nan"), "", "lost", b"", [], [0, 0], {}]
DTYPES = ["<f4", ">i8", "?", "S3", "<U2", "<M8[s]", [("a", "<i2", (2,)), ("b", [("c", "u1")])]]


def mutate(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        tags = bytes([rng.choice(b"\x00\x01\x06\x09\x80\x81\x90\x92\xc0\xc7\xd4\xd7\xdd\xffOV0")])
        data[at : at + rng.choice([0, 1, 1, 1, 4])] = rng.choice([b"", tags, rng.randbytes(1)])
    return bytes(data)


def distort(rng, value):
    """`value`, with one part of it swapped for something odd."""
    if isinstance(value, dict) and value and rng.random() < 0.95:
        key = rng.choice(list(value))
        return value | {key: distort(rng, value[key])}
    if isinstance(value, list) and value and rng.random() < 0.7:
        at = rng.randrange(len(value))
        return [*value[:at], distort(rng, value[at]), *value[at + 1 :]]
    return rng.choice(ODDITIES)


def assert_parses_or_refuses(parse, inputs):
    refused = []
    for data in inputs:
        try:
            parse(data)
            refused.append(False)
        except ProtocolError:
            refused.append(True)
    assert set(refused) == {False, True}


@seeds
def test_objects(seed):
    rng = random.Random(seed)
    leaves = [1 << 70, 1j, "é", b"x", (1, None), {2}, {(1,): 2.5}, np.float32(1), frozenset()]
    leaves += [np.zeros((2, 1), dtype) for dtype in DTYPES]
    valid = [objects.encode(rng.sample(leaves, 2)).tobytes() for _ in range(100)]
    inputs = (
        np.frombuffer(bytearray(mutate(rng, rng.choice(valid))), np.uint8) for _ in range(5000)
    )
    assert_parses_or_refuses(objects.decode, inputs)


@seeds
def test_layouts(seed):
    def parse(data):
        layout = Layout.decode(data)
        assert not layout.dtype.hasobject
        if layout.nbytes < limits.MIB:
            assert layout.allocate().nbytes == layout.nbytes
        assert str(layout)

    rng = random.Random(seed)
    valid = [Layout(np.dtype(dtype), (3, 0, 2)[: rng.randrange(4)]).encode() for dtype in DTYPES]
    inputs = [mutate(rng, rng.choice(valid)) for _ in range(3000)]
    inputs += [msgpack.packb(distort(rng, msgpack.unpackb(rng.choice(valid)))) for _ in range(500)]
    assert_parses_or_refuses(parse, inputs)


@seeds
async def test_control_messages(seed):
    rng, outcomes = random.Random(seed), set()
    valid = msgpack.packb({"do": "x", "id": 1, "at": msgpack.Timestamp(1), "info": {"a": [1.5]}})
    near, far = socket.socketpair()
    with near, contextlib.closing(Channel(far)) as channel:
        for _ in range(2000):
            data = mutate(rng, valid)
            near.sendall(struct.pack("<I", len(data)) + data)
            try:
                outcomes.add(type(await channel.receive()))
            except ProtocolError:
                outcomes.add(ProtocolError)
    assert outcomes == {dict, ProtocolError}


def plausible_frame(rng):
    layout = Layout(np.dtype("<f4"), (2,)).encode()
    kind, payload = rng.choice(
        [
            (rng.randrange(17), rng.randbytes(rng.choice([0, 8, 100]))),
            (rng.choice([frames.EAGER, frames.RTS, frames.CTS, frames.CREDIT, frames.PING]), b""),
            (frames.MESSAGE, struct.pack("<I?", len(layout), False) + layout + bytes(8)),
            (
                rng.choice([frames.FAULT, frames.LOSS]),
                msgpack.packb(distort(rng, ["lost", [1], ""])),
            ),
        ]
    )
    blocks = rng.choice([0] * 6 + [1, 1 << 63, rng.getrandbits(64)])
    fields = rng.randrange(4), len(payload), rng.choice([0, 0, 7]), rng.randrange(3)
    data = HEADER.pack(kind, *fields, rng.randrange(3), 0, 0, blocks) + payload
    return mutate(rng, data) if rng.random() < 0.3 else data


@pytest.mark.parametrize("backend", ["tcp", "cpu"])
async def test_frames(backend, caplog):
    """A link carries rubbish and then ends. The call on it fails, and the engine does not."""
    rng, errors = random.Random(backend), set()
    async with local_groups(2, config=config(backend=backend)) as groups:
        for _ in range(60):
            await each(groups, lambda group: group.barrier())
            waiting = asyncio.create_task(groups[0].all_reduce(np.ones(2, "f4")))
            await asyncio.sleep(0)
            (link,) = groups[1]._open.peers[0].links
            with groups[1]._generation.engine.progress.lock:
                rubbish = b"".join(plausible_frame(rng) for _ in range(4))
                assert link.stream.sendmsg((b"", rubbish), (), 0) == len(rubbish)
                getattr(link.stream, "sock", link.stream).shutdown(socket.SHUT_WR)
            with pytest.raises(CommunicationError) as caught:
                await waiting
            errors.add(type(caught.value))
            groups = await each(groups, lambda group: group.regroup())
    assert ProtocolError in errors
    assert len(errors) > 1
    assert not caplog.records
