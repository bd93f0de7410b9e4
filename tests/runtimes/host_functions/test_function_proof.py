"""The proof of a registered function accepts `type` only where it cannot create a class."""

from toolrun_runtimes.host_functions.function_proof import find_proof_failure


def get_type_name(value):
    return type(value).__name__


def call_type_through_alias(members):
    alias = type
    return alias("A", (), members)


def call_type_of_class(members):
    return type(int)("A", (), members)


def test_type_is_accepted_only_for_reading_a_name():
    assert find_proof_failure([get_type_name]) is None
    for function in (call_type_through_alias, call_type_of_class):
        assert "uses `type`" in find_proof_failure([function])
