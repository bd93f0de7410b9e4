"""Host patterns and address rules. No test opens a connection."""

import contextlib
from ipaddress import IPv4Address, ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolrun import InvalidPolicy, Policy
from toolrun.network.rules import HostAllowlist, parse_host
from toolrun_runtimes.ip_addresses import is_public_address


@pytest.mark.parametrize(
    ("pattern", "host", "port", "is_allowed"),
    [
        ("api.example.com", "API.Example.com.", 8443, True),
        ("api.example.com", "api.example.com.evil.test", 443, False),
        ("api.example.com", "xapi.example.com", 443, False),
        ("api.example.com:443", "api.example.com", 80, False),
        ("*.example.org:443", "a.b.example.org", 443, True),
        ("*.example.org", "example.org", 443, False),
        ("*.example.org", "badexample.org", 443, False),
        ("bücher.example", "xn--bcher-kva.example", 443, True),
        ("*", "anything.example", 1, True),
        ("*:443", "anything.example", 22, False),
        ("*", "10.0.0.5", 80, False),
        ("10.0.0.5:5432", "::ffff:10.0.0.5", 5432, True),
        ("localhost:80", "::1", 80, True),
        ("localhost", "127.0.0.2", 80, False),
        ("[fd00::1]:80", "fd00::1", 80, True),
    ],
)
def test_patterns_match_whole_labels_and_port(pattern, host, port, is_allowed):
    assert HostAllowlist([pattern]).is_host_allowed(parse_host(host), port) == is_allowed


@pytest.mark.parametrize(
    "address",
    """0.0.0.0 127.0.0.1 10.1.2.3 172.16.0.1 192.168.0.1 169.254.1.1 100.64.0.1 198.18.0.1 192.0.0.8 224.0.0.1
    255.255.255.255 :: ::1 fe80::1 fd00::1 ff02::1
    ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 2002:a00:1:: 2001::1""".split(),  # noqa: SIM905
)
def test_hostname_cannot_resolve_to_special_address_without_grant(address):
    assert not HostAllowlist(["*", "name.example"]).is_resolved_address_allowed(parse_host(address), 443)
    assert HostAllowlist([address]).is_resolved_address_allowed(parse_host(address), 443)


def test_global_addresses_are_public():
    assert all(is_public_address(ip_address(address)) for address in ("93.184.216.34", "2606:2800:220:1::1"))


@pytest.mark.parametrize(
    "pattern",
    [
        "https://a.example",
        "a.example/path",
        "a.example:0",
        "a.example:99999",
        "a b",
        "a.*.example",
        "*example.com",
        "*.1.2.3.4",
        "2130706433",
        "0x7f.1",
        "10.0.0.0/8",
        "a..b",
        "u@a.example",
        "a\n.b",
        "fe80::1%eth0",
    ],
)
def test_malformed_pattern_is_rejected(pattern):
    with pytest.raises(InvalidPolicy, match="`network` must be"):
        Policy(network=[pattern])


LABELS = st.lists(st.sampled_from(["a", "b", "ab", "a-b"]), min_size=1, max_size=4)


@given(LABELS, LABELS, st.booleans())
def test_hostname_matches_if_and_only_if_labels_match(granted_labels, requested_labels, is_wildcard):
    expected = (
        len(requested_labels) > len(granted_labels) and requested_labels[-len(granted_labels) :] == granted_labels
        if is_wildcard
        else requested_labels == granted_labels
    )
    assert (
        HostAllowlist(["*." * is_wildcard + ".".join(granted_labels)]).is_host_allowed(
            parse_host(".".join(requested_labels)), 443
        )
        == expected
    )


@given(st.text("a1*.:[]%-é ", max_size=12))
def test_arbitrary_pattern_never_allows_unlisted_private_address(pattern):
    with contextlib.suppress(InvalidPolicy):
        allowlist = HostAllowlist(Policy(network=[pattern]).get_host_patterns())
        assert not allowlist.is_resolved_address_allowed(IPv4Address("10.0.0.5"), 1)
