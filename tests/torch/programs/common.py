"""The data and the report that the frameworks' programs share. None of them knows of ringcomm."""

import json
import os
import socket
from pathlib import Path

import torch
import torch.distributed as dist

torch.manual_seed(0)
INPUTS = torch.randn(32, 4)
TARGETS = INPUTS @ torch.tensor([[1.0], [2.0], [3.0], [4.0]])
DATA = torch.utils.data.TensorDataset(INPUTS, TARGETS)


def report(*tensors):
    """Write this rank's results, and what served each of its groups."""
    groups = {type(group).__name__ for group in dist.distributed_c10d._world.pg_map}
    values = [value for tensor in tensors for value in tensor.detach().flatten().tolist()]
    path = Path(os.environ["RESULTS"], f"{dist.get_rank()}.json")
    path.write_text(json.dumps([dist.get_backend(), sorted(groups), values]))


def free_port():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return sock.getsockname()[1]
