"""One program for a laptop and for a GPU cluster: least squares, with data on every rank.

ringcomm run -n 2 examples/gpu.py
"""

import asyncio

import torch

import ringcomm


async def main() -> None:
    async with ringcomm.connect() as group:
        device = group.device  # this rank's GPU, or the CPU where there is none
        torch.manual_seed(group.rank)
        inputs = torch.randn(256, 3, device=device)
        targets = inputs @ torch.tensor([1.0, -2.0, 3.0], device=device)

        weights = torch.zeros(3, device=device)
        for _ in range(50):
            gradient = inputs.T @ (inputs @ weights - targets) / len(inputs)
            weights -= 0.5 * await group.all_reduce(gradient, "avg")

        if group.rank == 0:
            print(f"on {device}, through {group.gpu_route or 'shared memory or TCP'}")
            print("weights:", [round(weight, 3) for weight in weights.tolist()])


asyncio.run(main())
