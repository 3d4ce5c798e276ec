"""DDP goes on when rank 0 dies in the middle of a step, and takes in its replacement.

ringcomm run -n 3 --min-ranks 2 --max-restarts 1 examples/elastic_ddp.py
"""

import os
import signal
import time
import zlib

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ringcomm.torch

STEPS, FULL_SIZE = 200, 3
TRUTH = torch.tensor([[1.0], [2.0], [3.0]])

model = torch.nn.Sequential(torch.nn.Linear(3, 8, bias=False), torch.nn.Linear(8, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
step = 0


def train():
    """Returns when training is over, or when a newcomer is waiting."""
    global step
    # Survivors come first, so rank 0 has the state that a newcomer lacks. DDP sends the weights.
    dist.broadcast_object_list(state := [step, optimizer.state_dict()])
    wrapped = DistributedDataParallel(model)
    step = state[0]
    optimizer.load_state_dict(state[1])
    while step < STEPS:
        x = torch.randn(32, 3)
        loss = torch.nn.functional.mse_loss(wrapped(x), x @ TRUTH)
        if (step, os.environ["RANK"], os.environ["RINGCOMM_LATE"]) == (30, "0", "0"):
            model[0].weight.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
        optimizer.zero_grad()
        loss.backward()
        dist.all_reduce(waiting := torch.tensor(dist.group.WORLD.waiting), dist.ReduceOp.MAX)
        dist.group.WORLD.commit()  # every survivor gets past this line, or none does
        optimizer.step()
        step += 1
        if waiting:
            return
        if dist.get_world_size() < FULL_SIZE:
            time.sleep(0.5)  # real steps take long enough for a replacement to start


dist.init_process_group("ringcomm")  # a replacement waits here until the others regroup
while True:
    try:
        train()
    except RuntimeError as error:  # torch gives any error inside `backward` this type
        if "was lost" not in str(error):
            raise
        print(f"lost a rank at step {step}")
    if step == STEPS:
        break
    ringcomm.torch.regroup(min_size=2)
    print(f"now rank {dist.get_rank()} of {dist.get_world_size()}")

weights = (model[1].weight @ model[0].weight).detach()
checksum = zlib.crc32(torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy())
print(f"learned {[round(each, 2) for each in weights[0].tolist()]}, checksum {checksum:08x}")
dist.destroy_process_group()
