"""Moving a rank's own chunk from INPUT or to OUTPUT without an extra round.

An all-gather is simplest written as if the rank's chunk already stood in OUTPUT, and a
reduce-scatter as if its result could stay in SCRATCH. These adapters make both true.
"""

from collections.abc import Iterable

from ringcomm.algorithms.steps import Buffer, Combine, Copy, Recv, Round, Rounds, Send, Span


def span(buffer: Buffer, chunks: range) -> Span:
    return Span(buffer, chunks.start, len(chunks))


def copy_input(chunk: int = 0) -> Copy:
    """The step that makes a chunk of the input a chunk of the result."""
    return Copy(Span(Buffer.INPUT, chunk), Span(Buffer.OUTPUT, chunk))


def from_input(rank: int, rounds: Rounds) -> Rounds:
    """Copy chunk `rank` to OUTPUT during the first round, which meanwhile sends it from INPUT."""
    copy = copy_input(rank)
    first = [
        step._replace(source=copy.source)
        if isinstance(step, Send) and step.source == copy.into
        else step
        for step in next(rounds, ())
    ]
    yield [copy, *first]
    yield from rounds


def to_output(rank: int, rounds: Iterable[Round]) -> Rounds:
    """Redirect the last write of chunk `rank` from SCRATCH to OUTPUT. It must write no other."""
    changed = [list(steps) for steps in rounds]
    own = Span(Buffer.SCRATCH, rank)
    for steps in reversed(changed):
        for index, step in enumerate(steps):
            if isinstance(step, Recv | Combine) and step.into == own:
                steps[index] = step._replace(into=Span(Buffer.OUTPUT, rank))
                return iter(changed)
    return iter([[copy_input(rank)], *changed])
