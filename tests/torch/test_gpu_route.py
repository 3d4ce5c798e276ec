"""GPU tensors given to the backend, with Gloo in NCCL's place."""

import pytest
import torch
import torch.distributed as dist

from tests.gpu.stand_in import GpuTensor, install
from tests.torch.nursery import join, on_ranks
from tests.torch.test_calls import exercise


@pytest.mark.parametrize("later", [False, True])
@on_ranks(2, backend=None)
def test_a_mixed_backend_string_keeps_the_gpu_library(rank, size, later):
    install()
    dist.distributed_c10d.has_torch_function = lambda _: False  # as for real CUDA tensors
    join(rank, size, "cpu:ringcomm,cuda:nccl")
    for case in range(12):
        exercise(rank, size, later, case, lambda tensor: tensor.as_subclass(GpuTensor))
    dist.all_reduce(on_cpu := torch.ones(1))
    assert on_cpu == size
    assert dist.group.WORLD.gpu_route == "gloo"
    dist.destroy_process_group()
