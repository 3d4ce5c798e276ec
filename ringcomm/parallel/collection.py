"""One rank's groups in a layout, under the names that Megatron's models look for."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar
from weakref import WeakKeyDictionary

from ringcomm.errors import ConfigurationError, NotInitializedError, RendezvousError
from ringcomm.parallel.layout import FIELDS, Groups, ParallelLayout

if TYPE_CHECKING:
    from ringcomm import group, sync

G = TypeVar("G", "group.ProcessGroup", "sync.ProcessGroup")

_default: ContextVar[ProcessGroupCollection[Any]] = ContextVar("ringcomm.parallel.default")
_created: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
"""How many collections have been checked for each group."""


@dataclass(kw_only=True, eq=False)
class ProcessGroupCollection(Generic[G]):
    """A field is `None` if it was not set, or if this rank is in no such group."""

    tp: G | None = None
    cp: G | None = None
    dp: G | None = None
    pp: G | None = None
    mp: G | None = None
    tp_cp: G | None = None
    dp_cp: G | None = None
    tp_dp_cp: G | None = None
    ep: G | None = None
    expt_tp: G | None = None
    expt_dp: G | None = None
    tp_ep: G | None = None
    tp_ep_pp: G | None = None
    embd: G | None = None
    pos_embd: G | None = None
    hcp: list[G] | None = None
    intra_dp_cp: G | None = None
    intra_expt_dp: G | None = None
    inter_dist_opt: G | None = None
    intra_dist_opt: G | None = None

    @classmethod
    async def create(cls, group: G, layout: ParallelLayout) -> Self:
        """This rank's subgroups of `group`. Every rank calls it, with the same layout.

        The result becomes the default collection of the calling task, and of those it starts.
        """
        collection = cls._derive(group, layout)
        with suppress(RendezvousError):
            first = _first_layout(group, layout)
            _check_same(group, layout, await first if inspect.isawaitable(first) else first)
        _default.set(collection)
        return collection

    @classmethod
    def create_sync(cls, group: G, layout: ParallelLayout) -> Self:
        """`create` without `await`, as for a blocking group."""
        collection = cls._derive(group, layout)
        if not hasattr(group, "__aenter__"):
            with suppress(RendezvousError):
                _check_same(group, layout, _first_layout(group, layout))
        _default.set(collection)
        return collection

    @classmethod
    def _derive(cls, group: G, layout: ParallelLayout) -> Self:
        """The groups of different layouts never match, even where the server cannot be asked."""
        if layout.world_size != group.world_size:
            raise ConfigurationError(
                f"the layout is for {layout.world_size} ranks, but the group has {group.world_size}"
            )

        text = _describe(layout)

        def mine(groups: Groups | None, label: str) -> Any:
            members = next((ranks for ranks in groups or () if group.rank in ranks), None)
            return None if members is None else group._derive(members, f"{label} of {text}")

        fields = {name: mine(layout.ranks(name), name) for name in FIELDS if name != "hcp"}
        if levels := layout.ranks("hcp"):
            fields["hcp"] = [mine(groups, f"hcp{level}") for level, groups in enumerate(levels)]
        return cls(**fields)

    @staticmethod
    def default() -> ProcessGroupCollection[Any]:
        """The collection last created in this context, or named by `as_default`."""
        if (collection := _default.get(None)) is None:
            raise NotInitializedError(
                "there is no default collection here: call ProcessGroupCollection.create in this"
                " task, or enter `with collection.as_default()`"
            )
        return collection

    @contextmanager
    def as_default(self) -> Iterator[Self]:
        token = _default.set(self)
        try:
            yield self
        finally:
            _default.reset(token)


def _describe(layout: ParallelLayout) -> str:
    hcp = layout.hcp and [*map(int, layout.hcp)]
    instances = layout.optimizer_instances
    return f"{layout.dense}, experts on {layout.expert}, {hcp=}, optimizer_instances={instances}"


def _first_layout(group: G, layout: ParallelLayout) -> Any:
    """Ask the server for the layout of the first rank to get here. That waits for no other rank."""
    number = _created[group] = _created.get(group, 0) + 1
    key = f"ringcomm/layout/{group.generation}/{group._open.id}/{group.ranks[0]}/{number}"
    return group.store.compare_set(key, None, [group.rank, _describe(layout)])


def _check_same(group: G, layout: ParallelLayout, first: list[Any]) -> None:
    if first[1] != (mine := _describe(layout)):
        raise ConfigurationError(
            f"layouts differ: rank {group.rank} has {mine}; rank {first[0]} has {first[1]}"
        )


class DistTrainProcessGroupCollection(ProcessGroupCollection[G]):
    """The groups of one module of a multimodal model, which may be its language model."""

    def __init__(
        self, source: ProcessGroupCollection[G], language_model_module_name: str | None = None
    ) -> None:
        super().__init__(**{name: getattr(source, name, None) for name in FIELDS})
        self.language_model_module_name = language_model_module_name
        self.language_model_collection: ProcessGroupCollection[G] | None = (
            None if language_model_module_name is None else source
        )

    def has_language_model(self) -> bool:
        return self.language_model_collection is not None

    def get_language_model_cp_size(self) -> int:
        if self.language_model_collection is None:
            raise ValueError("no language model is here: pass language_model_module_name")
        if self.cp is None:
            raise ValueError(f"the collection of {self.language_model_module_name!r} has no cp")
        return self.cp.world_size


def get_pg_collection(model: Any) -> Any:
    """The `pg_collection` of `model` or of a `.module` that it wraps; failing that, the default.

    Given a list of model chunks, it looks at the first.
    """
    if isinstance(model, list | tuple):
        if not model:
            raise ValueError("the list of model chunks is empty")
        model = model[0]
    while model is not None:
        if (collection := _attribute(model, "pg_collection")) is not None:
            return collection
        model = _attribute(model, "module")
    return ProcessGroupCollection.default()


def _attribute(owner: object, name: str) -> Any:
    """`None` if absent. Unlike `getattr` with a default, it hides no bug inside a property."""
    if isinstance(inspect.getattr_static(owner, name, None), property):
        return getattr(owner, name)
    return getattr(owner, name, None)
