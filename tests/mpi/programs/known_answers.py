"""Every family of calls, against numpy's answers. It passes under Open MPI too."""

import threading
from collections import Counter

import numpy as np
from mpi4py import MPI
from numpy.testing import assert_array_equal as check
from numpy.testing import assert_raises

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
after, before = (rank + 1) % size, (rank - 1) % size
status, random = MPI.Status(), np.random.default_rng(7)


def messages():
    room = np.full(5, -1.0)
    request = world.Irecv(room, MPI.ANY_SOURCE)
    world.Ssend(np.arange(3.0) + rank, after, tag=9)
    request.Wait(status)
    check(room, [before, before + 1, before + 2, -1, -1])
    assert (status.source, status.tag, status.Get_count(MPI.DOUBLE)) == (before, 9, 3)
    world.Barrier()
    (request := world.irecv(tag=1)).Cancel()
    request.Wait(status)
    assert status.Is_cancelled()
    world.Barrier()
    threading.Timer(0.05, (request := world.irecv(tag=5)).Cancel).start()
    request.Wait(status)
    assert status.Is_cancelled()
    sends = [world.isend({n}, after, n) for n in (1, 2)]
    message = world.mprobe(before)
    assert (world.recv(source=before), message.recv()) == ({2}, {1})
    MPI.Request.Waitall(sends)
    x, y = np.zeros(200_000), np.zeros(200_001)
    both = [world.Recv_init(y, before), world.Send_init(x, after)]
    for step in range(3):
        x[:] = rank + step
        MPI.Prequest.Startall(both)
        MPI.Request.Waitall(both)
        check(y, [before + step] * len(x) + [0])
    world.Sendrecv_replace(x, after, source=before)
    check(x, before + 2)
    world.Recv(y, MPI.PROC_NULL, status=status)
    assert (status.source, status.count) == (MPI.PROC_NULL, 0)


def datatypes():
    for _ in range(20):
        sizes = random.integers(1, 6, 3)
        starts = random.integers(0, sizes)
        counts, order = random.integers(1, sizes - starts + 1), random.choice(["C", "F"])
        layout = getattr(MPI, f"ORDER_{order}")
        kind = MPI.DOUBLE.Create_subarray(sizes, counts, starts, layout).Commit()
        cube, part = random.random(sizes).copy(order), tuple(map(slice, starts, starts + counts))
        row, copy, expected = np.empty(counts.prod()), np.zeros_like(cube), np.zeros_like(cube)
        world.Sendrecv([cube + rank, kind], after, 0, row, before)
        check(row, cube[part].ravel(order) + before)
        world.Sendrecv(row, before, 0, [copy, kind], after)
        expected[part] = cube[part] + rank
        check(copy, expected)
        places, x = random.permutation(10)[:4] * 3, np.arange(30) * (rank == 0)
        world.Bcast([x, 1, MPI.INT64_T.Create_indexed([1, 2, 3, 0], places).Commit()])
        chosen = {0, *(at + n for at, k in zip(places, (1, 2, 3), strict=False) for n in range(k))}
        check(x, [n * (n in chosen or rank == 0) for n in range(30)])
    record = np.dtype("i2,f8,u1", align=True)
    kind = MPI.Datatype.Create_struct([1] * 3, [0, 8, 16], [MPI.SHORT, MPI.DOUBLE, MPI.BYTE])
    assert (kind.Commit().size, kind.extent) == (11, record.itemsize)
    everyone = np.zeros(size, record)
    world.Allgather([np.array([(rank, rank / 2, 3)], record), kind], [everyone, kind])
    assert everyone.tolist() == [(n, n / 2, 3) for n in range(size)]


def lifetimes():
    """Datatypes and requests may be freed while they are in use."""
    x, y = np.arange(6.0) + rank, np.zeros(6)
    spec = [y, [1, 0], kind := MPI.DOUBLE.Create_vector(3, 1, 2).Commit()]
    both = [world.Recv_init(spec, before), world.Send_init([x, 1, kind], after)]
    spec[0] = None
    kind.Free()
    MPI.Prequest.Startall(both)
    while not both[0].Get_status():
        pass
    check(y, [before, 0, before + 2, 0, before + 4, 0])
    MPI.Request.Waitall(both)
    y[:] = 0
    both[0].Start()
    both[0].Free()
    world.Ssend(np.ones(3), after)
    deadline = MPI.Wtime() + 30
    while y.sum() < 3 and MPI.Wtime() < deadline:
        world.Iprobe()
    check(y, [1, 0] * 3)

    def add(first, second, datatype):
        np.frombuffer(second)[:] += np.frombuffer(first)

    pair = MPI.DOUBLE.Create_contiguous(2).Commit()
    request = world.Iallreduce(MPI.IN_PLACE, [y, pair], MPI.Op.Create(add))
    pair.Free()
    while not request.Get_status():
        pass
    check(y, [size, 0] * 3)
    request.Wait()


def truncation():
    sends = [world.Issend(np.full(n, n), after) for n in (4, 1)]
    with assert_raises(MPI.Exception) as caught:
        world.Recv(room := np.zeros(2, int), before)
    assert caught.exception.Get_error_class() == MPI.ERR_TRUNCATE
    world.Recv(room, before, status=status)
    assert (room[0], status.Get_count(MPI.INT64_T)) == (1, 1)
    MPI.Request.Waitall(sends)


def reductions():
    rows = random.integers(0, 4, (size, 6))
    ufuncs = {"SUM": np.add, "PROD": np.multiply, "MAX": np.maximum, "BXOR": np.bitwise_xor}
    for name, ufunc in {**ufuncs, "LAND": np.logical_and, "LXOR": np.logical_xor}.items():
        world.Iallreduce(MPI.IN_PLACE, x := rows[rank].copy(), getattr(MPI, name)).Wait()
        check(x, ufunc.reduce(rows))
    world.Scan(rows[rank], x)
    check(x, rows.cumsum(axis=0)[rank])
    pairs = np.array([(v, rank) for v in rows[rank]], np.dtype("f8,i4", align=True))
    world.Allreduce(MPI.IN_PLACE, [pairs, MPI.DOUBLE_INT], MPI.MINLOC)
    check(pairs["f1"], rows.argmin(axis=0))

    def append_digits(first, second, datatype):
        a, b = np.frombuffer(first, int), np.frombuffer(second, int)
        b += a * 10 ** np.ceil(np.log10(b + 1)).astype(int)

    world.Allreduce(np.array([rank + 1]), x[:1], MPI.Op.Create(append_digits))
    assert str(x[0]) == "123456789"[:size]
    assert world.allreduce(Counter([rank % 2])) == Counter(n % 2 for n in range(size))
    assert world.allreduce(rank + 2, MPI.LAND) is world.allreduce(rank, MPI.LOR) is True
    for number in 0.5, np.float64(0.5), np.float32(0.5), np.array(0.5), np.array([0.5]):
        assert [*map(repr, world.allgather(number))] == [repr(number)] * size
    assert world.exscan([rank]) == (list(range(rank)) or None)


def moves():
    counts = random.integers(0, 3, (size, size))
    x = np.repeat(np.arange(size) + 10.0 * rank, counts[rank])
    world.Alltoallv(
        [x, counts[rank]], [y := np.empty(counts[:, rank].sum()), counts[:, rank].copy()]
    )
    check(y, np.repeat(10 * np.arange(size) + rank, counts[:, rank]))
    places = list(range(2 * size - 2, -1, -2))
    world.Gatherv(np.array([rank]), [y := np.full(2 * size, -1), (1, places)], root=size - 1)
    check(y[places], range(size) if rank == size - 1 else -1)
    assert world.alltoall([(rank, n) for n in range(size)]) == [(n, rank) for n in range(size)]
    assert world.scatter("abcdefgh"[:size]) == "abcdefgh"[rank]


def communicators():
    half = world.Split(rank % 2, -rank)
    assert half.allgather(rank) == list(range(rank % 2, size, 2))[::-1]
    between = half.Create_intercomm(half.size - 1, world, 1 - rank % 2)
    assert between.allgather(rank) == list(range(1 - rank % 2, size, 2))[::-1]
    assert between.Merge(rank % 2).size == size
    if rank:
        others = world.Create_group(world.group.Excl([0]))
        assert others.allgather(rank) == list(range(1, size))
    assert world.group.Incl([]) == MPI.GROUP_EMPTY
    assert MPI.Compute_dims(72, [0, 0, 2]) == [6, 6, 2]
    grid = world.Create_cart([1, size], [False, True])
    assert grid.Shift(1, 1) == (before, after)
    assert grid.Shift(0, 1) == (MPI.PROC_NULL,) * 2
    assert (grid.Sub([True, False]).size, grid.Dup().coords) == (1, [0, rank])
    deleted = []
    key = MPI.Comm.Create_keyval(lambda c, k, v: v + 1, lambda c, k, v: deleted.append(v))
    half.Set_attr(key, 1)
    half.Dup().Free()
    assert deleted == [2]
    host = world.Split_type(MPI.COMM_TYPE_SHARED)
    window = MPI.Win.Allocate_shared(8 * size * (rank == 0), 8, comm=host)
    (table := np.ndarray(size, float, window.Shared_query(0)[0]))[rank] = rank + 1
    window.Fence()
    check(table, np.arange(size) + 1)
    assert window.Shared_query(0)[0].cast("d")[0] == 1
    window.Free()


for family in messages, datatypes, lifetimes, truncation, reductions, moves, communicators:
    family()
    world.Barrier()
print("right")
