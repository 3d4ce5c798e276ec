"""The barrier, which other operations also use to compare the ranks' calls."""

from ringcomm.algorithms.selection import select
from ringcomm.engine import Communicator, Plan, Prepared, Signature
from ringcomm.operations import two_level
from ringcomm.operations.planning import Collective
from ringcomm.support.arrays import EMPTY


def plan_barrier(
    comm: Communicator, name: str | None, keyed: bool, signature: Signature | None = None
) -> Plan:
    """With a `signature`, it is a barrier that fails unless all ranks give the same one."""
    choice = select("barrier", comm.topology, 0, name=name, keyed=keyed)
    signature = signature or Signature.of("barrier", algorithm=choice.name)
    return two_level.plan(comm, signature, Collective(choice, 0, in_place=True))


def barrier(comm: Communicator, keyed: bool, algorithm: str | None = None) -> Prepared[None]:
    return comm.plans[plan_barrier, algorithm, keyed], (EMPTY,), None, None
