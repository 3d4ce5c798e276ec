"""The methods of `group.start`, each of which begins at once and returns a `Request`."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeVar, overload

from numpy import ndarray

from ringcomm.calls.running import Starting
from ringcomm.engine import Request, Status
from ringcomm.operations import (
    barriers,
    containers,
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


def _as_given(request: Request[T], given: Any) -> Request[T]:
    """For a call whose result may be the very container `given`, which its owner is free to change.

    If that happens before the result is read, the result is the container as it was at the start.
    """
    if isinstance(given, (dict, list, tuple, set)):
        before, finish = containers.snapshot(given), request.finish

        def restore(value: Any) -> Any:
            result = finish(value) if finish else value
            is_stale = result is given and not containers.is_unchanged(given, before)
            return before if is_stale else result

        request.finish = restore
    return request


class Starter(Starting):
    __slots__ = ()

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
    ) -> Request[T]:
        """Start `all_reduce`: reduce `x` over all ranks, in place or into `out`, and return that.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises `OverflowError`
        for an `int` past 64 bits, or a `CommunicationError` if the group fails.
        """
        request = self._collective(
            reducing.all_reduce, key, timeout, x, op, out, compress, deterministic, algorithm
        )
        return request if type(x) is ndarray else _as_given(request, x if out is None else out)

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
    ) -> Request[T | None]:
        """Start `reduce`, whose result is then that of the request.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises a
        `CommunicationError` if the group fails.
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
    ) -> Request[T]:
        """Start `reduce_scatter`, whose result is then that of the request.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises a
        `CommunicationError` if the group fails.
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
    ) -> Request[T]:
        """Start `scan`, whose result is then that of the request.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises a
        `CommunicationError` if the group fails.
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
    ) -> Request[T]:
        """Start `exscan`, whose result is then that of the request.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises a
        `CommunicationError` if the group fails.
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
    ) -> Request[T]:
        """Start `broadcast`: fill `x` with the root's, and return it.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises a
        `CommunicationError` if the group fails.
        """
        request = self._collective(data_movement.broadcast, key, timeout, x, root, algorithm)
        return request if type(x) is ndarray else _as_given(request, x)

    @overload
    def all_gather(
        self,
        x: complex,
        *,
        out: Any = None,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> Request[Array]: ...

    @overload
    def all_gather(
        self,
        x: T,
        *,
        out: Any = None,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> Request[T]: ...

    def all_gather(
        self,
        x: Any,
        *,
        out: Any = None,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> Request[Any]:
        """Start `all_gather`, whose result is then that of the request.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises a
        `CommunicationError` if the group fails.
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
    ) -> Request[Array | None]: ...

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
    ) -> Request[T | None]: ...

    def gather(
        self,
        x: Any,
        root: int = 0,
        *,
        out: Any = None,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> Request[Any]:
        """Start `gather`: as `all_gather` on `root`. Elsewhere this is `None`.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises a
        `CommunicationError` if the group fails.
        """
        return self._collective(data_movement.gather, key, timeout, x, root, out, algorithm)

    def barrier(
        self, *, algorithm: str | None = None, key: str | None = None, timeout: float | None = None
    ) -> Request[None]:
        """Start `barrier`: return once every rank has called this.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises a
        `CommunicationError` if the group fails.
        """
        return self._collective(barriers.barrier, key, timeout, algorithm)

    def empty(
        self,
        shape: int | Sequence[int],
        dtype: Any = float,
        *,
        key: str | None = None,
        timeout: float | None = None,
    ) -> Request[Any]:
        """Start `empty`, whose result is then that of the request.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises `MemoryError` if
        it is larger than memory, or a `CommunicationError` if the group fails.
        """
        return self._collective(shared_arrays.empty, key, timeout, shape, dtype)

    def all_gather_v(
        self,
        x: T,
        *,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> Request[list[T]]:
        """Start `all_gather_v`: every rank's `x`, as a list. The shapes may differ.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises a
        `CommunicationError` if the group fails.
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
    ) -> Request[list[T] | None]:
        """Start `gather_v`: as `all_gather_v` on `root`. Elsewhere this is `None`.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises a
        `CommunicationError` if the group fails.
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
    ) -> Request[T | Any]:
        """Start `scatter`, whose result is then that of the request.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises a
        `CommunicationError` if the group fails.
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
    ) -> Request[list[T]]:
        """Start `all_to_all`, whose result is then that of the request.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises a
        `CommunicationError` if the group fails.
        """
        request = self._collective(vcollectives.all_to_all, key, timeout, pieces, out, algorithm)
        return request if out is None else _as_given(request, out)

    def broadcast_object(
        self,
        obj: Any = None,
        root: int = 0,
        *,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> Request[Any]:
        """Start `broadcast_object`, whose result is then that of the request.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises `TypeError` for a
        type that is not registered here, or a `CommunicationError` if the group fails.
        """
        request = self._collective(
            object_collectives.broadcast_object, key, timeout, obj, root, algorithm
        )
        return _as_given(request, obj) if root == self._group.rank else request

    def all_gather_object(
        self,
        obj: T,
        *,
        algorithm: str | None = None,
        key: str | None = None,
        timeout: float | None = None,
    ) -> Request[list[T]]:
        """Start `all_gather_object`: every rank's `obj`, as a list.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises `TypeError` for a
        type that is not registered here, or a `CommunicationError` if the group fails.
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
    ) -> Request[T]:
        """Start `all_reduce_object`, whose result is then that of the request.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises `TypeError` for a
        type that is not registered here, or a `CommunicationError` if the group fails.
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
    ) -> Request[list[T] | None]:
        """Start `gather_object`: as `all_gather_object` on `root`. Elsewhere this is `None`.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises `TypeError` for a
        type that is not registered here, or a `CommunicationError` if the group fails.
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
    ) -> Request[Any]:
        """Start `scatter_object`: the root's `objs[rank]`. Off the root, pass `None`.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises `TypeError` for a
        type that is not registered here, or a `CommunicationError` if the group fails.
        """
        return self._collective(
            object_collectives.scatter_object, key, timeout, objs, root, algorithm
        )

    # Messages

    def send(
        self, x: Any, dst: int, tag: int = 0, *, sync: bool = False, timeout: float | None = None
    ) -> Request[None]:
        """Start `send`, whose result is then that of the request.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises
        `CollectiveTimeoutError`, `PeerLostError` or another `CommunicationError`.
        """
        return self._message(messages.send, timeout, x, dst, tag, sync)

    @overload
    def recv(
        self, src: int, tag: int | None = 0, *, out: None = None, timeout: float | None = None
    ) -> Request[Array]: ...

    @overload
    def recv(
        self, src: int, tag: int | None = 0, *, out: T, timeout: float | None = None
    ) -> Request[T]: ...

    def recv(
        self, src: int, tag: int | None = 0, *, out: Any = None, timeout: float | None = None
    ) -> Request[Any]:
        """Start `recv`: the oldest array from `src` with `tag`, or with any tag for `None`.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises `MismatchError` if
        the message does not fit, which leaves it queued, or `CollectiveTimeoutError`,
        `PeerLostError` or another `CommunicationError`.
        """
        return self._message(messages.recv, timeout, src, tag, out)

    @overload
    def recv_any(
        self, tag: int | None = 0, *, out: None = None, timeout: float | None = None
    ) -> Request[tuple[int, Array]]: ...

    @overload
    def recv_any(
        self, tag: int | None = 0, *, out: T, timeout: float | None = None
    ) -> Request[tuple[int, T]]: ...

    def recv_any(
        self, tag: int | None = 0, *, out: Any = None, timeout: float | None = None
    ) -> Request[tuple[int, Any]]:
        """Start `recv_any`: `(src, array)` for the oldest array with `tag` from any rank.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises `MismatchError` if
        the message does not fit, which leaves it queued, or `CollectiveTimeoutError`,
        `PeerLostError` or another `CommunicationError`.
        """
        return self._message(messages.recv_any, timeout, tag, out)

    def send_object(
        self, obj: Any, dst: int, tag: int = 0, *, sync: bool = False, timeout: float | None = None
    ) -> Request[None]:
        """Start `send_object`: as `send`, for plain data, arrays and registered types.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises
        `CollectiveTimeoutError`, `PeerLostError` or another `CommunicationError`.
        """
        return self._message(messages.send_object, timeout, obj, dst, tag, sync)

    def recv_object(
        self, src: int, tag: int | None = 0, *, timeout: float | None = None
    ) -> Request[Any]:
        """Start `recv_object`: as `recv`, for what `send_object` sent.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises `MismatchError` if
        the message does not fit, which leaves it queued, `TypeError` for a type that is not
        registered here, or `CollectiveTimeoutError`, `PeerLostError` or another
        `CommunicationError`.
        """
        return self._message(messages.recv_object, timeout, src, tag)

    def recv_any_object(
        self, tag: int | None = 0, *, timeout: float | None = None
    ) -> Request[tuple[int, Any]]:
        """Start `recv_any_object`: as `recv_any`, for what `send_object` sent.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises `MismatchError` if
        the message does not fit, which leaves it queued, `TypeError` for a type that is not
        registered here, or `CollectiveTimeoutError`, `PeerLostError` or another
        `CommunicationError`.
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
    ) -> Request[T | Any]:
        """Start `sendrecv`, whose result is then that of the request.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises `MismatchError` if
        the message does not fit, which leaves it queued, or `CollectiveTimeoutError`,
        `PeerLostError` or another `CommunicationError`.
        """
        return self._message(messages.sendrecv, timeout, x, dst, src, tag, out)

    def probe(
        self,
        src: int | None = None,
        tag: int | None = None,
        *,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Request[Status | None]:
        """Start `probe`, whose result is then that of the request.

        Raises `TypeError` or `ValueError` for a bad argument. The request raises
        `CollectiveTimeoutError`, `PeerLostError` or another `CommunicationError`.
        """
        return self._message(messages.probe, timeout, src, tag, wait)
