"""Traces: each rank notes its calls in a log of its own, and the launcher draws them together.

A log is a run of msgpack lists, each starting with its kind and its time on this host's `clock`:

    joined  time  job  generation  rank  hostname  pid
    group   time  group  members
    began   time  group  call  text  site  is_collective
    ended   time  group  call  error
    exited  time  text                                      (written by the launcher)
"""

from time import perf_counter_ns as clock  # the same for all processes of a host

VARIABLE = "RINGCOMM_TRACE_LOGS"
"""The folder in which a rank makes its logs, one for each generation that it is in."""

__all__ = ["VARIABLE", "clock"]
