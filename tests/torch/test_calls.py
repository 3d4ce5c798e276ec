"""Every call of `torch.distributed`, against what one process works out."""

import functools
import itertools
import random
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.testing import assert_close

from tests.torch.nursery import on_ranks

both_ways = pytest.mark.parametrize("later", [False, True])
FOLDS = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
DTYPES = [
    *(torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64),
    *(torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64),
]


def data(seed, *shape, dtype=torch.float32):
    return torch.randint(0, 3, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def runner(later):
    def run(call, *args, **kwargs):
        work = call(*args, async_op=later, **kwargs)
        if later:
            work.wait()

    return run


def disguised(tensor, chance):
    """An equal tensor, laid out at random in a larger one, and a check that the rest is intact."""
    how = chance.choice(["plain", "transposed", "strided"])
    if how == "plain":
        return tensor.clone(), lambda: None
    if how == "transposed":
        return tensor.mT.contiguous().mT.clone(), lambda: None
    whole = torch.stack([tensor, torch.ones_like(tensor)], -1)
    return whole[..., 0], lambda: same(whole[..., 1], torch.ones_like(tensor))


def exercise(rank, size, later, case, wrap=lambda tensor: tensor):
    """One random shape and dtype through every collective, in a layout that differs by rank."""
    shared, own, run, checks = (
        random.Random(case),
        random.Random(case * 7 + rank),
        runner(later),
        [],
    )
    dtype = shared.choice([torch.float32, torch.int64, torch.bfloat16, torch.int16])
    shape = shared.choice([0, 1, 3, 200]), shared.choice([1, 5, 150])
    root = shared.randrange(size)

    def given(source, target=0):
        return data(case * 100 + source * 10 + target, *shape, dtype=dtype)

    def mine(tensor=None):
        tensor, check = disguised(torch.full_like(given(0), 9) if tensor is None else tensor, own)
        checks.append(check)
        return wrap(tensor)

    def equal(actual, expected):
        pairs = zip(actual, expected, strict=True)
        for left, right in pairs if isinstance(actual, list) else [(actual, expected)]:
            same(left.cpu().as_subclass(torch.Tensor), right)

    ranks = range(size)
    everyone, for_me = [given(r) for r in ranks], [given(r, rank) for r in ranks]
    from_me = [given(rank, r) for r in ranks]
    run(dist.all_reduce, x := mine(given(rank)))
    equal(x, sum(everyone))
    run(dist.reduce, x := mine(given(rank)), root)
    equal(x, sum(everyone) if rank == root else given(rank))
    run(dist.broadcast, x := mine(given(rank)), root)
    equal(x, given(root))
    run(dist.all_gather, out := [mine() for _ in ranks], mine(given(rank)))
    equal(out, everyone)
    run(dist.all_gather_into_tensor, x := mine(torch.cat(from_me)), mine(given(rank)))
    equal(x, torch.cat(everyone))
    out = [mine() for _ in ranks] if rank == root else None
    run(dist.gather, mine(given(rank)), out, root)
    if out:
        equal(out, everyone)
    run(dist.scatter, x := mine(), [mine(t) for t in from_me] if rank == root else None, root)
    equal(x, given(root, rank))
    run(dist.reduce_scatter, x := mine(), [mine(t) for t in from_me])
    equal(x, sum(for_me))
    run(dist.reduce_scatter_tensor, x := mine(), source := mine(torch.cat(from_me)))
    equal([x, source], [sum(for_me), torch.cat(from_me)])
    run(dist.all_to_all, out := [mine() for _ in ranks], [mine(t) for t in from_me])
    equal(out, for_me)
    run(dist.all_to_all_single, x := mine(torch.cat(everyone)), mine(torch.cat(from_me)))
    equal(x, torch.cat(for_me))
    sending = dist.isend(mine(given(rank)), (rank + 1) % size)
    dist.irecv(x := mine(), (rank - 1) % size).wait()
    sending.wait()
    equal(x, given((rank - 1) % size))
    run(dist.barrier)
    for check in checks:
        check()


@both_ways
@on_ranks(3)
def test_random_shapes_and_layouts(rank, size, later):
    for case in range(30):
        exercise(rank, size, later, case)


@both_ways
@on_ranks(1)
def test_a_world_of_one(rank, size, later):
    for case in range(5):
        exercise(rank, size, later, case)


@on_ranks(3)
def test_every_dtype_and_op(rank, size):
    for dtype in DTYPES:
        dist.broadcast(x := data(rank, 50, dtype=dtype), 1)
        same(x, data(1, 50, dtype=dtype))
        for name, fold in FOLDS.items():
            real = dtype.is_floating_point
            if (name[0] == "B" and real) or (dtype.is_complex and name != "SUM"):
                continue
            wide = dtype if dtype.is_complex else torch.float64 if real else torch.int64
            inputs = [data(r, 50, dtype=dtype) for r in range(size)]
            expected = functools.reduce(fold, [each.to(wide) for each in inputs]).to(dtype)
            dist.all_reduce(inputs[rank], getattr(ReduceOp, name))
            same(inputs[rank], expected)


@on_ranks(3)
def test_averages_premultiplied_sums_and_nan(rank, size):
    dist.all_reduce(x := torch.full([4], float(rank)), ReduceOp.AVG)
    same(x, torch.ones(4))
    for factor in (rank + 0.5, torch.tensor([rank + 0.5])):
        op = dist._make_nccl_premul_sum(factor)
        dist.all_reduce(x := torch.ones(4), op)
        same(x, torch.full([4], 4.5))
        dist.reduce(x := torch.ones(4), 1, op)
        same(x, torch.full([4], 4.5 if rank == 1 else 1.0))
        dist.reduce_scatter_tensor(x, source := torch.ones(12), op)
        same([x, source], [torch.full([4], 4.5), torch.ones(12)])
        dist.all_reduce_coalesced(pair := [torch.ones(2), torch.ones(3)], op)
        same(torch.cat(pair), torch.full([5], 4.5))
    for op in (ReduceOp.MIN, ReduceOp.MAX):
        x = torch.zeros(size)
        x[rank] = torch.nan
        dist.all_reduce(x, op)
        assert x.isnan().all()


@both_ways
@on_ranks(3)
def test_uneven_sizes(rank, size, later):
    run, ranks = runner(later), range(size)
    pieces = [data(r, 700 * r) for r in ranks]
    run(dist.all_gather, out := [torch.empty_like(t) for t in pieces], pieces[rank])
    same(out, pieces)
    out = [torch.empty_like(t) for t in pieces] if rank == 1 else None
    run(dist.gather, pieces[rank], out, 1)
    same(out, pieces if rank == 1 else None)
    run(dist.scatter, x := torch.empty(700 * rank), pieces if rank == 1 else None, 1)
    same(x, pieces[rank])
    run(dist.reduce_scatter, x, pieces)
    same(x, size * pieces[rank])
    sent = [data(rank, 300 * rank + r, 2) for r in ranks]
    received = [data(r, 300 * r + rank, 2) for r in ranks]
    run(dist.all_to_all, out := [torch.empty_like(t) for t in received], sent)
    same(out, received)
    x, splits = torch.empty_like(torch.cat(received)), [[*map(len, t)] for t in (received, sent)]
    run(dist.all_to_all_single, x, torch.cat(sent), *splits)
    same(x, torch.cat(received))


@both_ways
@on_ranks(3)
def test_coalesced_calls(rank, size, later):
    lengths, ranks, run = (1, 5, 100_000), range(size), runner(later)
    everyone = [[data(r + n, size * n) for n in lengths] for r in ranks]
    totals = [sum(each) for each in zip(*everyone, strict=True)]
    run(dist.all_reduce_coalesced, tensors := [t.clone() for t in everyone[rank]])
    same(tensors, totals)
    out = [[torch.empty_like(t) for t in totals] for _ in ranks]
    run(dist.all_gather_coalesced, out, everyone[rank])
    same(out, everyone)
    gathered = [torch.cat(each) for each in zip(*everyone, strict=True)]
    scattered = [t.chunk(size)[rank] for t in totals]
    cases = (dist.all_gather_into_tensor, gathered), (dist.reduce_scatter_tensor, scattered)
    for (call, expected), device in itertools.product(cases, [None, torch.device("cpu")]):
        out = [torch.empty_like(t) for t in expected]
        with dist._coalescing_manager(device=device, async_ops=later) as manager:
            for pair in zip(out, everyone[rank], strict=True):
                call(*pair)
        manager.wait()
        same(out, expected)


@on_ranks(3)
def test_objects(rank, size):
    dist.all_gather_object(out := [None] * size, {"rank": rank})
    assert out == [{"rank": r} for r in range(size)]
    dist.gather_object("x" * rank, out if rank == 1 else None, 1)
    assert rank != 1 or out == ["", "x", "xx"]
    dist.broadcast_object_list(out := [rank, range(rank)], 2)
    assert out == [2, range(2)]
    dist.scatter_object_list(out := [None], ["a", "bb", "ccc"], 0)
    assert out == [["a", "bb", "ccc"][rank]]
    if rank == 0:
        dist.send_object_list([{1}], 2)
    elif rank == 2:
        dist.recv_object_list(out, 0)
        assert out == [{1}]


@both_ways
@on_ranks(3)
def test_sparse_all_reduce(rank, size, later):
    for dtype, dimensions in itertools.product([torch.float32, torch.bfloat16], [1, 2]):
        dense = [data(r, 40, 3, dtype=dtype) * r for r in range(size)]  # rank 0 has no entries
        runner(later)(dist.all_reduce, x := dense[rank].to_sparse(dimensions))
        assert x.is_sparse
        same(x.to_dense(), sum(dense))


@on_ranks(3)
def test_messages(rank, size):
    dist.isend(data(rank, 100_000), rank, tag=3).wait()
    dist.irecv(x := torch.empty(100_000), rank, tag=3).wait()
    same(x, data(rank, 100_000))
    if rank:
        dist.send(data(rank, 100_000), 0, tag=rank)
    else:
        assert dist.recv(x, tag=2) == 2
        work = dist.irecv(x, tag=1)
        while not work.is_completed():
            time.sleep(0.001)
        same(x, data(1, 100_000))
        assert work._source_rank() == 1
    receive = dist.P2POp(dist.irecv, x, (rank - 1) % size)
    send = dist.P2POp(dist.isend, data(rank, 100_000), (rank + 1) % size)
    for work in dist.batch_isend_irecv([receive, send]):
        work.wait()
    same(x, data((rank - 1) % size, 100_000))


@on_ranks(2)
def test_only_the_number_of_elements_must_agree(rank, size):
    dist.broadcast(x := torch.tensor(5) if rank else torch.tensor([7]), 0)
    assert x.item() == 7
    dist.all_reduce(x := torch.ones(6) if rank else torch.ones(2, 3))
    assert x.sum() == 12


@on_ranks(2)
def test_tensors_stay_what_they_were(rank, size):
    leaf = torch.ones(3, 2, requires_grad=True)
    for x in (leaf, leaf.T):
        dist.all_reduce(x)
    assert leaf._version == 0
    same(leaf.detach(), torch.full([3, 2], 4.0))
    dist.all_reduce(x := torch.ones(3))
    x.resize_(1000)
    with torch.inference_mode():
        future = dist.all_reduce(x := torch.ones(3, 2).T, async_op=True).get_future()
    future.wait()
    assert x.sum() == 12
    dist.group.WORLD.broadcast([x := torch.tensor([1j + rank]).conj()]).wait()
    assert x.item() == -1j


@on_ranks(2)
def test_work_advances_with_nobody_waiting(rank, size):
    out = [torch.zeros(1 << 20) for _ in range(size)]
    work = dist.all_gather(out, torch.ones(1 << 20), async_op=True)  # has two phases
    while not all(each.all() for each in out):
        time.sleep(0.005)
    assert work.wait()
    assert work.is_completed()
    assert work.is_success()
    assert work.exception() is None
    assert work.result()[0] is out[0]


@on_ranks(2)
def test_many_in_flight_are_awaited_in_any_order(rank, size):
    tensors = [torch.full([1 << n % 18], float(n)) for n in range(100)]
    works = [dist.all_reduce(x, async_op=True) for x in tensors]
    for n, work in enumerate(random.Random(rank).sample(works, len(works))):
        (work.get_future() if n % 2 else work).wait()
    assert all((x == 2 * n).all() for n, x in enumerate(tensors))


@on_ranks(2)
def test_callbacks_may_wait_for_further_collectives(rank, size):
    def double(depth, future):
        if depth:
            inner = dist.all_reduce(future.value()[0], async_op=True).get_future()
            return inner.then(functools.partial(double, depth - 1)).wait()
        return future.value()[0]

    time.sleep(0.05 * rank)
    first = dist.all_reduce(torch.ones(200_000), async_op=True).get_future()
    assert (first.then(functools.partial(double, 9)).wait() == 1024).all()


@on_ranks(2)
def test_blocking_calls_stay_on_their_thread(rank, size):
    dist.all_reduce(x := torch.ones(1 << 20))
    (dist.recv if rank else dist.send)(x, 1 - rank)
    dist.barrier()
    assert "ringcomm-background" not in [thread.name for thread in threading.enumerate()]


@on_ranks(3)
def test_subgroups_share_the_connections(rank, size):
    dist.barrier()
    threads = threading.active_count()
    for ranks in ([0, 2], [1, 2], [0, 2], [1], [0, 1, 2]):
        for local in (False, True):
            group = dist.new_group(ranks, use_local_synchronization=local and len(ranks) == 3)
            if rank in ranks:
                dist.all_reduce(x := torch.tensor(1 << rank), group=group)
                assert x == sum(1 << r for r in ranks)
                assert threading.active_count() == threads
            dist.destroy_process_group(group)


@on_ranks(2)
def test_functional_collectives(rank, size):
    world, x = dist.group.WORLD, data(rank, 4)
    total, both = data(0, 4) + data(1, 4), torch.cat([data(0, 4), data(1, 4)])
    same(functional.all_reduce(x, "sum", world) + 0, total)
    same(functional.all_gather_tensor(x, 0, world) + 0, both)
    same(functional.reduce_scatter_tensor(x, "sum", 0, world) + 0, total.chunk(2)[rank])
    same(functional.broadcast(x, 1, world) + 0, data(1, 4))
    swapped = functional.all_to_all_single(x, None, None, world)
    same(swapped + 0, both.view(2, 2, 2)[:, rank].flatten())
    dist.all_reduce(pending := functional.all_reduce(x, "sum", world))
    same(pending + 0, 2 * total)
    operators = torch.ops._c10d_functional
    for group in (world, dist.new_group(backend="gloo")):
        out = operators.all_gather_into_tensor_out(x, size, group.group_name, out=torch.empty(8))
        same(operators.wait_tensor(out), both)


@on_ranks(2, quiet=False)
def test_calls_show_in_the_profiler(rank, size):
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(2, 3))
        dist.broadcast(torch.ones(5), 0, async_op=True).wait()
    shapes = {event.name: event.input_shapes for event in profile.events()}
    assert shapes["ringcomm:all_reduce"] == [[2, 3]]
    assert shapes["ringcomm:broadcast"] == [[5]]
    assert "ringcomm:wait" in shapes


@pytest.mark.parametrize("later", [False, True])
@on_ranks(2)
def test_a_barrier_waits_for_earlier_collectives_but_not_for_messages(rank, size, later):
    receive = dist.irecv(message := torch.zeros(1), 1 - rank)
    for _ in range(5):
        tensors = [torch.ones(1 << 21), torch.ones(1 << 20, 2)[:, 0]]
        works = [dist.all_reduce(x, async_op=True) for x in tensors]
        dist.barrier(async_op=True).get_future().wait() if later else dist.barrier()
        assert [x[-1].item() for x in tensors] == [size, size]
        assert all(work.is_completed() for work in works)
    dist.send(torch.ones(1), 1 - rank)
    receive.wait()
    assert message == 1


@pytest.mark.parametrize("later", [False, True])
@on_ranks(3)
def test_an_average_of_integers_rounds_toward_zero(rank, size, later):
    def average(call, *arguments):
        if work := call(*arguments, op=dist.ReduceOp.AVG, async_op=later):
            work.wait()

    for dtype in torch.int8, torch.int32, torch.int64:
        mine = torch.tensor([[1, -1, 7], [2, -2, 0], [2, -2, -1]][rank], dtype=dtype)
        expected = [1, -1, 2]
        average(dist.all_reduce, x := mine.clone())
        average(dist.all_reduce, strided := mine.repeat_interleave(2)[::2])
        average(dist.all_reduce, sparse := mine.to_sparse())
        average(dist.all_reduce_coalesced, many := [mine.clone(), mine.clone()])
        for each in x, strided, sparse.to_dense(), *many:
            assert each.tolist() == expected
        average(dist.reduce, x := mine.clone(), 1)
        assert x.tolist() == (expected if rank == 1 else mine.tolist())
        average(dist.reduce_scatter_tensor, x := mine[:1].clone(), mine)
        assert x.item() == expected[rank]
    average(dist.all_reduce, x := torch.tensor([2**61 + 1 + rank]))
    assert x.item() == 2**61 + 2
    with pytest.raises(dist.DistBackendError, match="to average"):
        dist.all_reduce(x, dist.ReduceOp.AVG if rank else dist.ReduceOp.SUM, dist.new_group())


@on_ranks(2)
def test_a_shorter_message_fills_the_start_of_the_tensor(rank, size):
    for length in 0, 3, 100_000:
        for src, step in (1, 1), (None, 1), (1, 2):
            if rank:
                dist.send(torch.arange(length), 0)
            else:
                x = torch.full([step * (length + 5)], -1)[::step]
                assert dist.recv(x, src) == 1
                assert x.tolist() == [*range(length), *[-1] * 5]


@on_ranks(2)
def test_the_calls_that_torch_2_14_adds(rank, size):
    whole, mine, world = torch.zeros(4), torch.full([2], rank + 1.0), dist.group.WORLD
    if hasattr(dist, "gather_single"):
        dist.gather_single(mine, whole if rank else None, 1)
        assert dist.get_backend_impl() is world
    else:
        world.gather_single(whole, mine, 1).wait()
    assert whole.tolist() == ([1, 1, 2, 2] if rank else [0] * 4)


@on_ranks(1)
def test_a_blocking_method_still_gives_its_tensors(rank, size):
    options, x = dist.AllreduceOptions(), torch.ones(1)
    options.asyncOp = False
    assert dist.group.WORLD.allreduce([x], options).get_future().wait()[0] is x
    dist.all_reduce(lazy := torch.tensor([2j]).conj().imag)
    assert lazy == -2


@on_ranks(2)
def test_outputs_that_share_memory_are_refused_and_versions_stay(rank, size):
    x, room = torch.ones(2), torch.zeros(4)
    for outputs in [room[:2]] * 2, [room[:2], room[1:3]], [room[::2], room[2:]]:
        with pytest.raises(ValueError, match="share memory"):
            dist.all_gather(outputs, x)
        with pytest.raises(ValueError, match="share memory"):
            dist.all_to_all(outputs, [x, x])
    with pytest.raises(ValueError, match="expanded"):
        dist.all_reduce(room.unfold(0, 2, 1))
    dist.all_gather([room[::2], room[1::2]], x * rank)
    dist.all_reduce(x)
    assert (room.tolist(), room._version, x._version) == ([0, 1, 0, 1], 0, 0)
