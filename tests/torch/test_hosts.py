"""A job on two hosts, which are network namespaces."""

import os
import subprocess
import sys

import pytest

from bench import namespaces
from tests.torch.nursery import ENVIRONMENT

SCRIPT = """
import os, sys, torch, torch.distributed as dist
from datetime import timedelta
rank, first, second = int(sys.argv[1]), *sys.argv[2:]
# The store is with rank 0, which knows it as localhost; and then with rank 1.
for owner, host in enumerate([first if rank else "127.0.0.1", second]):
    store = dist.TCPStore(host, 29500, is_master=rank == owner, wait_for_workers=False)
    timeout = timedelta(seconds=30)
    dist.init_process_group("ringcomm", store=store, rank=rank, world_size=2, timeout=timeout)
    dist.all_reduce(x := torch.ones(1 << 18))
    print(x.mean().item())
    dist.destroy_process_group()
"""


def test_hosts_meet_wherever_the_store_is():
    if not namespaces.available():
        pytest.skip("cannot make network namespaces here")
    with namespaces.network(2) as hosts:
        addresses = [host.address for host in hosts]
        ranks = [
            subprocess.Popen(
                [*host.prefix, sys.executable, "-c", SCRIPT, str(rank), *addresses],
                env=os.environ | ENVIRONMENT,
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank, host in enumerate(hosts)
        ]
        assert [rank.communicate()[0] for rank in ranks] == ["2.0\n2.0\n"] * 2
