"""Normalization of requirements, and the parse cache."""

import shutil

import packaging.requirements
import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.specifiers import SpecifierSet

from toolrun_runtimes.environments.requirement_parser import (
    is_version_in_range,
    parse_requirement,
    parse_requires_python,
)

RELEASES = st.lists(st.sampled_from(["0", "3", "10", "11"]), min_size=1, max_size=4).map(".".join)
SPECIFIERS = st.tuples(st.sampled_from(["==", "<", "<=", " >", ">= ", "!="]), RELEASES).map("".join)
SPECIFIER_SETS = st.lists(SPECIFIERS, max_size=3).map(",".join)


@given(st.from_regex(r"[aB1]{1,2}([._-]{1,2}[aB1])?", fullmatch=True), SPECIFIER_SETS)
def test_normalized_requirement_is_equivalent_to_input(name, specifiers):
    normalized = parse_requirement(name + specifiers, "origin").pep508_string
    assert packaging.requirements.Requirement(normalized) == packaging.requirements.Requirement(name + specifiers)


@given(st.tuples(st.just(3), st.sampled_from([10, 11]), st.sampled_from([0, 3])), SPECIFIER_SETS)
def test_python_version_check_agrees_with_packaging(version, specifiers):
    expected = ".".join(map(str, version)) in SpecifierSet(specifiers)
    assert is_version_in_range(version, parse_requires_python(specifiers, "origin")) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("My_Package >= 1.0, <2", "my-package<2,>=1.0"),
        ("a>=1.0,>=1,>=1", "a>=1,>=1.0"),
        ("a>=1.0,>=1,!=2", "a!=2,>=1"),
        ("A[y,x]>=1;os_name=='posix'", 'a[x,y]>=1; os_name == "posix"'),
    ],
)
def test_hashed_requirement_text_is_stable_with_cold_and_warm_cache(empty_cache, text, expected):
    cold_result, warm_result = (parse_requirement(text, "origin") for _ in range(2))
    assert cold_result == warm_result
    assert cold_result.pep508_string == expected


def test_corrupt_or_unwritable_parse_cache_is_ignored(empty_cache):
    expected = parse_requirement("a>=1", "origin")
    [entry] = empty_cache.glob("requirements/*")
    entry.write_text("[")
    assert parse_requirement("a>=1", "origin") == expected
    shutil.rmtree(empty_cache)
    empty_cache.touch()
    assert parse_requirement("a>=1", "origin") == expected


def test_requirement_with_url_is_not_cached(empty_cache):
    assert parse_requirement("a @ https://user:hunter2@example.com/a.whl", "origin").name == "a"
    assert not list(empty_cache.glob("requirements/*"))
