"""The conversion for each supported type that is not a normalized type.

A conversion handles one level: `normalize_value` converts its result again. Third-party classes are recognized by
name and never imported, because a tool has its own copies of those libraries.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence, Set, ValuesView
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from io import BytesIO
from itertools import repeat
from typing import Any

from toolrun_worker.errors import SerializationError
from toolrun_worker.serialization.durations import format_iso_duration
from toolrun_worker.serialization.sentinels import is_sentinel_class

Conversion = Callable[[Any], object]

# Called for each field of each record.
_is_sentinel_type: Callable[[type], bool] = lru_cache(maxsize=512)(is_sentinel_class)


def get_mro_names(value_type: type) -> list[str]:
    """Return `package.Class` for each class in the MRO of `value_type`, where `package` is the top-level package."""
    return [f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in value_type.__mro__]


@lru_cache(maxsize=512)
def get_conversion(value_type: type) -> Conversion:
    """Return the conversion for `value_type`. For an unsupported type, the conversion raises `SerializationError`."""
    if is_sentinel_class(value_type) and value_type is not object:
        return _reject_sentinel
    if issubclass(value_type, Enum):
        return lambda member: member.value
    if dataclasses.is_dataclass(value_type):
        return _build_attribute_conversion([field.name for field in dataclasses.fields(value_type)])
    if hasattr(value_type, "__attrs_attrs__"):
        return _build_attribute_conversion([field.name for field in value_type.__attrs_attrs__])
    for name in get_mro_names(value_type):
        if name in _CONVERSIONS_BY_CLASS_NAME:
            return _CONVERSIONS_BY_CLASS_NAME[name]
    if issubclass(value_type, Mapping):
        return lambda mapping: dict(mapping.items())
    if issubclass(value_type, (Sequence, Set, ValuesView)):
        return list
    return _reject_value


def _reject_value(value: object) -> object:
    value_type = type(value)
    type_name = f"{value_type.__module__}.{value_type.__qualname__}".removeprefix("builtins.")
    raise SerializationError(
        f"a value of type {type_name} cannot be serialized: convert it to a string, a number, bytes, a list or a dict"
    )


def _reject_sentinel(value: object) -> object:
    raise SerializationError(f"the sentinel {value!r} cannot be serialized: omit the value, or use None")


def _build_attribute_conversion(names: list[str]) -> Conversion:
    return lambda value: {name: member for name in names if not _is_sentinel_type(type(member := getattr(value, name)))}


def _convert_msgspec_struct(value: Any) -> object:
    config = value.__struct_config__
    record = {} if config.tag is None else {config.tag_field: config.tag}
    for attribute, name in zip(value.__struct_fields__, value.__struct_encode_fields__, strict=True):
        member = getattr(value, attribute)
        if not _is_sentinel_type(type(member)):
            record[name] = member
    return record


def _convert_pydantic_model(value: Any) -> object:
    if hasattr(value, "model_dump"):
        return value.model_dump()
    record = value.dict()
    return record.get("__root__", record)


def _convert_numpy_array(array: Any) -> object:
    # `tolist` would convert nanosecond times to integers, and drop the field names of a structured array.
    if array.dtype.kind in "mMV":
        return list(array) if array.ndim else array[()]
    return array.tolist()


def _convert_numpy_scalar(scalar: Any) -> object:
    if scalar.dtype.names:
        return {name: scalar[name] for name in scalar.dtype.names}
    return scalar.item()


def _convert_numpy_timedelta(duration: Any) -> object:
    item = duration.item()
    if type(item) is not int:
        return item
    # `item` is an integer for the units that `timedelta` cannot represent.
    unit, count = duration.dtype.name.removeprefix("timedelta64").strip("[]"), abs(item)
    sign = "-" if item < 0 else ""
    if unit in ("Y", "M"):
        return f"{sign}P{count}{unit}"
    decimal_places = {"ns": 9, "ps": 12, "fs": 15, "as": 18}[unit]
    return f"{sign}PT{Decimal(f'{count}e-{decimal_places}'):f}S"


def _is_default_index(index: Any) -> bool:
    """Return whether a pandas index is unnamed and equal to the row positions, so that dropping it loses nothing."""
    if list(index.names) != [None]:
        return False
    return len(index) == 0 or (index.dtype.kind == "i" and index.tolist() == list(range(len(index))))


def _convert_pandas_frame(frame: Any) -> object:
    if not frame.columns.is_unique:
        raise SerializationError("a data frame has duplicate column names: make them unique")
    if not _is_default_index(frame.index):
        # Drop index levels that duplicate a column, as after `set_index(drop=False)`.
        redundant_levels = [
            name
            for name in frame.index.names
            if name in frame.columns and frame.index.get_level_values(name).tolist() == frame[name].tolist()
        ]
        frame = frame.reset_index(redundant_levels, drop=True) if redundant_levels else frame
        frame = frame if _is_default_index(frame.index) else frame.reset_index()
    # This equals `frame.to_dict("records")`, which is slower. `to_dict` converts the numpy scalars of an object column.
    columns = [column.to_dict().values() if column.dtype == "O" else column.tolist() for _, column in frame.items()]
    return _build_rows(frame.columns.tolist(), columns)


def _convert_pandas_series(series: Any) -> object:
    if _is_default_index(series.index):
        return series.tolist()
    if series.index.is_unique and series.index.nlevels == 1:
        return dict(zip(series.index.tolist(), series.tolist(), strict=True))
    return series.to_frame("value" if series.name is None else series.name)


def _convert_polars_series(series: Any) -> Any:
    # Python's time types have microsecond resolution, so values with nanoseconds are formatted by polars.
    if getattr(series.dtype, "time_unit", None) != "ns" or not (series.to_physical() % 1000 != 0).any():
        return series.to_list()
    iso_strings = series.dt.to_string("iso:strict").to_list()
    if "iso:strict" in iso_strings:
        raise SerializationError("this version of polars cannot format nanoseconds: cast the column to microseconds")
    return iso_strings


def _convert_polars_frame(frame: Any) -> object:
    return _build_rows(frame.columns, map(_convert_polars_series, frame.get_columns()))


def _build_rows(names: list[Any], columns: Iterable[Iterable[Any]]) -> list[dict[Any, Any]]:
    return list(map(dict, map(zip, repeat(names), zip(*columns, strict=True))))


def _convert_pillow_image(image: Any) -> object:
    # smolagents' `AgentImage` is a subclass that only holds another image.
    image = image.to_raw() if hasattr(image, "to_raw") else image
    image = image.convert("RGB") if image.mode in ("CMYK", "YCbCr", "LAB", "HSV", "F") else image
    image.save(buffer := BytesIO(), "PNG")
    return buffer.getvalue()


def _convert_matplotlib_figure(figure: Any) -> object:
    figure.savefig(buffer := BytesIO(), format="png", bbox_inches="tight")
    return buffer.getvalue()


def _convert_mcp_media(media: Any) -> object:
    return media.path.read_bytes() if media.path else media.data


def _format_iso_datetime(value: Any) -> object:
    return value.isoformat()


def _convert_to_list(value: Any) -> object:
    return value.tolist()


_CONVERSIONS_BY_CLASS_NAME: dict[str, Conversion] = {
    # Call the base class's method, to bypass any override in a subclass.
    "builtins.str": str.__str__,
    "builtins.int": int.__int__,
    "builtins.float": float.__float__,
    "builtins.bytes": lambda data: bytes(memoryview(data)),
    "builtins.bytearray": bytes,
    "builtins.memoryview": lambda view: bytes(view) if view.format in "Bc" else view.tolist(),
    "collections.UserString": str,
    "types.SimpleNamespace": vars,
    "array.array": _convert_to_list,
    "datetime.date": _format_iso_datetime,
    "datetime.time": _format_iso_datetime,
    "datetime.timedelta": format_iso_duration,
    "decimal.Decimal": str,
    "uuid.UUID": str,
    "pathlib.PurePath": str,
    "ipaddress._IPAddressBase": str,
    "msgspec.Struct": _convert_msgspec_struct,
    "pydantic.BaseModel": _convert_pydantic_model,
    "pydantic._BaseUrl": str,
    "pydantic_core.Url": str,
    "numpy.ndarray": _convert_numpy_array,
    "numpy.generic": _convert_numpy_scalar,
    "numpy.longdouble": lambda value: float(value) if float(value) == value else _reject_value(value),
    "numpy.clongdouble": _reject_value,
    "numpy.datetime64": lambda timestamp: None if timestamp != timestamp else str(timestamp),
    "numpy.timedelta64": _convert_numpy_timedelta,
    "numpy.MaskedConstant": lambda _: None,
    "matplotlib.Figure": _convert_matplotlib_figure,
    "PIL.Image": _convert_pillow_image,
    **dict.fromkeys(("fastmcp.Image", "fastmcp.Audio", "fastmcp.File", "mcp.Image", "mcp.Audio"), _convert_mcp_media),
    "pandas.DataFrame": _convert_pandas_frame,
    "pandas.Series": _convert_pandas_series,
    "pandas.Index": _convert_to_list,
    "pandas.ExtensionArray": _convert_to_list,
    "pandas.Timedelta": lambda duration: (
        duration.to_timedelta64() if duration.nanoseconds else duration.to_pytimedelta()
    ),
    "pandas.Period": str,
    "pandas.Interval": str,
    "pandas.NaTType": lambda _: None,
    "pandas.NAType": lambda _: None,
    "polars.DataFrame": _convert_polars_frame,
    "polars.Series": _convert_polars_series,
}
