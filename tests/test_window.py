import asyncio
import contextlib
import random
import time

import ml_dtypes
import numpy as np
import pytest

import ringcomm
from ringcomm import AbortedError, Backend, MismatchError, PeerLostError
from ringcomm.testing import Simulation
from ringcomm.window import EpochError
from tests.processes import Job, assert_blames, die, done, every_mode, failure
from tests.ranks import config, on_ranks

modes = pytest.mark.parametrize("mode", ["deferred", "eager"])
backends = pytest.mark.parametrize("backend", [Backend.TCP, Backend.AUTO], ids=str)


def piece(whole, counts, rank):
    return np.split(whole, np.cumsum(counts)[:-1])[rank]


@modes
@backends
@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
async def test_ranks_make_any_calls_and_the_sums_are_numpys(ranks, backend, mode):
    rng = random.Random(ranks)
    counts = {name: [rng.choice([0, 1, 7, 150_000]) for _ in range(ranks)] for name in "abc"}
    wholes = {name: np.arange(sum(each)) for name, each in counts.items()}
    epochs = [[rng.choices("abc", k=rng.choice([0, 1, 6])) for _ in range(ranks)] for _ in range(4)]

    async def body(group):
        rank = group.rank
        names = random.Random(rank).sample("abc", 3)
        shards = {name: piece(wholes[name], counts[name], rank).copy() for name in names}
        window = await group.window(shards, mode)
        assert window.counts("a") == counts["a"]

        async def work(name, epoch):
            whole = await window.gather(name)
            np.testing.assert_array_equal(whole, wholes[name] + epoch)
            whole *= rank + 1
            await window.scatter_accumulate(name, whole)
            whole[:] = -1

        for epoch, calls in enumerate(epochs):
            async with window.epoch():
                await asyncio.gather(*(work(name, epoch) for name in calls[rank]))
            for name, shard in shards.items():
                weight = sum((r + 1) * theirs.count(name) for r, theirs in enumerate(calls))
                np.testing.assert_array_equal(window.accumulated[name], shard * weight)
            shards["a"] = shards["a"] + 1
            shards["b"] += 1
            shards["c"] += 1

    await on_ranks(ranks, body, backend=backend)


@modes
@pytest.mark.parametrize("dtype", ["f2", ml_dtypes.bfloat16, ">f4", "c16", "u1"])
async def test_any_numeric_dtype_stride_and_byte_order(dtype, mode):
    def strided(values):
        return np.repeat(np.asarray(values).astype(dtype), 2)[::2]

    async def body(group):
        window = await group.window({"w": strided([2 * group.rank + 1, 2 * group.rank + 2])}, mode)
        async with window.epoch():
            for out in (strided([0] * 4), np.zeros(4, dtype)):
                assert await window.gather("w", out=out) is out
                assert out.tolist() == (await window.gather("w")).tolist() == [1, 2, 3, 4]
                await window.scatter_accumulate("w", out)
        return window.accumulated["w"].tolist()

    assert await on_ranks(2, body) == [[4, 8], [12, 16]]


@modes
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
async def test_tensors_come_back_as_tensors(dtype, mode):
    torch = pytest.importorskip("torch")
    dtype = getattr(torch, dtype)

    async def body(group):
        shard = torch.nn.Parameter(torch.full((2,), group.rank + 1, dtype=dtype))
        window = await group.window({"w": shard}, mode)
        async with window.epoch():
            await window.scatter_accumulate("w", await window.gather("w"))
        torch.testing.assert_close(window.accumulated["w"], 2 * shard)

    await on_ranks(2, body)


@backends
@pytest.mark.parametrize(
    "busy", [time.sleep, lambda _: sum(n for n in range(500_000))], ids=["asleep", "python"]
)
def test_an_owner_answers_while_it_blocks_its_loop(tmp_path, backend, busy):
    async def body(group):
        window = await group.window({"w": np.full(100_000, group.rank + 1.0)}, "eager")
        async with window.epoch():
            if group.rank == 1:
                for _ in range(3):
                    await window.scatter_accumulate("w", await window.gather("w"))
                (tmp_path / "done").touch()
            while not (tmp_path / "done").exists():
                busy(0.01)
        return set(window.accumulated["w"])

    assert ringcomm.spawn(body, 2, config=config(backend=backend), timeout=60) == [{3}, {6}]


@modes
@backends
def test_blocking_windows_and_a_prefetch_that_arrives_meanwhile(backend, mode):
    def body(group):
        window = group.window({"w": np.full(500_000, group.rank + 1.0)}, accumulate=mode)
        with window.epoch():
            if group.rank == 0:
                window.prefetch("w")
                while window._state._exposure._running:  # with no call to drive it
                    time.sleep(0.01)
                window.scatter_accumulate("w", window.gather("w", timeout=0))
            window.prefetch("w")  # and never claimed
        return set(window.accumulated["w"])

    assert ringcomm.spawn(body, 2, config=config(backend=backend), timeout=60) == [{1}, {2}]


async def test_deferred_sums_do_not_depend_on_timing():
    async def body(group):
        window, seen = await group.window({"w": np.zeros(100, np.float32)}), set()
        terms = np.random.default_rng(group.rank).normal(size=(4, 300)).astype(np.float32)
        for _ in range(5):
            async with window.epoch():
                for term in terms:
                    await asyncio.sleep(random.random() / 500)
                    await window.scatter_accumulate("w", term)
            seen.add(window.accumulated["w"].tobytes())
        return len(seen)

    assert await on_ranks(3, body) == [1, 1, 1]


@modes
async def test_windows_of_a_subgroup_run_side_by_side(mode):
    async def body(world):
        if not (group := await world.new_group([2, 0])):
            return None
        windows = {key: await group.window({"w": np.array([world.rank])}, mode) for key in "xy"}

        async def use(key):
            async with windows[key].epoch(key=key):
                await windows[key].scatter_accumulate(
                    "w", await windows[key].gather("w") + ord(key)
                )

        await asyncio.gather(*map(use, "xy" if group.rank else "yx"))
        return [window.accumulated["w"].item() for window in windows.values()]

    assert await on_ranks(3, body) == [[240, 242], None, [244, 246]]


@backends
async def test_an_interrupted_call_lets_go_of_its_array_and_still_counts(backend):
    owner, resumed = asyncio.Future(), asyncio.Event()

    async def interrupt(window, x, out):
        with pytest.raises(TimeoutError, match=r"rank 1 in window.gather\('w'\) at .*test_window"):
            await window.gather("w", out=out, timeout=0.3)
        task = asyncio.create_task(window.scatter_accumulate("w", x))
        await asyncio.sleep(0.05)
        assert task.cancel()
        await asyncio.wait([task])
        x[:] = out[:] = 7

    async def body(group):
        window = await group.window({"w": np.ones(4_000_000)}, "eager")
        x, out = np.ones(8_000_000), np.empty(8_000_000)
        async with window.epoch():
            if group.rank == 0:
                with (await owner).progress.lock:  # freezes its engine
                    try:
                        await interrupt(window, x, out)
                    finally:
                        resumed.set()
            else:
                owner.set_result(group._generation.engine)
                await resumed.wait()
        assert group.rank or (out == 7).all()
        assert (window.accumulated["w"] == 1).all()

    await on_ranks(2, body, backend=backend)


@modes
async def test_misuse_is_explained_and_harms_nothing(mode):
    async def body(group):
        with pytest.raises(ValueError, match="'w' must be 1-D"):
            await group.window({"w": np.ones((2, 2))}, mode)
        with pytest.raises(ValueError, match="'deferred' or 'eager'"):
            await group.window({}, "lazy")
        shards = {"w": np.ones(2)}
        window = await group.window(shards, mode)
        with pytest.raises(EpochError, match=r"gather\('w'\) must be called inside"):
            await window.gather("w")
        async with window.epoch():
            with pytest.raises(EpochError, match="already"):
                await window.epoch().__aenter__()
            with pytest.raises(ValueError, match=r"length 4 for 'w', not shape \(2,\)"):
                await window.scatter_accumulate("w", np.ones(2))
            with pytest.raises(TypeError, match="out must be float64 for 'w', not float32"):
                await window.gather("w", out=np.ones(4, np.float32))
            with pytest.raises(ValueError, match=r"no 'v', only \['w'\]"):
                window.prefetch("v")
            await window.scatter_accumulate("w", np.ones(4))
        with pytest.raises(EpochError):
            await window.scatter_accumulate("w", np.ones(4))
        shards["w"] = np.ones(3)
        with pytest.raises(ValueError, match="the shard must have length 2"):
            await window.epoch().__aenter__()
        return window.accumulated["w"].tolist()

    assert await on_ranks(2, body) == [[2, 2], [2, 2]]


@pytest.mark.parametrize(
    "odd", [({"v": np.ones(1)},), ({"w": np.ones(1, "f4")},), ({"w": np.ones(1)}, "eager")]
)
@pytest.mark.usefixtures("patient")
async def test_ranks_that_disagree_on_a_window_are_named(odd):
    async def body(group):
        await group.window(*(odd if group.rank == 1 else ({"w": np.ones(1)},)))

    for error in await on_ranks(3, body, errors=True):
        assert isinstance(error, MismatchError)
        assert error.ranks == [1]


async def test_an_exception_in_an_epoch_reaches_the_others():
    async def body(group):
        window = await group.window({"w": np.ones(1)})
        async with window.epoch():
            if group.rank == 1:
                raise KeyError("oops")

    other, own = await on_ranks(2, body, errors=True)
    assert isinstance(own, KeyError)
    assert isinstance(other, AbortedError)
    assert "rank 1 left an epoch on KeyError" in str(other)


@pytest.mark.parametrize("accumulate", ["deferred", "eager"])
@every_mode
@pytest.mark.parametrize("ending", ["dies", "closes"])
def test_a_lost_owner_is_named(mode, ending, accumulate):
    async def body(group, line):
        window = await done(group.window({"w": np.ones(100_000)}, accumulate))

        async def work():
            async with contextlib.AsyncExitStack() as stack:
                enter = stack.enter_context if mode.blocking else stack.enter_async_context
                await done(enter(window.epoch()))
                if group.rank == 1:
                    await done(group.recv(0))
                    if ending == "closes":
                        await done(group.close())
                    die()
                await done(group.send(np.ones(1), 1))
                while True:
                    await done(window.scatter_accumulate("w", await done(window.gather("w"))))

        return await failure(work)

    with Job(mode) as job:
        survivor, owner = job.ranks(2, body)
        assert_blames([survivor.hear()], PeerLostError, [1])
        owner.assert_killed()


def test_a_timeout_names_the_owner_that_does_not_answer():
    async def body(group):
        window = await group.window({"w": np.ones(2)})
        async with window.epoch():
            await asyncio.sleep(2)
            if not group.rank:
                with pytest.raises(TimeoutError, match=r"for rank 2 in window\.gather"):
                    await window.gather("w", timeout=1)

    simulation = Simulation(3)
    simulation.delay(2, 4, after=1)
    simulation.run(body)
