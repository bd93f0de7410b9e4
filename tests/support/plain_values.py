"""Hypothesis strategies for values of built-in types."""

from hypothesis import strategies as st

strings = st.text(st.characters() | st.characters(categories=["Cs"]), max_size=40)
integers = st.integers() | st.integers(-(2**200), 2**200) | st.sampled_from([2**64, 2**64 - 1, -(2**63) - 1])
scalars = st.none() | st.booleans() | integers | st.floats() | strings | st.binary(max_size=40)
builtin_values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(scalars, inner), max_leaves=20)


def build_nested_list(depth, value=0):
    for _ in range(depth):
        value = [value]
    return value
