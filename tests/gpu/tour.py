"""Every operation on tensors that `put` moves to a GPU and `get` back, checked against torch."""

import functools

import torch

FOLDS = {
    "sum": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "bxor": torch.bitwise_xor,
}


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def gpus_in_use():
    """Those on which this process has a context, which takes memory whoever else uses the GPU."""
    return [n for n in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(n)]


def data(rank, shape=(5, 3), dtype=torch.float32, seed=0):
    """Small whole numbers, on which every order of reduction is exact."""
    generator = torch.Generator().manual_seed(100 * seed + rank)
    values = torch.randint(
        0 if dtype in (torch.bool, torch.uint8) else -3, 4, shape, generator=generator
    )
    return (values + 1j * values.flip(0) if dtype.is_complex else values).to(dtype)


def fold(op, parts):
    if op == "avg":
        return fold("sum", parts) / len(parts)
    return functools.reduce(FOLDS[op], parts)


async def reductions(group, put, get, op="sum", **kind):
    rank, size = group.rank, group.world_size
    parts = [data(r, **kind) for r in range(size)]
    mine, total, last = parts[rank], fold(op, parts), size - 1

    x = put(mine)
    assert await group.all_reduce(x, op) is x
    same(get(x), total)

    x, out = put(mine), put(torch.zeros_like(mine))
    assert await group.all_reduce(x, op, out=out) is out
    same(get(out), total)
    same(get(await group.reduce_scatter(x, op)), total.tensor_split(size)[rank])
    counts = [0] * last + [len(mine)]
    out = put(torch.zeros_like(total.split(counts)[rank]))
    assert await group.reduce_scatter(x, op, counts=counts, out=out) is out
    same(get(out), total.split(counts)[rank])
    same(get(x), mine)

    assert await group.reduce(x, last, op) is (x if rank == last else None)
    same(get(x), total if rank == last else mine)


async def movements(group, put, get, dtype=torch.float32):
    rank, size = group.rank, group.world_size
    parts, last = [data(r, dtype=dtype) for r in range(size)], size - 1

    def check(actual, expected):
        assert get(actual).dtype is dtype
        same(get(actual).to(torch.complex64), expected.to(torch.complex64))

    x = put(parts[rank])
    check(await group.all_gather(x), torch.stack(parts))
    gathered = await group.gather(x, last)
    check(gathered, torch.stack(parts)) if rank == last else same(gathered, None)
    out = put(torch.stack([parts[rank]] * size))
    assert await group.all_gather(out[rank], out=out) is out
    check(out, torch.stack(parts))
    assert await group.broadcast(x, last) is x
    check(x, parts[last])

    def piece(source, target):
        return data(source, ((source + 2 * target) % 3, 1 + source), dtype, target)

    for r, got in enumerate(await group.all_gather_v(put(piece(rank, 1)))):
        check(got, piece(r, 1))
    gathered = await group.gather_v(put(piece(rank, 1)), last)
    assert (gathered is None) == (rank != last)
    for r, got in enumerate(gathered or ()):
        check(got, piece(r, 1))
    pieces = [put(piece(rank, r)) for r in range(size)]
    outs = [put(torch.zeros_like(piece(r, rank))) for r in range(size)]
    assert await group.all_to_all(pieces, out=outs) is outs
    for r, got in enumerate(await group.all_to_all(pieces)):
        check(got, piece(r, rank))
        check(outs[r], piece(r, rank))
    stacked = put(torch.stack([parts[rank]] * size))
    assert len(await group.all_to_all(stacked, out=stacked)) == size
    check(stacked, torch.stack(parts))
    out = put(torch.zeros_like(piece(last, rank)))
    assert await group.scatter(pieces if rank == last else None, last, out=out) is out
    check(out, piece(last, rank))
    stacked = put(torch.stack(parts))
    got = await (group.scatter(None, out=x) if rank else group.scatter(stacked))
    check(got, parts[rank])


async def messages(group, put, get):
    """Round a ring in which every rank sends first, to GPUs and to host memory."""
    rank, size = group.rank, group.world_size
    after, before = (rank + 1) % size, (rank - 1) % size
    sent, expected = ([data(r, seed=n) for n in range(5)] for r in (rank, before))
    x, out = put(sent[0]), put(torch.zeros(5, 3))
    await group.send(x, after, tag=3)
    await group.send(sent[1], after, tag=3)
    await group.send(x.copy_(put(sent[2])), after, tag=3)
    await group.send(put(sent[3]), after, tag=3)
    await group.send(put(sent[4]), after, tag=4)
    await group.send(put(torch.zeros(0)), after)

    assert await group.recv(before, tag=4, out=out) is out
    same(get(out), expected[4])
    for n in range(3):
        assert await group.recv_any(tag=3, out=out) == (before, out)
        same(get(out), expected[n])
    same(torch.from_numpy(await group.recv(before, tag=3)), expected[3])
    assert get(await group.recv(before, out=put(torch.zeros(0)))).shape == (0,)


async def staged(group, put, get):
    """What no GPU library has."""
    rank, size = group.rank, group.world_size
    parts = [data(r, dtype=torch.int32) for r in range(size)]
    x = put(parts[rank])
    same(get(await group.scan(x)), fold("sum", parts[: rank + 1]))
    same(get(await group.exscan(x)), fold("sum", [0 * parts[0], *parts[:rank]]))
    same(get(await group.all_reduce(put(parts[rank]), "bxor")), fold("bxor", parts))
    same(get(await group.all_reduce(put(parts[rank]), lambda a, b: b)), parts[-1])
    same(get(await group.all_reduce(put(parts[rank]), algorithm="ring")), fold("sum", parts))
    assert get(await group.all_reduce(put(torch.zeros(0, 2)))).shape == (0, 2)

    out = put(torch.zeros_like(parts[0]))
    assert await group.scatter(parts if rank == 0 else None, out=out) is out
    same(get(out), parts[rank])
    if size > 1:  # rank 1 gives no tensor
        pieces = [put(-part) for part in parts] if rank == 0 else None
        got = await group.scatter(pieces, out=None if rank == 1 else out)
        same(torch.from_numpy(got) if rank == 1 else get(got), -parts[rank])

    after, before = (rank + 1) % size, (rank - 1) % size
    await group.send_object({"x": x}, after)
    same((await group.recv_object(before))["x"], parts[before])

    same(await group.all_gather_object({"x": [x]}), [{"x": [part]} for part in parts])
    obj = {"x": x}
    got = await group.broadcast_object(obj)
    assert got is obj if rank == 0 else torch.equal(got["x"], parts[0])


async def everything(group, put, get):
    await reductions(group, put, get)
    await reductions(group, put, get, "max", dtype=torch.bfloat16)
    await movements(group, put, get)
    await messages(group, put, get)
    await staged(group, put, get)
    return group.gpu_route
