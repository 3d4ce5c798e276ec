"""ringcomm's errors, made torch's as well, so that either kind of `except` catches them."""

import torch.distributed as dist

from ringcomm import errors


class PeerLostError(errors.PeerLostError, dist.DistNetworkError, dist.DistBackendError):
    pass


class MismatchError(errors.MismatchError, dist.DistBackendError):
    pass


class CollectiveTimeoutError(errors.CollectiveTimeoutError, dist.DistBackendError):
    pass


class AbortedError(errors.AbortedError, dist.DistBackendError):
    pass


class ProtocolError(errors.ProtocolError, dist.DistBackendError):
    pass


class NotInitializedError(errors.NotInitializedError, dist.DistBackendError):
    pass


class ConfigurationError(errors.ConfigurationError, dist.DistBackendError):
    pass


class RendezvousError(errors.RendezvousError, dist.DistNetworkError):
    pass


class StoreTimeoutError(errors.RendezvousError, dist.DistStoreError):
    """Some ranks never reported to torch's store."""


class DistributedError(errors.DistributedError, dist.DistBackendError):
    pass


class ArgumentValueError(ValueError, RuntimeError):
    """Gloo refuses a bad argument with a `RuntimeError`."""


class ArgumentTypeError(TypeError, RuntimeError):
    pass


class ArgumentError(ArgumentTypeError, ArgumentValueError):
    """A dtype and an op that do not go together."""


_REFUSALS: dict[tuple[bool, bool], type[Exception]] = {
    (True, False): ArgumentTypeError,
    (False, True): ArgumentValueError,
    (True, True): ArgumentError,
}
_COUNTERPARTS = (
    *(PeerLostError, MismatchError, CollectiveTimeoutError, AbortedError, ProtocolError),
    *(NotInitializedError, ConfigurationError, RendezvousError, DistributedError),
)


def _as_refusal(error: BaseException) -> BaseException:
    """Other people's subclasses, as from a signal handler, keep their types."""
    kind = type(error)
    refusal = _REFUSALS.get((issubclass(kind, TypeError), issubclass(kind, ValueError)))
    if refusal and (kind in (TypeError, ValueError) or kind.__module__.startswith("ringcomm.")):
        return refusal(*error.args).with_traceback(error.__traceback__)
    return error


def translate(error: BaseException, group: str = "") -> BaseException:
    """The counterpart of a refusal or of one of ringcomm's errors; any other error as it is."""
    if isinstance(error, RuntimeError):
        return error
    if not isinstance(error, errors.DistributedError):
        return _as_refusal(error)
    counterpart = next(kind for kind in _COUNTERPARTS if isinstance(error, kind.__bases__[0]))
    translated = counterpart(f"ringcomm: {f'{group}: ' if group else ''}{error}")
    vars(translated).update(vars(error))
    return translated
