"""Sizes and times as people write them, and bandwidth as nccl-tests defines it."""

import re

_SHIFTS = {"": 0, "K": 10, "M": 20, "G": 30}
_RANGE_FACTOR = 4

PARTITIONED = ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")
"""Collectives whose array has a chunk for each rank. Their size is that of the whole array."""


def bus_factor(collective: str, ranks: int) -> float:
    """The bytes that the busiest link must carry, for each byte of the array.

    Size over time (the algorithm bandwidth) changes with the number of ranks. Times this factor
    it is the bus bandwidth, which does not, and can be set beside the speed of the hardware.
    """
    if collective == "all_reduce":
        return 2 * (ranks - 1) / ranks
    if collective == "send_recv":
        return 2.0
    return (ranks - 1) / ranks if collective in PARTITIONED else 1.0


def parse_sizes(text: str) -> list[int]:
    """Read sizes such as `512,64K,1M..128M`. A range goes up in fours and includes both ends."""
    sizes = set()
    for part in text.split(","):
        first, dots, last = part.partition("..")
        size, end = _parse_size(first), _parse_size(last if dots else first)
        if size > end:
            raise ValueError(f"the range {part!r} runs backwards")
        while size < end:
            sizes.add(size)
            size *= _RANGE_FACTOR
        sizes.add(end)
    return sorted(sizes)


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"([1-9][0-9]{0,14}) ?(?:([KMG])(?:I?B)?|B)?", text.strip().upper())
    if not match:
        raise ValueError(f"{text!r} is not a size: write 512, 64K, 16M or 1G")
    return int(match[1]) << _SHIFTS[match[2] or ""]


def format_size(nbytes: int) -> str:
    for prefix in "GMK":
        whole, rest = divmod(nbytes, 1 << _SHIFTS[prefix])
        if whole and not rest:
            return f"{whole} {prefix}iB"
    return f"{nbytes} B"


def format_time(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.{2 if seconds < 1e-5 else 1}f} µs"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"
