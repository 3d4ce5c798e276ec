"""What the async and the blocking group have in common: everything but how they wait."""

import contextlib
import dataclasses
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, Self

from ringcomm.algorithms.registry import ALGORITHMS, Order
from ringcomm.algorithms.selection import select
from ringcomm.backend import TcpBackend
from ringcomm.config import Backend, BackendConfig, Configuration, check_range
from ringcomm.engine import (
    FORKED,
    WORLD,
    Call,
    Communicator,
    Completion,
    ComposedPlan,
    Fault,
    Operation,
    Prepared,
    Request,
    Signature,
    Waiter,
    check_timeout,
    describe_exception,
    refuse_nesting,
)
from ringcomm.errors import AbortedError, ConfigurationError, NotInitializedError, RendezvousError
from ringcomm.operations import shapes, subgroups
from ringcomm.operations.checks import check_rank
from ringcomm.operations.windows import Accumulate, WindowState
from ringcomm.rendezvous import info
from ringcomm.rendezvous.generation import REGROUPED, Generation
from ringcomm.rendezvous.joining import Hosting, JoinOptions
from ringcomm.support.limits import WORLD_SIZE
from ringcomm.transport.address import Address
from ringcomm.world import Late, WorldInfo

REFUSALS = TypeError, ValueError
"""What a bad argument raises."""


def route(group: "GroupBase", operation: Operation, args: tuple[Any, ...]) -> Operation:
    """What prepares this call: `operation` itself, unless its arguments hold GPU tensors."""
    if getattr(sys.modules.get("torch.cuda"), "_initialized", False):
        from ringcomm.gpu import routing

        return routing.choose(group._generation, operation, args)
    return operation


def explain_refusal(error: Exception, comm: Communicator, args: tuple[Any, ...]) -> None:
    """Add to the text of `error`, with which a collective has refused its arguments."""
    if "unhashable" in str(error) and args and isinstance(args[-1], list | dict | set):
        error.args = (f"algorithm must be a name, not {type(args[-1]).__name__}",)
    if comm.size > 1 and type(error) in REFUSALS:
        others = "the other ranks still wait for this call, unless theirs was refused too"
        error.args = (f"{error}; {others}",)


def _plan_commit(comm: Communicator) -> ComposedPlan:
    return ComposedPlan(comm, Signature.of("commit"))


class GroupBase:
    _waiter: Waiter
    _comm: Communicator | None = None
    _joined: Generation
    """The generation that `_comm` is of."""

    def __init__(
        self,
        backend_or_config: TcpBackend | Configuration = None,
        world_info: WorldInfo | None = None,
    ) -> None:
        backend = backend_or_config
        if not isinstance(backend, TcpBackend):
            backend = TcpBackend(BackendConfig() if backend is None else backend)
        self._set_up(backend)
        if backend._joined:
            self._enter(backend._generation)
        else:
            self._options = JoinOptions.of(
                world_info or WorldInfo.from_env(), backend.config.tcp_port
            )

    def _set_up(self, backend: TcpBackend) -> None:
        self._backend = backend
        self._derived: Counter[str] | None = None

    def __del__(self) -> None:
        if (comm := self._comm) and comm.id and not comm.is_closed:
            self._joined.engine.dropped.append(comm)

    def _enter(self, generation: Generation, comm: Communicator | None = None) -> Communicator:
        self._joined, self._comm = generation, comm or generation.engine.world
        return self._comm

    def _relative(self, generation: Generation, comm: Communicator | None = None) -> Self:
        group = object.__new__(type(self))
        group._set_up(self._backend)
        group._enter(generation, comm)
        return group

    @classmethod
    def _unconnected(
        cls,
        address: str | None,
        rank: int | None,
        world_size: int | None,
        name: str,
        config: Configuration,
        serve: bool,
        late: Late,
    ) -> Self:
        """The group that `connect` was asked for."""
        group = object.__new__(cls)
        group._set_up(TcpBackend(BackendConfig() if config is None else config))
        port = group._backend.config.tcp_port
        if not isinstance(name, str) or not 0 < len(name) <= 256:
            raise ConfigurationError(f"name must be a string of 1 to 256 characters, not {name!r}")
        if world_size is not None:
            check_range("world_size", world_size, 1, WORLD_SIZE)
        if rank is not None:
            check_range("rank", rank, 0, (world_size or WORLD_SIZE) - 1)
        if isinstance(late, str) and late != "auto":
            raise ConfigurationError(f'late must be True, False or "auto", not {late!r}')
        late = late if late == "auto" else bool(late)
        if address is None:
            given = {"rank": rank, "world_size": world_size, "late": late or None}
            changes = {field: value for field, value in given.items() if value is not None}
            world = WorldInfo.from_env()
            if world.world_size == 1 and not world.rendezvous:
                world.master_port = port
                if rank is None and (late is True or (world_size or 1) > 1):
                    raise ConfigurationError("there is no launcher, so give an address to meet at")
            group._options = JoinOptions.of(dataclasses.replace(world, **changes), port, name)  # type: ignore[arg-type]
        elif world_size is None and late is not True:
            raise ConfigurationError("with an address, give world_size too; or join with late=True")
        else:
            hosting = Hosting.YES if serve else Hosting.NO
            where, *others = Address.parse_all(address, port)
            if serve and others:
                raise ConfigurationError("serve=True hosts one server, so give it one address")
            place = rank, world_size, late
            group._options = JoinOptions(where, hosting, name, *place, standbys=(*others,))
        return group

    # What a group knows

    @property
    def rank(self) -> int:
        return self._comm.rank if self._comm else self._promised("rank")

    @property
    def world_size(self) -> int:
        return self._comm.size if self._comm else self._promised("world_size")

    def _promised(self, field: str) -> int:
        value: int | None = getattr(self._options, field)
        if value is None or self._options.late:
            raise NotInitializedError(f"the {field} is not known until the group has connected")
        return value

    @property
    def local_rank(self) -> int:
        """This rank's place among those of the group that are on its host."""
        hosts = self._open.topology.hosts
        return hosts[: self.rank].count(hosts[self.rank])

    @property
    def local_world_size(self) -> int:
        hosts = self._open.topology.hosts
        return hosts.count(hosts[self.rank])

    @property
    def ranks(self) -> list[int]:
        """The members' ranks in the whole job, in this group's `generation`."""
        return list(self._open.members)

    @property
    def config(self) -> BackendConfig:
        return self._backend.config

    @property
    def backend(self) -> Backend:
        """The backend that was asked for. `transport_to` tells what came of it."""
        return self.config.backend

    @property
    def address(self) -> str:
        """Of the rendezvous server: what a late joiner or `ringcomm status` needs."""
        member = self._backend._member
        return ",".join(map(str, (member.address, *member.standbys)))

    @property
    def generation(self) -> int:
        """How many times the job had regrouped when this group was made."""
        return self._generation.number

    @property
    def previous_ranks(self) -> list[int | None]:
        """For each rank, its rank in the generation before; `None` for a newcomer."""
        return [self._generation.previous_ranks[rank] for rank in self.ranks]

    @property
    def member_ids(self) -> list[str]:
        """For each rank, a string that names its process, and stays the same through regroups."""
        roster, number = self._generation.roster, self.generation
        return [info.member_id(roster, number, rank) for rank in self.ranks]

    @property
    def waiting(self) -> int:
        """How many processes wait for `regroup` to let them in. Ranks hear at different times."""
        return self._generation.waiting

    def transport_to(self, rank: int) -> str:
        """'shm' or 'tcp': what carries arrays between this rank and `rank`."""
        return self._open.transport_to(check_rank(self._open, "rank", rank))

    @property
    def device(self) -> Any:
        """The `torch.device` for this process: the GPU of its `local_rank` in the job, or the CPU.

        It stays the same in subgroups and later generations, and a rank that joins late takes a GPU
        that is free. Reading it imports torch.
        """
        from ringcomm.gpu import hardware

        if self._backend._device is None:
            self._backend._device = hardware.current.device_for(self._generation.device_index())
        return self._backend._device

    @property
    def gpu_route(self) -> str | None:
        """'nccl', 'rccl' or 'staged: why', as the ranks last agreed. `None` until they have."""
        bridge = self._generation.bridges.get(self._open.id)
        return bridge.route if bridge else None

    def stats(self, *, reset: bool = False) -> dict[str, Any]:
        """This rank's calls, bytes and waiting in this group: plain data, by operation and by peer.

        `"operations"` maps names to `calls`, `seconds`, `bytes_sent`, `bytes_received` and `peers`.
        `"peers"` maps ranks to `bytes_sent`, `bytes_received` and `seconds_waited`.
        """
        return self._open.stats(reset)

    def algorithm_for(self, collective: str, nbytes: int = 0) -> str:
        """The algorithm that is chosen for a `collective` whose whole array takes `nbytes`."""
        if collective not in ALGORITHMS:
            raise ValueError(f"unknown collective {collective!r}: use {', '.join(ALGORITHMS)}")
        reduces = "reduce" in collective or "scan" in collective
        order = Order.LEFT_FOLD if reduces and self._open.deterministic else Order.ANY
        nbytes = shapes.TYPICAL if collective in ("scatter", "all_to_all") else nbytes
        return select(collective, self._open.topology, nbytes, order).name

    def __repr__(self) -> str:
        if not self._comm:
            return f"<{type(self).__name__}, not connected>"
        fault = self._comm.fault
        state = "" if not fault else ", closed" if fault.kind == "closed" else ", failed"
        return f"<{type(self).__name__} rank {self.rank} of {self.world_size}{state}>"

    @property
    def _open(self) -> Communicator:
        return self._comm or self._enter(self._generation)

    @property
    def _generation(self) -> Generation:
        if self._comm is not None:
            return self._joined
        if not self._backend._joined:  # as it may have by its own `init`
            raise NotInitializedError("the group is not connected yet: await or enter it first")
        return self._backend._generation

    # Its life

    def accept_losses(self) -> list[int]:
        """The ranks lost so far. This rank may then send to and receive from the others again.

        Collectives still need `regroup`. If the group has ended for another reason, or this rank
        is itself lost, this raises that error.
        """
        return self._open.accept_losses()

    async def _connect(self) -> Self:
        if self._comm is None:
            if not self._backend._joined:
                await self._backend._join(self._options, self._waiter)
            self._enter(self._backend._generation)
        return self

    async def _changed(self, timeout: float | None) -> None:
        comm, generation = self._open, self._generation
        seconds = math.inf if timeout is None else check_timeout(timeout)
        if not (comm.is_closed or generation.engine.closed):
            if not generation.has_changed(comm):
                await self._backend._run(generation.await_change(comm, seconds), self._waiter)
            if generation.has_changed(comm):
                return
        assert comm.final_fault
        raise comm.final_fault.error()

    # The operations that need the group, and not only its communicator

    def _child(self, comm: Communicator | None) -> Self | None:
        if self._joined.engine.dropped:
            self._joined.engine.free_dropped()
        return None if comm is None else self._relative(self._joined, comm)

    def _as_child(self, prepared: Prepared[Any]) -> Prepared[Self | None]:
        plan, work, value, finish = prepared
        assert finish
        return plan, work, value, lambda value: self._child(finish(value))

    def _new_group(self, comm: Communicator, *args: Any) -> Prepared[Self | None]:
        return self._as_child(subgroups.new_group(comm, *args))

    def _split(self, comm: Communicator, *args: Any) -> Prepared[Self | None]:
        return self._as_child(subgroups.split(comm, *args))

    def _new_group_of_members(self, comm: Communicator, *args: Any) -> Request[Any]:
        request = subgroups.new_group_of_members(comm, *args)
        derive = request.finish
        assert derive
        request.finish = lambda number: self._child(derive(number))
        return request

    def _derive(self, ranks: Iterable[int], label: str) -> Self | None:
        """As `new_group`, unchecked and with no communication. Only members need call it."""
        members, self._derived = (
            subgroups.check_members(self._open, ranks),
            self._derived or Counter(),
        )
        self._derived[origin := f"{label}/{members}"] += 1
        if fault := self._open.fault:
            raise fault.error()
        return self._child(subgroups.derive(self._open, members, (label, self._derived[origin])))

    def _window(
        self,
        comm: Communicator,
        keyed: bool,
        shards: Mapping[str, Any],
        accumulate: Accumulate,
        present: Callable[[Any, WindowState], Any],
    ) -> Prepared[Any]:
        plan, work, value, finish = WindowState(comm, shards, accumulate).create(keyed)
        assert finish
        return plan, work, value, lambda value: present(self, finish(value))

    def _commit(self, comm: Communicator, keyed: bool) -> Prepared[None]:
        backend, generation = self._backend, self._generation

        async def work(call: Call) -> Future[bool]:
            call.add(decided := Completion())
            decision, answered = backend._submit(generation.vote(comm, call, decided)), Completion()
            decision.add_done_callback(lambda _: comm.finish(answered))

            def leave_if_agreed() -> None:
                """If the others apply a step that this rank has given up, it cannot stay."""
                is_known = answered.ended and not (decision.cancelled() or decision.exception())
                if is_known and decision.result():
                    backend._start_leaving(AbortedError("it gave up a commit that the others made"))

            call.undo.append(leave_if_agreed)
            try:  # even if the group fails, the server may have agreed first, and it decides
                await call.until(answered)
            except GeneratorExit:
                raise
            except BaseException:
                await call.until(answered)
                leave_if_agreed()
                raise
            return decision

        def finish(decision: Future[bool]) -> None:
            if decision.cancelled() or not decision.result():
                raise comm.fault.error() if comm.fault else RendezvousError("the vote was void")

        return comm.plans[_plan_commit,], work, None, finish

    # Its end

    async def _regroup(
        self, min_size: int, timeout: float | None, exclude: Iterable[int] = ()
    ) -> Self:
        backend = self._backend
        check_range("min_size", min_size, 1, WORLD_SIZE)
        seconds = self.config.timeout if timeout is None else check_timeout(timeout)
        if self._open.id != WORLD:
            raise ValueError("only the whole job regroups: call this on the group that connected")
        regrouping = self._generation.regrouping is not None
        if regrouping or self._generation is not backend._generation:
            raise NotInitializedError(REGROUPED)
        if backend._is_inside():  # now, since an error further down leaves the job
            raise refuse_nesting()
        excluded = info.check_excluded(self._generation.roster, exclude)
        self._generation.regrouping = self._generation.engine.clock()
        try:
            await backend._run(backend._member.regroup(min_size, seconds, excluded), self._waiter)
        except RendezvousError:
            raise
        except BaseException as error:  # the others may count this rank in, so it cannot stay
            await backend._leave(error, self._waiter)
            raise
        finally:
            self._generation.engine.release_loop()
        if not backend._joined:
            raise NotInitializedError("the group was closed while it was regrouping")
        return self._relative(backend._generation)

    async def _close(self) -> None:
        backend, comm = self._backend, self._comm
        is_world = comm and comm.id == WORLD and backend._joined
        if not (is_world and self._generation is not backend._generation):
            await self._exit(None)

    async def _exit(self, error: BaseException | None) -> None:
        """Leaving the block that connected ends the membership, whatever generation it is in."""
        comm = self._comm
        if comm is None or comm.id == WORLD:
            await self._backend._leave(error, self._waiter)
        elif comm.fault is FORKED:
            return
        elif error:
            text = f"{comm.name(comm.rank)} left the group on {describe_exception(error)}"
            comm.revoke(Fault("aborted", (comm.rank,), text))
            self._generation.engine.free(comm)
        elif self._backend._is_inside():
            with contextlib.suppress(NotInitializedError):  # it closes with the whole group
                self._backend._submit(self._generation.retire([comm]))
        elif comm.mailbox.sending:
            await self._backend._run(self._generation.retire([comm]), self._waiter)
        else:
            self._generation.engine.free(comm)
