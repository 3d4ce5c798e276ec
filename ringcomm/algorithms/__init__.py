"""Collective algorithms: pure plans of sends, receives and reductions, with no I/O."""
