"""PyTorch's own backend suite, as it ships in the wheel.

upstream.txt lists the tests that Gloo passes on CPU at three ranks, and the all-to-all ones that
the suite keeps for MPI. The five of `dist.monitored_barrier`, which refuses any backend that is not
called "gloo", run only in Gloo's place. CI runs those, and every fourth of the others under the
name "ringcomm". The slow tier runs the rest, under both names.
"""

import os
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.torch.nursery import join, on_ranks, scratch

NAMES = Path(__file__).with_name("upstream.txt").read_text().split()
PRELOAD = ["torch._dynamo", "tests.torch.upstream"]


def test_the_list_is_whole():
    assert len(set(NAMES)) == 111 + 12


def cases():
    for number, name in enumerate(NAMES):
        if "monitored_barrier" in name:
            yield name, "gloo"
        else:
            yield pytest.param(name, "ringcomm", marks=pytest.mark.frameworks if number % 4 else ())
            yield pytest.param(name, "gloo", marks=pytest.mark.frameworks)


@pytest.mark.parametrize(("name", "backend"), list(cases()))
@on_ranks(3, backend=None, quiet=False)
def test_upstream(rank, size, name, backend):
    import ringcomm.torch
    from tests.torch import upstream

    for directory in ("barrier", "test_dir", "init_dir"):
        (scratch() / directory).mkdir(exist_ok=True)
    os.environ["INIT_METHOD"] = f"file://{scratch()}/init_dir/store"
    if backend == "gloo":
        ringcomm.torch.replace_gloo()
    join(rank, size, backend)
    assert isinstance(dist.group.WORLD, ringcomm.torch.ProcessGroupRingcomm)
    upstream.run(name, backend, rank, str(scratch() / "store"))
    dist.destroy_process_group()
