"""Collectors for `prometheus_client`, which `pip install 'ringcomm[metrics]'` brings.

prometheus_client.REGISTRY.register(ringcomm.metrics.Collector())
"""

from collections.abc import Iterator

from ringcomm.rendezvous import events
from ringcomm.rendezvous.server import RendezvousServer
from ringcomm.support import totals

try:
    from prometheus_client import registry
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "metrics need prometheus_client: pip install 'ringcomm[metrics]'", name=error.name
    ) from None

__all__ = ["Collector", "ServerCollector"]

_BY_OPERATION = {
    "calls": ("calls", "Calls that have ended."),
    "seconds": ("call_seconds", "Time spent in calls."),
    "bytes_sent": ("sent_bytes", "Payload sent to other ranks."),
    "bytes_received": ("received_bytes", "Payload received from other ranks."),
}
_EVENTS = {
    "joins": "Times that this process has joined a job.",
    "regroups": "Regroups that this process has been part of.",
    "losses": "Lost ranks that this process has heard of.",
}
_SERVED = {
    "joins": "Processes that have asked to join a job.",
    "departures": "Processes that have left a job of their own accord.",
    "losses": "Processes that were lost, excluded or left on an exception.",
    "regroups": "Generations that have begun, other than a job's first.",
    "commits": "Commits that were agreed.",
}


class Collector(registry.Collector):
    """The counters of `ringcomm.stats()`."""

    def collect(self) -> Iterator[Metric]:
        stats = totals.stats()
        for field, (name, text) in _BY_OPERATION.items():
            family = CounterMetricFamily(f"ringcomm_{name}", text, labels=["operation"])
            for operation, counters in stats["operations"].items():
                family.add_metric([operation], counters[field])
            yield family
        family = CounterMetricFamily("ringcomm_errors", "Errors of calls.", labels=["type"])
        for kind, count in stats["errors"].items():
            family.add_metric([kind], count)
        yield family
        for event, text in _EVENTS.items():
            yield CounterMetricFamily(f"ringcomm_{event}", text, stats[event])


class ServerCollector(registry.Collector):
    """The jobs of a server, and counters of what the servers in this process have seen."""

    def __init__(self, server: RendezvousServer) -> None:
        self._server = server

    def collect(self) -> Iterator[Metric]:
        for event, text in _SERVED.items():
            yield CounterMetricFamily(f"ringcomm_server_{event}", text, events.served[event])
        running = self._server._running
        active = running[1] if running and running[1].is_active else None
        text = "1 if it serves, and 0 if it stands by."
        yield GaugeMetricFamily("ringcomm_server_active", text, bool(active))
        ranks, waiting, generation = families = [
            GaugeMetricFamily(f"ringcomm_server_{name}", text, labels=["name"])
            for name, text in (
                ("ranks", "The ranks of a running job that are neither lost nor have left."),
                ("waiting", "The processes that wait for the job to regroup."),
                ("generation", "How many times the job has regrouped."),
            )
        ]
        for name in list(active.state.jobs) if active else ():
            if active and (job := active.state.running(name)):
                ranks.add_metric([name], len(job.present))
                waiting.add_metric([name], len(job.late))
                generation.add_metric([name], job.generation)
        yield from families
