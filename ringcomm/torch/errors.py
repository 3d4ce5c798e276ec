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


_REFUSALS: dict[type, type[Exception]] = {
    ValueError: ArgumentValueError,
    TypeError: ArgumentTypeError,
}
_COUNTERPARTS = (
    *(PeerLostError, MismatchError, CollectiveTimeoutError, AbortedError, ProtocolError),
    *(NotInitializedError, ConfigurationError, RendezvousError, DistributedError),
)


def translate(error: BaseException, group: str = "") -> BaseException:
    """The counterpart of a refusal or of one of ringcomm's errors; any other error as it is."""
    if type(error) in _REFUSALS:
        return _REFUSALS[type(error)](*error.args).with_traceback(error.__traceback__)
    if not isinstance(error, errors.DistributedError) or isinstance(error, dist.DistError):
        return error
    counterpart = next(kind for kind in _COUNTERPARTS if isinstance(error, kind.__bases__[0]))
    translated = counterpart(f"ringcomm: {f'{group}: ' if group else ''}{error}")
    vars(translated).update(vars(error))
    return translated
