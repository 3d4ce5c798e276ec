"""Collective algorithms: rounds of sends, receives and reductions, with no I/O."""
