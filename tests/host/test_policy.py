import dataclasses
import pickle
from pathlib import Path

import pytest

from toolrun import InvalidPolicy, Policy


@pytest.mark.parametrize(
    ("size", "expected_bytes"),
    [(5, 5), ("1024", 1024), ("512MiB", 2**29), (" 1.5 gib", 3 * 2**29), ("2GB", 2 * 10**9), ("64m", 2**26)],
)
def test_size_is_parsed_to_bytes(size, expected_bytes):
    assert Policy(memory=size).memory == expected_bytes


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("memory", "lots"), ("memory", "1,5GB"), ("memory", -1), ("disk", True), ("timeout", 0),
        ("timeout", float("nan")), ("timeout", "5"), ("processes", 1.5), ("read", [""]), ("write", [5]),
        ("env", ["A=B"]), ("env", {"A": 1}), ("scope", "process"), ("isolate", "no"), ("workers", 0), ("network", None),
    ],
)  # fmt: skip
def test_invalid_field_error_names_the_field(field, value):
    with pytest.raises(InvalidPolicy, match=f"`{field}` must be"):
        Policy(**{field: value})


def test_policy_is_immutable_value_and_repr_hides_env_values():
    policy = Policy(env={"KEY": "hunter2"}, read=Path("data"), network="a.example")
    assert repr(policy) == "Policy(read=('data',), env={'KEY': '...'}, network=('a.example',))"
    assert {policy} == {pickle.loads(pickle.dumps(policy))} and policy != dataclasses.replace(policy, env={"KEY": "x"})
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.timeout = 1
