"""A job on two hosts, which are network namespaces."""

import os
import subprocess
import sys

import pytest

from bench import namespaces
from tests.launch.hosts import named, on
from tests.torch.nursery import ENVIRONMENT

SCRIPT = """
import os, sys, torch, torch.distributed as dist
from datetime import timedelta
rank, backend, path, first, second = int(sys.argv[1]), *sys.argv[2:]
if backend == "gloo":  # the hosts are also clones of one snapshot
    import ringcomm.support.system
    ringcomm.support.system.host_identity = lambda: "the same"
# The store is with rank 0, which knows it as localhost; and then with rank 1.
for owner, host in enumerate([first if rank else "127.0.0.1", second]):
    store = dist.TCPStore(host, 29500, is_master=rank == owner, wait_for_workers=False)
    timeout = timedelta(seconds=30)
    dist.init_process_group(backend, store=store, rank=rank, world_size=2, timeout=timeout)
    dist.all_reduce(x := torch.ones(1 << 18))
    print(x.mean().item())
    dist.destroy_process_group()
# With a file for a store, the second host has only rank 0's word for where that is.
dist.init_process_group(backend, f"file://{path}", rank=rank, world_size=2, timeout=timeout)
dist.all_reduce(x := torch.ones(1 << 18))
assert type(dist.group.WORLD).__module__.startswith("ringcomm")
print(x.mean().item())
"""
PYTHON = [sys.executable, "-c", SCRIPT]


@pytest.mark.parametrize("backend", ["ringcomm", "gloo"])
def test_hosts_meet_wherever_the_store_is(tmp_path, backend):
    gloo = {"RINGCOMM_REPLACE_GLOO": "1", "GLOO_SOCKET_IFNAME": "eth0"} if backend == "gloo" else {}
    if not namespaces.available():
        pytest.skip("cannot make network namespaces here")
    with namespaces.network(2) as hosts:
        arguments = [backend, tmp_path / "store", *(host.address for host in hosts)]
        # No name resolves, and rank 0 also has an address that the other host has no route to.
        on(hosts[0], "ip", "address", "add", "fd00:99::1/64", "dev", "eth0", "nodad")
        ranks = [
            subprocess.Popen(
                [*named(host, tmp_path, f"box{rank}", {}), *PYTHON, str(rank), *arguments],
                env=os.environ | ENVIRONMENT | gloo,
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank, host in enumerate(hosts)
        ]
        assert [rank.communicate()[0] for rank in ranks] == ["2.0\n" * 3] * 2
