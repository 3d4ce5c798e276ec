"""An ordinary DDP script, but for the backend's name.

ringcomm run -n 2 examples/ddp.py
torchrun --nproc-per-node 2 examples/ddp.py
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("ringcomm")
torch.manual_seed(dist.get_rank())

model = DistributedDataParallel(torch.nn.Linear(3, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(100):
    x = torch.randn(32, 3)
    loss = torch.nn.functional.mse_loss(model(x), x @ torch.tensor([[1.0], [2.0], [3.0]]))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

if dist.get_rank() == 0:
    print("learned", [round(weight, 2) for weight in model.module.weight[0].tolist()])
dist.destroy_process_group()
