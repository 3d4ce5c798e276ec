"""Running one coroutine function on every rank of a group."""

import asyncio

from ringcomm import BackendConfig
from ringcomm.testing import local_groups


def config(**settings):
    """With a timeout short enough that a hang fails its test, naming the cause."""
    return BackendConfig(**{"timeout": 30, **settings})


PATIENT = {
    "ringcomm.rendezvous.job._SURVEY_SECONDS": 10,
    "ringcomm.rendezvous.monitor._SURVEY_SECONDS": 15,
    "ringcomm.rendezvous.monitor._LATECOMERS": 3,
    "ringcomm.launch.supervisor.EXIT_TIMEOUT": 30,
}
"""Waits that end when everyone has answered, long enough for a machine that stalls."""


async def each(groups, body, *, errors=False):
    """The results by rank; with `errors`, what each rank raised stands in for its result."""
    results = await asyncio.gather(*map(body, groups), return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException) and not errors:
            raise result
    return results


async def on_ranks(size, body, *, errors=False, **settings):
    async with local_groups(size, config=config(**settings)) as groups:
        return await each(groups, body, errors=errors)
