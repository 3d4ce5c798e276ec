"""Sharded parameters the way FSDP moves them, behind the methods of a window."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch


class Collectives:
    """All ranks must make the same calls. These run in order on a thread, beside the compute."""

    def __init__(self, group, shards):
        self.group, self.shards = group, shards
        self.accumulated = {name: torch.zeros_like(shard) for name, shard in shards.items()}

    @contextmanager
    def epoch(self):
        for total in self.accumulated.values():
            total.zero_()
        with ThreadPoolExecutor(1) as self.thread:
            self.coming, self.reducing = {}, self.thread.submit(lambda: None)
            yield
            self.reducing.result()

    def prefetch(self, name):
        if name not in self.coming:
            self.coming[name] = self.thread.submit(self.group.all_gather, self.shards[name])

    def gather(self, name):
        self.prefetch(name)
        return self.coming.pop(name).result().flatten()

    def scatter_accumulate(self, name, x):
        total = self.accumulated[name]
        self.reducing.result()
        self.reducing = self.thread.submit(lambda: total.add_(self.group.reduce_scatter(x)))
