"""The methods of the blocking group."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeVar, overload

from ringcomm.calls.running import Blocking
from ringcomm.engine import Status
from ringcomm.operations import (
    barriers,
    data_movement,
    messages,
    object_collectives,
    reducing,
    shared_arrays,
    vcollectives,
)
from ringcomm.reductions import Op
from ringcomm.support.arrays import Array

T = TypeVar("T")


class BlockingMethods(Blocking):
    # Collectives

    def all_reduce(
        self,
        x: T,
        op: Op = "sum",
        *,
        out: Any = None,
        compress: Literal["bf16"] | None = None,
        deterministic: bool | None = None,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> T:
        """Reduce `x` over all ranks, in place or into `out`, and return that.

        `x` may be a list or dict of arrays, which are reduced as one call. For a scalar, or for
        lists and dicts that nest or hold scalars, new ones are returned. `compress="bf16"` sends
        float32 as bfloat16.

        Raises `TypeError` or `ValueError` for a bad argument, `OverflowError` for an `int` past 64
        bits, or a `CommunicationError` if the group fails.
        """
        return self._collective(
            reducing.all_reduce, key, timeout, x, op, out, compress, deterministic, algorithm
        )

    def reduce(
        self,
        x: T,
        root: int = 0,
        op: Op = "sum",
        *,
        out: Any = None,
        deterministic: bool | None = None,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> T | None:
        """As `all_reduce` on `root`. Elsewhere `x` and `out` are untouched, and this is `None`.

        Raises `TypeError` or `ValueError` for a bad argument, or a `CommunicationError` if the
        group fails.
        """
        return self._collective(
            reducing.reduce, key, timeout, x, root, op, out, deterministic, algorithm
        )

    def reduce_scatter(
        self,
        x: T,
        op: Op = "sum",
        *,
        counts: Sequence[int] | None = None,
        out: Any = None,
        deterministic: bool | None = None,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> T:
        """This rank's rows of the reduction: `counts[rank]` of them, or as `np.array_split` cuts.

        Raises `TypeError` or `ValueError` for a bad argument, or a `CommunicationError` if the
        group fails.
        """
        return self._collective(
            reducing.reduce_scatter, key, timeout, x, op, counts, out, deterministic, algorithm
        )

    def scan(
        self,
        x: T,
        op: Op = "sum",
        *,
        deterministic: bool | None = None,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> T:
        """A new array or scalar: the reduction over the ranks up to and including this one.

        Raises `TypeError` or `ValueError` for a bad argument, or a `CommunicationError` if the
        group fails.
        """
        return self._collective(reducing.scan, key, timeout, x, op, deterministic, algorithm)

    def exscan(
        self,
        x: T,
        op: Op = "sum",
        *,
        deterministic: bool | None = None,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> T:
        """As `scan`, over the ranks before this one. On rank 0 it is the op's identity.

        Raises `TypeError` or `ValueError` for a bad argument, or a `CommunicationError` if the
        group fails.
        """
        return self._collective(reducing.exscan, key, timeout, x, op, deterministic, algorithm)

    def broadcast(
        self,
        x: T,
        root: int = 0,
        *,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> T:
        """Fill `x` with the root's, and return it.

        `x` may be a list or dict of arrays, which are filled as one call. For a scalar, the root's
        is returned.

        Raises `TypeError` or `ValueError` for a bad argument, or a `CommunicationError` if the
        group fails.
        """
        return self._collective(data_movement.broadcast, key, timeout, x, root, algorithm)

    @overload
    def all_gather(
        self,
        x: complex,
        *,
        out: Any = None,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> Array: ...

    @overload
    def all_gather(
        self,
        x: T,
        *,
        out: Any = None,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> T: ...

    def all_gather(
        self,
        x: Any,
        *,
        out: Any = None,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Every rank's array or scalar, stacked into shape `(world_size, *x.shape)`.

        Raises `TypeError` or `ValueError` for a bad argument, or a `CommunicationError` if the
        group fails.
        """
        return self._collective(data_movement.all_gather, key, timeout, x, out, algorithm)

    @overload
    def gather(
        self,
        x: complex,
        root: int = 0,
        *,
        out: Any = None,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> Array | None: ...

    @overload
    def gather(
        self,
        x: T,
        root: int = 0,
        *,
        out: Any = None,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> T | None: ...

    def gather(
        self,
        x: Any,
        root: int = 0,
        *,
        out: Any = None,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """As `all_gather` on `root`. Elsewhere this is `None`.

        Raises `TypeError` or `ValueError` for a bad argument, or a `CommunicationError` if the
        group fails.
        """
        return self._collective(data_movement.gather, key, timeout, x, root, out, algorithm)

    def barrier(
        self, *, algorithm: str | None = None, key: str | None = None, timeout: float | None = None
    ) -> None:
        """Return once every rank has called this.

        Raises `TypeError` or `ValueError` for a bad argument, or a `CommunicationError` if the
        group fails.
        """
        return self._collective(barriers.barrier, key, timeout, algorithm)

    def empty(
        self,
        shape: int | Sequence[int],
        dtype: Any = float,
        *,
        key: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """A new array, or a tensor for a torch dtype, on which collectives skip the staging copies.

        Every rank calls this, though their shapes may differ. The array changes speed and nothing
        else. Where there is no shared memory it is an ordinary one.

        Raises `TypeError` or `ValueError` for a bad argument, `MemoryError` if it is larger than
        memory, or a `CommunicationError` if the group fails.
        """
        return self._collective(shared_arrays.empty, key, timeout, shape, dtype)

    def all_gather_v(
        self,
        x: T,
        *,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> list[T]:
        """Every rank's `x`, as a list. The shapes may differ.

        Raises `TypeError` or `ValueError` for a bad argument, or a `CommunicationError` if the
        group fails.
        """
        return self._collective(vcollectives.all_gather_v, key, timeout, x, algorithm)

    def gather_v(
        self,
        x: T,
        root: int = 0,
        *,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> list[T] | None:
        """As `all_gather_v` on `root`. Elsewhere this is `None`.

        Raises `TypeError` or `ValueError` for a bad argument, or a `CommunicationError` if the
        group fails.
        """
        return self._collective(vcollectives.gather_v, key, timeout, x, root, algorithm)

    def scatter(
        self,
        pieces: Iterable[T] | None,
        root: int = 0,
        *,
        out: Any = None,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> T | Any:
        """The root's `pieces[rank]`. The shapes may differ. Off the root, pass `None`.

        Raises `TypeError` or `ValueError` for a bad argument, or a `CommunicationError` if the
        group fails.
        """
        return self._collective(vcollectives.scatter, key, timeout, pieces, root, out, algorithm)

    def all_to_all(
        self,
        pieces: Iterable[T],
        *,
        out: Any = None,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> list[T]:
        """A list whose entry `r` is rank `r`'s `pieces[rank]`. The shapes may differ.

        Raises `TypeError` or `ValueError` for a bad argument, or a `CommunicationError` if the
        group fails.
        """
        return self._collective(vcollectives.all_to_all, key, timeout, pieces, out, algorithm)

    def broadcast_object(
        self,
        obj: Any = None,
        root: int = 0,
        *,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """The root's `obj`: plain data, arrays and registered types. Nothing is pickled.

        Raises `TypeError` or `ValueError` for a bad argument, `TypeError` for a type that is not
        registered here, or a `CommunicationError` if the group fails.
        """
        return self._collective(
            object_collectives.broadcast_object, key, timeout, obj, root, algorithm
        )

    def all_gather_object(
        self,
        obj: T,
        *,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> list[T]:
        """Every rank's `obj`, as a list.

        Raises `TypeError` or `ValueError` for a bad argument, `TypeError` for a type that is not
        registered here, or a `CommunicationError` if the group fails.
        """
        return self._collective(object_collectives.all_gather_object, key, timeout, obj, algorithm)

    def all_reduce_object(
        self,
        obj: T,
        op: Op = operator.add,
        *,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> T:
        """`op(op(obj0, obj1), obj2)` and so on, which every rank works out from its own copies.

        With `op=min` on `(value, rank)` this is MPI's MINLOC.

        Raises `TypeError` or `ValueError` for a bad argument, `TypeError` for a type that is not
        registered here, or a `CommunicationError` if the group fails.
        """
        return self._collective(
            object_collectives.all_reduce_object, key, timeout, obj, op, algorithm
        )

    def gather_object(
        self,
        obj: T,
        root: int = 0,
        *,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> list[T] | None:
        """As `all_gather_object` on `root`. Elsewhere this is `None`.

        Raises `TypeError` or `ValueError` for a bad argument, `TypeError` for a type that is not
        registered here, or a `CommunicationError` if the group fails.
        """
        return self._collective(
            object_collectives.gather_object, key, timeout, obj, root, algorithm
        )

    def scatter_object(
        self,
        objs: Sequence[Any] | None = None,
        root: int = 0,
        *,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """The root's `objs[rank]`. Off the root, pass `None`.

        Raises `TypeError` or `ValueError` for a bad argument, `TypeError` for a type that is not
        registered here, or a `CommunicationError` if the group fails.
        """
        return self._collective(
            object_collectives.scatter_object, key, timeout, objs, root, algorithm
        )

    # Messages

    def send(
        self, x: Any, dst: int, tag: int = 0, *, sync: bool = False, timeout: float | None = None
    ) -> None:
        """Send `x` to `dst`, which may be this rank. It ends once `x` may be reused.

        With `sync` it also waits until a receive has matched the message. If it is interrupted or
        times out, the message is still delivered whole, from a copy, while this rank is in the
        group.

        Raises `TypeError` or `ValueError` for a bad argument, or `CollectiveTimeoutError`,
        `PeerLostError` or another `CommunicationError`.
        """
        return self._message(messages.send, timeout, x, dst, tag, sync)

    @overload
    def recv(
        self, src: int, tag: int | None = 0, *, out: None = None, timeout: float | None = None
    ) -> Array: ...

    @overload
    def recv(self, src: int, tag: int | None = 0, *, out: T, timeout: float | None = None) -> T: ...

    def recv(
        self, src: int, tag: int | None = 0, *, out: Any = None, timeout: float | None = None
    ) -> Any:
        """The oldest array from `src` with `tag`, or with any tag for `None`.

        Interrupting it, or a timeout, loses no message.

        Raises `TypeError` or `ValueError` for a bad argument, `MismatchError` if the message does
        not fit, which leaves it queued, or `CollectiveTimeoutError`, `PeerLostError` or another
        `CommunicationError`.
        """
        return self._message(messages.recv, timeout, src, tag, out)

    @overload
    def recv_any(
        self, tag: int | None = 0, *, out: None = None, timeout: float | None = None
    ) -> tuple[int, Array]: ...

    @overload
    def recv_any(
        self, tag: int | None = 0, *, out: T, timeout: float | None = None
    ) -> tuple[int, T]: ...

    def recv_any(
        self, tag: int | None = 0, *, out: Any = None, timeout: float | None = None
    ) -> tuple[int, Any]:
        """`(src, array)` for the oldest array with `tag` from any rank.

        Interrupting it, or a timeout, loses no message.

        Raises `TypeError` or `ValueError` for a bad argument, `MismatchError` if the message does
        not fit, which leaves it queued, or `CollectiveTimeoutError`, `PeerLostError` or another
        `CommunicationError`.
        """
        return self._message(messages.recv_any, timeout, tag, out)

    def send_object(
        self, obj: Any, dst: int, tag: int = 0, *, sync: bool = False, timeout: float | None = None
    ) -> None:
        """As `send`, for plain data, arrays and registered types.

        Raises `TypeError` or `ValueError` for a bad argument, or `CollectiveTimeoutError`,
        `PeerLostError` or another `CommunicationError`.
        """
        return self._message(messages.send_object, timeout, obj, dst, tag, sync)

    def recv_object(self, src: int, tag: int | None = 0, *, timeout: float | None = None) -> Any:
        """As `recv`, for what `send_object` sent.

        Raises `TypeError` or `ValueError` for a bad argument, `MismatchError` if the message does
        not fit, which leaves it queued, `TypeError` for a type that is not registered here, or
        `CollectiveTimeoutError`, `PeerLostError` or another `CommunicationError`.
        """
        return self._message(messages.recv_object, timeout, src, tag)

    def recv_any_object(
        self, tag: int | None = 0, *, timeout: float | None = None
    ) -> tuple[int, Any]:
        """As `recv_any`, for what `send_object` sent.

        Raises `TypeError` or `ValueError` for a bad argument, `MismatchError` if the message does
        not fit, which leaves it queued, `TypeError` for a type that is not registered here, or
        `CollectiveTimeoutError`, `PeerLostError` or another `CommunicationError`.
        """
        return self._message(messages.recv_any_object, timeout, tag)

    def sendrecv(
        self,
        x: T,
        dst: int | None,
        src: int | None,
        tag: int = 0,
        *,
        out: Any = None,
        timeout: float | None = None,
    ) -> T | Any:
        """Send `x` to `dst`, and return what `src` sent. It cannot deadlock, and `out` may be `x`.

        `None` for `dst` or `src` skips that half. With no `src` this returns `None`, and leaves
        `out` alone. If it is interrupted or times out, `x` is still delivered and no message is
        lost.

        Raises `TypeError` or `ValueError` for a bad argument, `MismatchError` if the message does
        not fit, which leaves it queued, or `CollectiveTimeoutError`, `PeerLostError` or another
        `CommunicationError`.
        """
        return self._message(messages.sendrecv, timeout, x, dst, src, tag, out)

    def probe(
        self,
        src: int | None = None,
        tag: int | None = None,
        *,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Status | None:
        """The `Status` of the oldest message from `src` with `tag`, where `None` means any.

        The message stays queued. With `wait=False` this is `None` if there is none. Interrupting
        it, or a timeout, changes nothing.

        Raises `TypeError` or `ValueError` for a bad argument, or `CollectiveTimeoutError`,
        `PeerLostError` or another `CommunicationError`.
        """
        return self._message(messages.probe, timeout, src, tag, wait)
