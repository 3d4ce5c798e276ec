"""A rank's answer to a survey about calls, from the engines of all its generations."""

from collections.abc import Sequence

from ringcomm.engine import WORLD, Engine
from ringcomm.rendezvous.numbering import Numbering
from ringcomm.support import stacks
from ringcomm.transport.channel import Message

_ABOUT_THE_CALL = {"made", "closed", "call", "fingerprint"}


def of(
    latest: Engine, earlier: Sequence[tuple[Engine, Numbering]], context: int | None, call: int
) -> Message:
    """With no `context`, `call` is the rank that is to add its stacks, or else -1."""
    report = latest.report(context, call)
    if context is None and call == latest.rank:
        report["stacks"] = stacks.capture()
    for engine, numbering in earlier:
        more = engine.report(context, call)
        report.setdefault("earlier", []).append(numbering.own)
        report["last"], counts = report["last"] or more["last"], more.pop("counts", None)
        if counts:
            report["counts"] += [each for each in counts if each[0] != WORLD]
        if context != WORLD:
            report |= {key: more[key] for key in more.keys() & _ABOUT_THE_CALL}
        if more.get("seconds", -1) > report.get("seconds", -1):  # its call is the oldest
            report.pop("place", None)
            report |= {key: more[key] for key in more.keys() - _ABOUT_THE_CALL - {"last"}}
            report["awaits"] = numbering.now_all(more["awaits"]) or []
    return report
