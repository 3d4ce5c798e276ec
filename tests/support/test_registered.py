import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import pathlib
import pickle
import subprocess
import sys
import uuid
import zoneinfo
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from ringcomm import register_type
from ringcomm.support import objects, registered
from ringcomm.testing import local_groups
from tests.ranks import each


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    for table in ("by_type", "by_name", "inherited"):
        monkeypatch.setattr(registered, table, dict(getattr(registered, table)))


def again(value):
    return objects.decode(objects.encode(value).copy())


@dataclasses.dataclass(frozen=True, slots=True)
class Task:
    number: int
    inputs: object = None


class Point(NamedTuple):
    x: float
    y: float


Colour = enum.Enum("Colour", {"RED": object(), "BLUE": object()})
Level = enum.IntEnum("Level", "LOW HIGH")
Access = enum.Flag("Access", "READ WRITE")

STANDARD = [
    dt.date(1, 2, 3),
    dt.time(1, 2, 3, 4),
    dt.time(1, tzinfo=dt.UTC, fold=1),
    dt.datetime.max,
    dt.datetime(2020, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=-3, microseconds=1))),
    dt.datetime(2020, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=1), "CET")),
    dt.timedelta.min,
    dt.timedelta.max,
    *map(decimal.Decimal, ["1.10", "-0", "NaN", "1" * 60 + "E-999"]),
    uuid.UUID(int=5),
    pathlib.Path("a/é\udc80"),
    pathlib.PurePosixPath("/a"),
    pathlib.PureWindowsPath("C:/a"),
]


@pytest.mark.parametrize("value", STANDARD, ids=ascii)
def test_the_standard_library_s_values_need_no_registering(value):
    assert repr(again({value: [value]})) == repr({value: [value]})


@pytest.mark.skipif("Europe/Paris" not in zoneinfo.available_timezones(), reason="no time zones")
def test_a_time_keeps_its_zone_and_which_of_a_repeated_hour_it_is():
    second = dt.datetime(2021, 10, 31, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))
    got = again(second)
    assert (got.tzinfo, got.utcoffset()) == (second.tzinfo, dt.timedelta(hours=1))
    data = objects.encode(second).tobytes().replace(b"Europe/Paris", b"this/Nowhere")
    with pytest.raises(TypeError, match="no time zone called 'this/Nowhere'"):
        objects.decode(np.frombuffer(data, np.uint8))


def test_dataclasses_enums_and_named_tuples_need_no_functions():
    for cls in (Task, Point, Colour, Level, Access):
        assert register_type(cls) is cls
    value = Task(1, {Point(1.0, 2.0): (Colour.BLUE, Level.HIGH, Access.READ | Access.WRITE)})
    value = [value, {Task(2, Task(3))}, Task(4, [np.arange(3), dt.date.min]), Access(0)]
    assert repr(again(value)) == repr(value)


def test_a_dataclass_is_not_initialised_twice():
    @register_type
    @dataclasses.dataclass
    class Scaled:
        size: int
        factor: dataclasses.InitVar[int]
        log: list = dataclasses.field(init=False, default_factory=list)

        def __post_init__(self, factor):
            self.size *= factor
            self.log.append(factor)

    assert vars(again(Scaled(2, 3))) == {"size": 6, "log": [3]}


def test_a_dataclass_keeps_what_is_not_a_field():
    @register_type
    @dataclasses.dataclass(frozen=True)
    class Config:
        size: int

        def __post_init__(self):
            object.__setattr__(self, "area", self.size**2)

    assert vars(again(Config(3))) == {"size": 3, "area": 9}
    vars(config := Config(3))["rows"] = range(3)
    with pytest.raises(TypeError, match=r"(?s)cannot send a range.*inside a .*Config"):
        objects.dumps(config)


@pytest.mark.parametrize(
    "value", [2**70, 1.5, 2j, "é", b"x", bytearray(1), [1], (1,), {1}, frozenset([1]), {"k": (1,)}]
)
def test_a_registered_subclass_keeps_its_content_and_attributes(value):
    sent = register_type(type("Sub", (type(value),), {}))(value)
    sent.note = "kept"
    got = again(sent)
    assert (type(got), got, vars(got)) == (type(sent), value, {"note": "kept"})


def test_a_dict_whose_items_are_its_attributes_stays_so():
    sent = register_type(type("Attributes", (dict,), {}))(a=1)
    sent.__dict__ = sent
    got = again(sent)
    got.b = 2
    assert got == {"a": 1, "b": 2}


def test_one_line_registers_a_trusted_class_by_pickle():
    register_type(pd.DataFrame, pickle.dumps, pickle.loads)
    frame = pd.DataFrame({"a": [1, 2], "b": ["x", None]}, index=["p", "q"])
    pd.testing.assert_frame_equal(again([frame])[0], frame)


def test_functions_are_called_once_for_each_instance():
    calls = []

    def encode(fraction):
        calls.append(fraction)
        return fraction.as_integer_ratio()

    register_type(fractions.Fraction, encode, lambda pair: fractions.Fraction(*pair))
    thirds = [fractions.Fraction(n, 3) for n in range(50)]
    assert again(thirds) == calls == thirds


def test_a_receiver_builds_and_imports_nothing_that_it_has_not_registered():
    register_type(type("Wave", (), {"__module__": "wave"}), vars, print)
    data = objects.encode([next(reversed(registered.by_type))()])
    del registered.by_name["wave.Wave"]
    before = set(sys.modules)
    with pytest.raises(TypeError, match=r"wave\.Wave, which is not registered"):
        objects.decode(data)
    assert set(sys.modules) == before


def test_a_receiver_whose_class_has_other_fields_says_so():
    data = objects.encode(register_type(dataclasses.make_dataclass("Job", ["a", "b"]))(1, 2))
    register_type(dataclasses.make_dataclass("Job", ["a", "c"]))
    with pytest.raises(TypeError, match=r"Job, but cannot build it.*\['a', 'b'\], not"):
        objects.decode(data)


def test_misuse_is_refused():
    for arguments, kind, text in [
        ((Task(1),), TypeError, "takes a class"),
        ((dict,), ValueError, "plain data"),
        ((fractions.Fraction,), TypeError, "needs functions"),
        ((Task, str), TypeError, "both"),
    ]:
        with pytest.raises(kind, match=text):
            register_type(*arguments)
    register_type(Task)
    with pytest.raises(TypeError, match=r"cannot send a .*Child.*register_type"):
        objects.encode(type("Child", (Task,), {})(1))
    register_type(range, lambda x: x, range)
    with pytest.raises(ValueError, match="contains itself"):
        objects.encode(range(3))


async def test_registered_types_travel_in_messages_collectives_and_the_store():
    register_type(Task)
    task = Task(7, dt.date.max)
    async with local_groups(2) as groups:
        first, second = groups
        assert await each(groups, lambda g: g.all_gather_object(task)) == [[task, task]] * 2
        await first.store.set("task", task)
        assert await second.store.compare_set("task", task, Task(8)) == Task(8)
        for value in task, "next":
            await first.send_object(value, 1)
        del registered.by_name[registered.type_name(Task)]
        with pytest.raises(TypeError, match="Task"):
            await second.recv_object(0)
        assert await second.recv_object(0) == "next"
        _, refused = await each(groups, lambda g: g.broadcast_object(task), errors=True)
        assert type(refused) is TypeError
        assert "Task, which is not registered" in str(refused)


SCRIPT = """
import dataclasses, fractions, ringcomm

@ringcomm.register_type
@dataclasses.dataclass
class Share:
    part: fractions.Fraction

ringcomm.register_type(fractions.Fraction, str, fractions.Fraction)

def main(group):
    return group.all_gather_object(Share(fractions.Fraction(group.rank, 2)))

print(ringcomm.spawn(main, 2)[1])
"""


def test_spawn_passes_on_what_the_script_registered():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True)
    assert output == "[Share(part=Fraction(0, 1)), Share(part=Fraction(1, 2))]\n"
