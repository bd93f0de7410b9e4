"""Conversion of standard library and third-party types, checked by a msgpack round trip."""

import array
import collections
import dataclasses
import enum
import subprocess
import sys
import types
import uuid
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path

import attrs
import msgspec
import numpy as np
import pandas as pd
import polars as pl
import pydantic
import pytest

from toolrun_worker.errors import SerializationError
from toolrun_worker.serialization import decode_value, encode_value

AWARE_DATETIME = datetime(2030, 1, 31, 9, 30, tzinfo=timezone(timedelta(hours=5, minutes=30)))
Pair = collections.namedtuple("Pair", "x y")
FRAME = pd.DataFrame({"city": ["Oslo", "Rome"], "size": [1, 2]})
RECORDS = [{"city": "Oslo", "size": 1}, {"city": "Rome", "size": 2}]


class Color(enum.Enum):
    RED = "red"


class TimedeltaSubclass(timedelta):
    pass


class StrSubclass(str):
    def __str__(self):
        return "overridden"


@dataclasses.dataclass
class Event:
    when: datetime
    _note: str = "private"


@attrs.define
class Box:
    size: int
    _label: str = "private"


class Model(pydantic.BaseModel):
    when: datetime
    link: pydantic.HttpUrl = pydantic.HttpUrl("https://example.com/")


class Point(msgspec.Struct, tag=True, rename="camel"):
    x_value: int
    unset: int | msgspec.UnsetType = msgspec.UNSET


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ((1, (2,)), [1, [2]]),
        ({1}, [1]),
        (frozenset({1}), [1]),
        (range(2), [0, 1]),
        ({"a": 1}.items(), [["a", 1]]),
        (collections.deque([1]), [1]),
        (Pair(1, 2), [1, 2]),
        (array.array("d", [1.5]), [1.5]),
        (memoryview(array.array("i", [7])), [7]),
        (bytearray(b"ab"), b"ab"),
        (memoryview(b"ab"), b"ab"),
        (collections.Counter("aa"), {"a": 2}),
        (types.MappingProxyType({"a": 1}), {"a": 1}),
        (StrSubclass("content"), "content"),
        (type("Count", (int,), {})(2**70), 2**70),
        (type("Ratio", (float,), {})(0.5), 0.5),
        (Color.RED, "red"),
        ({Color.RED: 1, date(2030, 1, 31): 2}, {"red": 1, "2030-01-31": 2}),
        (AWARE_DATETIME, "2030-01-31T09:30:00+05:30"),
        ({AWARE_DATETIME: 1}, {"2030-01-31T09:30:00+05:30": 1}),
        (time(9, 30), "09:30:00"),
        (timedelta(days=1, seconds=1.5), "P1DT1.5S"),
        (TimedeltaSubclass(days=1, seconds=2), "P1DT2S"),
        (Decimal("1.10"), "1.10"),
        (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (Path("a/é b"), "a/é b"),
        (Event(AWARE_DATETIME), {"when": "2030-01-31T09:30:00+05:30", "_note": "private"}),
        (vars(Event(AWARE_DATETIME)), {"when": "2030-01-31T09:30:00+05:30", "_note": "private"}),
        (Box(1), {"size": 1, "_label": "private"}),
        (Model(when=AWARE_DATETIME), {"when": "2030-01-31T09:30:00+05:30", "link": "https://example.com/"}),
        (pydantic.RootModel[list[int]]([1]), [1]),
        (Point(1), {"type": "Point", "xValue": 1}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_supported_types_convert_to_builtin_types_at_any_depth(value, expected):
    assert repr(decode_value(encode_value(value))) == repr(expected)
    assert repr(decode_value(encode_value({"a": [{"b": value}]}))) == repr({"a": [{"b": expected}]})


def test_pydantic_v1_model_converts_to_dict():
    from pydantic import v1

    assert decode_value(encode_value(v1.create_model("V1Model", x=(int, 1))())) == {"x": 1}


def test_struct_from_another_msgspec_copy_converts_to_dict(tmp_path):
    script = """if True:
        import shutil, sys, msgspec
        from toolrun_worker.serialization import decode_value, encode_value
        shutil.copytree(msgspec.__path__[0], sys.argv[1] + "/msgspec")
        for name in [name for name in sys.modules if name.startswith("msgspec")]:
            del sys.modules[name]
        sys.path.insert(0, sys.argv[1])
        import msgspec as tool_msgspec
        assert tool_msgspec.Struct is not msgspec.Struct
        from toolrun_worker.arguments import LoadedFunctionTool
        class Point(tool_msgspec.Struct):
            x: int
        def echo(point: Point):
            return [point, 2**70]
        print(decode_value(encode_value(LoadedFunctionTool(echo).call_tool({"point": {"x": "5"}}))))
    """
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert output == f"[{{'x': 5}}, {2**70}]\n"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([np.int8(1), np.float32(0.5), np.float64(0.1), np.True_, np.str_("a")], [1, 0.5, 0.1, True, "a"]),
        (np.arange(4, dtype="uint8").reshape(2, 2), [[0, 1], [2, 3]]),
        (np.array(5), 5),
        (np.ma.array([1, 2], mask=[False, True]), [1, None]),
        (np.array([(1, 0.5)], dtype=[("a", "i4"), ("b", "f8")]), [{"a": 1, "b": 0.5}]),
        (np.array([1, "NaT"], dtype="datetime64[ns]"), ["1970-01-01T00:00:00.000000001", None]),
        (np.array([-1, "NaT"], dtype="timedelta64[ns]"), ["-PT0.000000001S", None]),
        ([np.timedelta64(2, "D"), np.timedelta64(2, "M")], ["P2D", "P2M"]),
        ([pd.NaT, pd.NA], [None, None]),
        (pd.Timestamp("2030-01-31 09:30:00.000000001+01:00"), "2030-01-31T09:30:00.000000001+01:00"),
        ([pd.Timedelta(1), pd.Timedelta(days=1)], ["PT0.000000001S", "P1D"]),
        (FRAME, RECORDS),
        (FRAME.set_index("city"), RECORDS),
        (FRAME.set_index("city", drop=False), RECORDS),
        (FRAME.set_index(["city", "size"]), RECORDS),
        (FRAME[1:], [{"index": 1, **RECORDS[1]}]),
        (pd.DataFrame(), []),
        (pd.DataFrame({"n": pd.array([1, None], dtype="Int64")}), [{"n": 1}, {"n": None}]),
        (FRAME["size"], [1, 2]),
        (FRAME.groupby("city")["size"].sum(), {"Oslo": 1, "Rome": 2}),
        (pd.Series([1, 2], index=["a", "a"]), [{"index": "a", "value": 1}, {"index": "a", "value": 2}]),
        (FRAME.columns, ["city", "size"]),
        (pl.DataFrame(RECORDS), RECORDS),
        (pl.Series([datetime(2030, 1, 31), None]), ["2030-01-31T00:00:00", None]),
        (pl.Series([1]).cast(pl.Datetime("ns")), ["1970-01-01T00:00:00.000000001"]),
        (pl.Series([1]).cast(pl.Duration("ns")), ["PT0.000000001S"]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_arrays_and_data_frames_convert_to_builtin_types(value, expected):
    assert repr(decode_value(encode_value(value))) == repr(expected)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.array([1j]), "complex"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "duplicate column names"),
        (FRAME.groupby("city").agg({"size": ["min", "max"]}), "tuple cannot be a dict key"),
        (pl.DataFrame(RECORDS).lazy(), "LazyFrame"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_lossy_conversion_is_rejected(value, message):
    with pytest.raises(SerializationError, match=message):
        encode_value(value)


def test_pandas_frame_converts_to_its_records():
    frame = pd.DataFrame(
        {
            "nullable": pd.array([1, None], dtype="Int64"),
            "float32": np.array([0.1, 2], dtype="float32"),
            "objects": pd.Series([np.datetime64("2030-01-02"), [np.int8(1)]], dtype=object),
            "category": pd.Categorical([1, None]),
            "text": pd.array(["a", None], dtype="string"),
            "time": pd.to_datetime(["2030-01-02", None], utc=True),
            "sparse": pd.arrays.SparseArray([0, 1]),
            3: [True, False],
        }
    )
    assert encode_value(frame) == encode_value(frame.to_dict("records"))
