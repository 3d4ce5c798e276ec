import asyncio
import contextvars
import dataclasses
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import ringcomm
from ringcomm.parallel import (
    DistTrainProcessGroupCollection,
    ParallelLayout,
    ProcessGroupCollection,
    get_pg_collection,
)
from ringcomm.parallel.layout import FIELDS
from ringcomm.testing import local_groups


def test_a_collection_has_megatrons_twenty_fields():
    assert sorted(f.name for f in dataclasses.fields(ProcessGroupCollection)) == sorted(FIELDS)
    assert len(FIELDS) == 20


@pytest.mark.parametrize(
    "settings", [{"tp": 2, "pp": 4}, {"cp": 4, "hcp": [2, 2], "ep": 2, "optimizer_instances": 2}]
)
async def test_every_group_reaches_exactly_its_members(settings):
    layout = ParallelLayout(8, **settings)

    async def check(group):
        groups = await ProcessGroupCollection.create(group, layout)
        pairs = [(getattr(groups, name), layout.ranks(name)) for name in FIELDS if name != "hcp"]
        pairs += zip(groups.hcp or [], layout.ranks("hcp") or [], strict=True)
        for subgroup, ranks in pairs:
            members = (
                (await subgroup.all_gather(np.array(group.rank))).tolist() if subgroup else None
            )
            assert members == next((r for r in ranks or [] if group.rank in r), None)
        assert get_pg_collection(object()) is groups  # though the others have made theirs since

    async with local_groups(8) as ranks:
        await asyncio.gather(*map(check, ranks))


async def test_creating_opens_no_socket_and_checks_the_size():
    async with local_groups(4) as ranks:
        before = len(psutil.Process().net_connections("all"))
        layout = ParallelLayout(4, tp=2)
        await asyncio.gather(*(ProcessGroupCollection.create(group, layout) for group in ranks))
        await asyncio.sleep(0.1)
        assert len(psutil.Process().net_connections("all")) <= before
        with pytest.raises(ValueError, match="for 8 ranks, but the group has 4"):
            await ProcessGroupCollection.create(ranks[0], ParallelLayout(8))


@pytest.mark.parametrize("other", [{"pp": 2}, {"tp": 2, "order": "dp-tp-pp"}, {"tp": 2, "etp": 1}])
async def test_layouts_that_differ_are_refused(other):
    async with local_groups(4) as ranks:
        await ProcessGroupCollection.create(ranks[2], ParallelLayout(4, tp=2))
        with pytest.raises(ringcomm.ConfigurationError, match=r"rank 1 has .*; rank 2 has"):
            await ProcessGroupCollection.create(ranks[1], ParallelLayout(4, **other))


def test_a_blocking_group_gives_blocking_subgroups():
    def work(group):
        groups = ProcessGroupCollection.create_sync(group, ParallelLayout(2, tp=2))
        return [int(g.all_reduce(np.array(group.rank + 1))) for g in (groups.tp, groups.dp)]

    assert ringcomm.spawn(work, 2) == [[3, 1], [3, 2]]


def test_the_collection_of_a_model_is_found_through_wrappers():
    mine, default = ProcessGroupCollection(), ProcessGroupCollection()
    inner = SimpleNamespace(module=SimpleNamespace(pg_collection=mine))
    with default.as_default():
        assert get_pg_collection([SimpleNamespace(module=inner, pg_collection=None), None]) is mine
        assert get_pg_collection(SimpleNamespace(module=object())) is default
    with pytest.raises(ringcomm.NotInitializedError, match="no default collection"):
        contextvars.Context().run(get_pg_collection, object())


@pytest.mark.parametrize("kind", [AttributeError, RuntimeError])
def test_a_models_own_error_is_not_taken_for_a_missing_collection(kind):
    class Model:
        @property
        def pg_collection(self):
            raise kind("couldn't find attribute pg_collection")

    with ProcessGroupCollection().as_default(), pytest.raises(kind, match="couldn't find"):
        get_pg_collection(Model())


def test_a_dist_train_collection_copies_its_source():
    source = ProcessGroupCollection(tp=object(), cp=SimpleNamespace(world_size=4))
    vision = DistTrainProcessGroupCollection(source)
    assert (vision.tp, vision.dp, vision.has_language_model()) == (source.tp, None, False)
    with pytest.raises(ValueError, match="no language model"):
        vision.get_language_model_cp_size()
    language = DistTrainProcessGroupCollection(source, language_model_module_name="llm")
    assert language.has_language_model()
    assert language.language_model_collection is source
    assert language.get_language_model_cp_size() == 4
