import torch
import torch.distributed as dist
from common import INPUTS, report
from torch.distributed._shard import _shard_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec

dist.init_process_group("gloo")
sharded = _shard_tensor(INPUTS, ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]))
whole = torch.zeros_like(INPUTS)
sharded.gather(0, None if dist.get_rank() else whole)
report(sharded.local_tensor(), whole)
del sharded  # it holds the group, and a thread of Gloo's that outlives Python aborts the process
dist.destroy_process_group()
