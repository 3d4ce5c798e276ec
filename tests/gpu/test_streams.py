"""On the rig: calls follow the caller's stream, and nothing else waits for the GPU meanwhile."""

import asyncio
import ctypes

import numpy as np
import pytest
import torch

from ringcomm import Backend
from ringcomm.gpu.worker import Worker
from ringcomm.testing import local_groups
from tests.gpu.stand_in import CARD, DEVICE, ON_RIG, carried, gpu, on_own_card, until
from tests.ranks import config, each

pytestmark = pytest.mark.skipif(not ON_RIG, reason="needs the rig: run tests/platforms/gpu")


class SlowKernel:
    """Holds up a stream of its own until `finish`, and then sets `x` to `values`."""

    def __init__(self, x, values):
        self._c, self._semaphore = ctypes.CDLL(None), (ctypes.c_long * 8)()
        self._values, self.stream, self.finished = gpu(values), torch.cuda.Stream(DEVICE), False
        self._c.sem_init(self._semaphore, 0, 0)
        with torch.cuda.device(DEVICE), self.stream:
            handle = ctypes.c_void_p(self.stream.cuda_stream)
            assert not self._c.cudaLaunchHostFunc(handle, self._c.sem_wait, self._semaphore)
            x.copy_(self._values)

    def then(self, call, *args, **kwargs):
        """Make a call with this stream current."""
        with torch.cuda.device(DEVICE), self.stream:
            return asyncio.create_task(call(*args, **kwargs))

    def finish(self):
        self.finished = True
        self._c.sem_post(self._semaphore)


@pytest.fixture
def slow_kernel(cards):
    kernels = []
    yield lambda *args: kernels.append(SlowKernel(*args)) or kernels[-1]
    for kernel in kernels:
        kernel.finish()
        with torch.cuda.device(DEVICE):
            kernel.stream.synchronize()


@pytest.mark.parametrize("backend", [Backend.AUTO, Backend.TCP])
async def test_a_call_follows_its_stream_and_leaves_the_engine_free(slow_kernel, backend):
    async with local_groups(2, config=config(backend=backend)) as groups:
        kernel = slow_kernel(x := gpu([0.0]), [41.0])
        CARD.set(0)
        calls = [kernel.then(groups[0].all_reduce, x)]
        CARD.set(1)
        calls.append(asyncio.create_task(groups[1].all_reduce(gpu([1.0]))))
        await asyncio.sleep(0.1)
        later = await each(groups, lambda group: group.all_reduce(np.ones(1)))
        assert (later, [call.done() for call in calls]) == ([2, 2], [False, False])
        kernel.finish()
        assert [each.item() for each in await asyncio.gather(*calls)] == [42, 42]


@pytest.mark.parametrize("dst", [0, 1])
async def test_a_message_keeps_its_place_while_its_gpu_is_busy(slow_kernel, dst):
    async with local_groups(2, config=config()) as groups:
        kernel = slow_kernel(x := gpu([0]), [1])
        sending = kernel.then(groups[0].send, x, dst)
        await asyncio.sleep(0)
        await groups[0].send(np.array([2]), dst)
        receiving = asyncio.gather(groups[dst].recv(0), groups[dst].recv(0))
        await asyncio.sleep(0.05)
        kernel.finish()
        await sending
        assert [each.item() for each in await receiving] == [1, 2]


async def test_nothing_enters_the_library_until_the_senders_gpu_is_ready(cards, slow_kernel):
    async with local_groups(2, config=config()) as (sender, receiver):
        kernel = slow_kernel(x := gpu([0]), [7])
        CARD.set(0)
        sending = kernel.then(sender.send, x, 1)
        receiving = asyncio.create_task(on_own_card(lambda g: g.recv(0, out=gpu([0])))(receiver))
        await asyncio.sleep(0.1)
        assert (sending.done(), cards.libraries) == (False, [])
        kernel.finish()
        assert (await asyncio.gather(sending, receiving))[1].item() == 7
    assert carried(cards, 0, 1) == [8]


async def test_a_receive_cancelled_during_its_upload_loses_nothing(slow_kernel, monkeypatch):
    items, enter = [], Worker._enter_streams
    monkeypatch.setattr(Worker, "_enter_streams", lambda *args: items.append(enter(*args)))
    async with local_groups(2, config=config()) as (sender, receiver):
        for n in (1, 2):
            await sender.send(np.array([n]), 1)
        kernel = slow_kernel(out := gpu([0]), [0])
        receiving = kernel.then(receiver.recv, 0, out=out)
        await until(lambda: items)
        receiving.cancel()
        asyncio.get_running_loop().call_later(0.05, kernel.finish)
        with pytest.raises(asyncio.CancelledError):
            await receiving
        assert kernel.finished
        assert [(await receiver.recv(0, out=gpu([0]))).item() for _ in range(2)] == [1, 2]


async def test_close_flushes_a_message_that_is_still_on_the_gpu(slow_kernel):
    async with local_groups(2, config=config()) as (sender, receiver):
        kernel = slow_kernel(x := gpu([0]), [7])
        asyncio.get_running_loop().call_later(0.1, kernel.finish)
        sending = kernel.then(sender.send, x, 1)
        results = await asyncio.gather(sending, sender.close(), receiver.recv(0))
        assert results[2].tolist() == [7]
