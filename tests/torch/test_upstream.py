"""PyTorch's own backend suite, as it ships in the wheel.

upstream.txt lists the tests that Gloo passes on CPU at three ranks, and the all-to-all ones that
the suite keeps for MPI. Left out are the five of `dist.monitored_barrier`, which refuses any
backend that is not called "gloo".
"""

import os
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.torch.nursery import join, on_ranks, scratch

NAMES = Path(__file__).with_name("upstream.txt").read_text().split()
PRELOAD = ["torch._dynamo", "tests.torch.upstream"]


def test_the_list_is_whole():
    assert len(set(NAMES)) == 111 + 12 - 5


@pytest.mark.parametrize("name", NAMES)
@on_ranks(3, backend=None, quiet=False)
def test_upstream(rank, size, name):
    from tests.torch import upstream

    for directory in ("barrier", "test_dir", "init_dir"):
        (scratch() / directory).mkdir(exist_ok=True)
    os.environ["INIT_METHOD"] = f"file://{scratch()}/init_dir/store"
    join(rank, size)
    upstream.run(name, rank, str(scratch() / "store"))
    dist.destroy_process_group()
