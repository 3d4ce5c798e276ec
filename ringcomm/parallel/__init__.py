"""Which ranks work together in large-model training, and which samples each of them gets."""

from ringcomm.parallel.batches import plan_batches
from ringcomm.parallel.collection import (
    DistTrainProcessGroupCollection,
    ProcessGroupCollection,
    get_pg_collection,
)
from ringcomm.parallel.layout import Grid, ParallelLayout

__all__ = [
    "DistTrainProcessGroupCollection",
    "Grid",
    "ParallelLayout",
    "ProcessGroupCollection",
    "get_pg_collection",
    "plan_batches",
]
