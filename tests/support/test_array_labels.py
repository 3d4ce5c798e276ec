import numpy as np
import pandas as pd
import pytest

from ringcomm.support import arrays

DAYS = pd.date_range("2020-01-01", periods=5).as_unit("ns")
PAIRS = [("a", 1), ("b", 2)]
EQUAL_IN_EACH_ROW = [
    [pd.RangeIndex(2), [0, 1], [0.0, 1.0]],
    [[1, 0], np.uint8([1, 0]), pd.RangeIndex(1, -1, -1), pd.Index([1, 0], object, name="n")],
    [[0.5, np.nan, 0.0], np.float32([0.5, -np.nan, -0.0])],
    [["1", "0"]],
    [["cat", "dog"], pd.Index(["cat", "dog"], object), pd.Categorical(["cat", "dog"])],
    [["dog", "cat"]],
    [[*range(1, 2000), 0]],
    [[*range(1, 1000), -1, *range(1001, 2000), 0]],
    [DAYS, DAYS.as_unit("s")],
    [DAYS + pd.Timedelta(1)],
    [DAYS.tz_localize("UTC") + pd.Timedelta(hours=1), DAYS.tz_localize("-01:00")],
    [DAYS - DAYS[0]],
    [DAYS.to_period("D")],
    [pd.MultiIndex.from_tuples(PAIRS), pd.Index(PAIRS, tupleize_cols=False)],
    [pd.interval_range(0, 2)],
    [["x" * 10_000, "\n\udc80".encode(errors="replace")]],
]


def test_labels_have_one_short_text_exactly_when_they_are_equal():
    rows = [{arrays.labels(pd.Series(0, index)) for index in row} for row in EQUAL_IN_EACH_ROW]
    assert [len(texts) for texts in rows] == [1] * len(rows)
    assert len(texts := set.union(*rows)) == len(rows)
    assert all(len(text) < 120 and text.isprintable() for text in texts - {None})


def test_positions_are_no_labels():
    for x in np.ones(2), pd.Series([5, 6]), pd.DataFrame(np.ones((2, 2))), b"ab", 1.0:
        assert arrays.labels(x) is None


def test_each_axis_of_a_table_is_named():
    frame = pd.DataFrame({"a": [1], "b": [2]})
    assert arrays.labels(frame).startswith("columns ['a', 'b'] #")
    assert arrays.labels(frame.T).startswith("index ['a', 'b'] #")
    pa = pytest.importorskip("pyarrow")
    assert arrays.labels(frame) == arrays.labels(pa.table({"a": [1], "b": [2]}))
