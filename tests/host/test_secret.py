"""`Secret` and `Policy.secrets`: what is accepted, and that no error or `repr` has a value."""

import pickle

import pytest

from toolrun import InvalidPolicy, Policy, Secret, load_policies

VALUE = "sk-value-that-must-stay-hidden"
HOSTS = ["api.example.com"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hosts": []}, "at least one host"),
        ({"hosts": None}, "list of non-empty strings"),
        *(({"hosts": host}, "its own server") for host in ("*", "*:443", "GET */v1/*", "*.com", "all")),
        *(({"hosts": host}, "Each host") for host in ("https://a.example", "a.example/v1", "FETCH a.example", "a b c")),
        ({"hosts": f"{VALUE}/="}, "Each host"),
        *(({"value": value}, "is empty") for value in ("", " \n")),
        *(({"value": f"{VALUE}{text}x"}, "one line") for text in ("\r\n", "\0", "\udcff", "x" * 8192)),
        ({"value": VALUE.encode()}, "not bytes"),
        *(({"headers": header}, "header names") for header in ("Host", f"Authorization: {VALUE}")),
        ({"headers": []}, "at least one item"),
        ({"query": [1]}, "`query`"),
    ],
)
def test_invalid_secret_is_refused_without_quoting_value(arguments, message):
    with pytest.raises(InvalidPolicy, match=message) as exc_info:
        Secret(**{"hosts": HOSTS, "value": VALUE} | arguments)
    assert VALUE not in str(exc_info.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"secrets": {"KEY": VALUE}}, "must be a `Secret`"),
        ({"secrets": {VALUE: Secret(HOSTS)}}, "name of a secret"),
        ({"secrets": [f"KEY={VALUE}@a.example"]}, "name of a secret"),
        ({"secrets": Secret(HOSTS, VALUE)}, "a name and a host"),
        ({"secrets": ["KEY"]}, "a name and a host"),
        ({"secrets": {"KEY": Secret(HOSTS, VALUE)}, "network": True}, "network=True"),
        ({"secrets": {"KEY": Secret(HOSTS, VALUE)}, "isolate": False}, "isolate=False"),
        ({"network": ["GET a.example/../x"]}, "the path of"),
    ],
)
def test_invalid_policy_is_refused_without_quoting_value(arguments, message):
    with pytest.raises(InvalidPolicy, match=message) as exc_info:
        Policy(**arguments)
    assert VALUE not in str(exc_info.value)


def test_policy_with_secret_is_a_value_that_hides_it():
    policy = Policy(secrets={"KEY": Secret("api.example.com", f" {VALUE}\n")})
    assert repr(policy) == "Policy(secrets={'KEY': Secret(hosts=('api.example.com',), value='...')})"
    assert {policy} == {pickle.loads(pickle.dumps(policy)), Policy(secrets={"KEY": Secret(HOSTS, VALUE)})}
    assert policy != Policy(secrets={"KEY": Secret(HOSTS, "another value")})
    assert (Policy(secrets={}), repr(Policy())) == (Policy(), "Policy()")


def test_policy_file_has_three_forms(write_file):
    text = """
    [defaults]
    secrets = ["A@a.example", "A@GET b.example/v1/*"]
    [tools.search.secrets]
    B = ["b.example"]
    C = { hosts = ["c.example"], headers = ["X-Key"], query = ["key"] }
    """
    policy, policies = load_policies(write_file("policy.toml", text))
    assert policy.secrets == {"A": Secret(["a.example", "GET b.example/v1/*"])}
    assert policies["search"].secrets == {
        "B": Secret(["b.example"]),
        "C": Secret(["c.example"], None, ["x-key"], ["key"]),
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f'secrets.KEY = {{ hosts = ["a.example"], value = "{VALUE}" }}', "line 4: .*comes from the variable KEY"),
        ('secrets = ["KEY@a.example"]', "line 3: .*network=True"),
    ],
)
def test_policy_file_refuses_value_and_inherited_conflict(write_file, line, message):
    with pytest.raises(InvalidPolicy, match=message) as exc_info:
        load_policies(write_file("policy.toml", f"[defaults]\nnetwork = true\n[tools.search]\n{line}"))
    assert VALUE not in str(exc_info.value)
