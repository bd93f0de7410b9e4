"""Conversion to the types of numpy, pandas and polars."""

import numpy as np
import numpy.typing as npt
import pandas as pd
import polars as pl
import pytest

from toolrun_worker.arguments import LoadedFunctionTool
from toolrun_worker.errors import InvalidArgumentsError


def echo_arrays(untyped_array: np.ndarray = None, uint8_array: npt.NDArray[np.uint8] = None, scalar: np.float32 = None):
    return untyped_array, uint8_array, scalar


def echo_frames(pandas_frame: pd.DataFrame = None, polars_frame: pl.DataFrame = None, series: pd.Series = None):
    return pandas_frame, polars_frame, series


def test_lists_are_converted_to_arrays_of_annotated_dtype():
    untyped_array, uint8_array, scalar = LoadedFunctionTool(echo_arrays).call_tool(
        {"untyped_array": [[1.5], [2]], "uint8_array": [["1", 2]], "scalar": 1}
    )
    assert (untyped_array.shape, uint8_array.dtype, uint8_array.tolist(), type(scalar)) == (
        (2, 1),
        np.uint8,
        [[1, 2]],
        np.float32,
    )


@pytest.mark.parametrize(
    "arguments",
    [
        {"uint8_array": [1.5]},
        {"uint8_array": [300]},
        {"untyped_array": [[1], []]},
        {"untyped_array": [1, "a"]},
        {"untyped_array": 1},
    ],
)
def test_invalid_or_lossy_array_is_rejected(arguments):
    with pytest.raises(InvalidArgumentsError, match=next(iter(arguments))):
        LoadedFunctionTool(echo_arrays).call_tool(arguments)


@pytest.mark.parametrize("table", [[{"a": 1}, {"a": 2}], {"a": [1, 2]}])
def test_rows_or_columns_are_converted_to_data_frame(table):
    pandas_frame, polars_frame, series = LoadedFunctionTool(echo_frames).call_tool(
        {"pandas_frame": table, "polars_frame": table, "series": [1, 2]}
    )
    assert pandas_frame["a"].sum() == polars_frame["a"].sum() == series.sum() == 3


@pytest.mark.parametrize("parameter_name", ["pandas_frame", "polars_frame"])
def test_columns_of_unequal_length_are_rejected(parameter_name):
    with pytest.raises(InvalidArgumentsError, match=parameter_name):
        LoadedFunctionTool(echo_frames).call_tool({parameter_name: {"a": [1, 2, 3], "b": [1, 2]}})
