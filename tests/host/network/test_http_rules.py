"""Method and path rules, and the ways around them."""

import contextlib
import posixpath
import ssl
from ipaddress import IPv4Address
from urllib.parse import unquote

import h11
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.interception import create_client_context
from toolrun.network.rejections import RejectionError
from toolrun.network.request_rules import CheckedRequest, check_request
from toolrun.network.rules import HostAllowlist, NetworkRule, parse_secret_host

RULES = ["GET localhost:{port}/repos/*", "POST localhost:{port}/repos/*/issues"]
PATH_FRAGMENTS = [*"/ / . .. a repos % %2e %2F %5c %25 2e ; * ? \\ %00 %ef%bc%8e é".split(), " "]  # noqa: SIM905
PATHS = st.lists(st.sampled_from(PATH_FRAGMENTS), max_size=8).map("".join)


def is_allowed(rule, path, method="GET"):
    return CheckedRequest(method, path.encode(), False, None).matches_rule(NetworkRule.from_string(rule))


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        ("", "/any/path", True),
        ("/a", "/a?query", True),
        ("/a", "/a/", False),
        ("/a", "/A", False),
        ("/a/*", "/a/b/c", True),
        ("/a/*", "/a", False),
        ("/a/*", "/ab", False),
        ("/a/*", "/a/caf%C3%A9%20100%25", True),
        ("/a/*/c", "/a/b/c", True),
        ("/a/*/c", "/a/b/b/c", False),
        ("/a/*/c", "/a/b%3F/c", False),
        ("/a/*.json", "/a/b.json", True),
        ("/a/*.json", "/a/b;.json", False),
        ("/@scope*", "/@scope%2fname", False),
        ("/@scope%2F*", "/@scope%2fname", True),
        ("/*", "/@scope%2fname", True),
    ],
)
def test_path_pattern(pattern, path, expected):
    assert is_allowed(f"GET a.test{pattern}", path) == expected


@pytest.mark.parametrize(
    "rule",
    [
        "get a.test/",
        "GTE a.test/",
        "TRACE a.test/",
        "GET /a",
        "GET https://a.test/",
        "GET a.test/a?b",
        "GET a.test/../a",
        "GET a.test/**",
        "GET a.test/a b",
        "GET POST a.test",
        "GET a.test\0.b.test/",
        "GET a.test/%zz",
    ],
)
def test_malformed_rule_is_rejected(rule):
    with pytest.raises(ValueError):
        NetworkRule.from_string(rule)


@pytest.mark.parametrize("host", ["*", "*:443", "GET */a", "*.com"])
def test_host_of_secret_cannot_be_chosen_by_tool(host):
    with pytest.raises(ValueError, match="a host of its choice"):
        parse_secret_host(host)


def test_every_request_of_connection_is_checked(harness):
    client = harness.connect_to_new_server(network=RULES, hosts=())
    request_lines = [b"GET /repos/a", b"DELETE /repos/a?token=1", b"HEAD /admin", b"POST /repos/a/issues"]
    responses = [client.fetch(request_line) for request_line in request_lines]
    assert [response.status for response in responses] == [200, 403, 403, 200] and len(harness.server.heads) == 2
    rule = f"DELETE localhost:{harness.server.port}/repos/a"
    assert harness.reports[0] == rule and f"--allow-net '{rule}'".encode() in responses[1].body


def test_pipelined_request_is_checked(harness):
    client = harness.connect_to_new_server(network=RULES, hosts=())
    template = b"GET %s HTTP/1.1\r\nHost: localhost\r\n%s\r\n"
    client.socket.sendall(template % (b"/repos/a", b"") + template % (b"/admin", b"Connection: close\r\n"))
    assert b"okHTTP/1.1 403 " in client.read_until_closed() and len(harness.server.heads) == 1


def test_ambiguous_request_is_refused(harness):
    harness.start_server()
    harness.start_proxy(RULES)
    paths = rb"../a %2e%2E/a .%2e/a %252e%252e/a ..;/a ./a /a ..%2fa a%2Fb ..\a %5c a%00 %c0%ae%c0%ae/a %u002e a;b a#b"
    requests = [(b"GET /repos/" + path,) for path in (*paths.split(), b"%ef%bc%8e%ef%bc%8e/a", b"..%20/a", b"\xff")]
    requests += [
        (line,)
        for line in (
            b"get /repos/a",
            b"GET *",
            b"GET https://other.test/repos/a",
            b"CONNECT other.test:443",
            b"POST /repos/a/issues?%5Fmethod=DELETE",
            b"POST /repos/a/issues?+_method=DELETE",
        )
    ]
    requests += [
        (b"POST /repos/a/issues", *headers)
        for headers in (
            [b"X-HTTP-Method-Override: DELETE"],
            [b"X_Method_Override: DELETE"],
            [b"X-Original-URL: /admin"],
            [b"X-Forwarded-Host: other.test"],
            [b'Forwarded: for=a;host="other.test"'],
            [b"Host: other.test"],
            [b"Host: localhost:1"],
            [b"Host: 127.0.0.1"],
            [b"Host: localhost", b"Host: other.test"],
            [b"Content-Length: 1", b"Content-Length: 2"],
            [b"Content-Length: 1", b"Transfer-Encoding: chunked"],
            [b"Transfer_Encoding: chunked"],
            [b"Transfer-Encoding : chunked"],
            [b"Upgrade: websocket", b"Connection: Upgrade"],
            [b"X-Large: " + b"a" * 70_000],
        )
    ]
    requests += [(b"GET /repos/a", b"Content-Length: 1"), (b"GET /repos/a", b"Transfer-Encoding: chunked")]
    for request in requests:
        client = harness.connect()
        with client.socket:
            response = client.fetch(*request)
        assert response.status >= 400 and response.body.startswith(b"toolrun: "), request
    assert not harness.server.heads and len(harness.reports) == len(requests)


@pytest.mark.parametrize("request_parts", [[b"TRACE /"], [b"trace /"], [b"POST /", b"X-HTTP-Method-Override: TRACE"]])
def test_trace_is_refused_without_rules(harness, request_parts):
    assert harness.connect_to_new_server().fetch(*request_parts).status == 403


def test_host_without_rules_receives_any_path(harness):
    assert harness.connect_to_new_server().fetch(b"GET /a%2Fb//c;d", b"X-HTTP-Method-Override: PATCH").status == 200


def test_tls_server_name_must_match_connect_target(harness):
    harness.start_server()
    harness.start_proxy()
    context = create_client_context()
    context.check_hostname = False
    with pytest.raises((ConnectionError, ssl.SSLError)):
        harness.connect(context=context, server_name="other.test").fetch()
    assert "TLS server name 'other.test' differs" in harness.reports[0] and not harness.server.heads


@pytest.mark.parametrize("other_grant", ["*", "*.test", "api.test", "api.test:{port}"])
def test_neither_grant_nor_secret_widens_rules(harness, other_grant):
    harness.start_server()
    harness.start_proxy(["GET api.test/repos/*", other_grant, "127.0.0.1:{port}"], ["api.test", "* api.test/admin"])
    client = harness.connect("api.test")
    assert [client.fetch(line).status for line in (b"GET /repos/a", b"GET /admin")] == [200, 403]


@pytest.mark.parametrize(
    ("network", "host"),
    [
        (["GET api.test/a", "127.0.0.1:{port}"], "127.0.0.1"),
        (["GET *.test/a", "127.0.0.1:{port}"], "127.0.0.1"),
        (["GET api.test:{port}/a", "localhost"], "localhost"),
        (["GET api.test/a", "127.0.0.1:{port}", "*.test"], "alias.test"),
        (["GET api.test:1/a", "127.0.0.1", "*"], "api.test"),
        (["GET api.test:1/a", "127.0.0.1"], "127.0.0.1"),
        (["GET 127.0.0.1:{port}/a", "alias.test"], "alias.test"),
    ],
)
def test_host_with_rules_is_unreachable_by_other_route(harness, network, host):
    harness.start_server()
    harness.start_proxy(network, hosts=())
    with pytest.raises(PermissionError):
        harness.open_tunnel(host)
    assert harness.reports[0].startswith(f"{host}:{harness.server.port}")


@pytest.mark.parametrize(("rule", "host"), [("GET api.test:1/a", "api.test"), ("GET api.test/a", "other.test")])
def test_named_host_and_port_stay_reachable_beside_rule(harness, rule, host):
    harness.start_server()
    harness.start_proxy([rule, host + ":{port}", "127.0.0.1:{port}"], hosts=())
    context = ssl.create_default_context(cafile=harness.certificate)
    assert harness.connect(host, context=context).fetch(b"DELETE /b").status == 200


def test_wildcard_does_not_match_addresses_beside_rules():
    address = IPv4Address("93.184.216.34")
    assert HostAllowlist(["*"]).is_host_allowed(address, 443)
    assert not HostAllowlist(["*", "GET a.test/"]).is_host_allowed(address, 443)
    assert not HostAllowlist([]).is_host_allowed("a.test", 443)


@given(PATHS)
def test_allowed_path_stays_under_prefix_however_it_is_decoded(suffix):
    if is_allowed("GET a.test/repos/*", f"/repos/{suffix}"):
        path = f"/repos/{suffix}".partition("?")[0]
        for _ in range(4):
            assert f"{posixpath.normpath(path.replace('\\', '/'))}/".startswith("/repos/")
            path = unquote(path)


@given(st.sampled_from(["GET", "POST", "BREW"]), PATHS)
def test_suggested_rule_allows_request(method, suffix):
    with contextlib.suppress(RejectionError):
        rule = CheckedRequest(method, f"/{suffix}".encode(), False, None).suggest_rule("a.test", 443)
        assert is_allowed(rule, f"/{suffix}", method)


@given(st.sampled_from(["", "GET ", "GET a.test", "* *"]), st.text(max_size=8) | PATHS)
def test_arbitrary_rule_raises_only_value_error(prefix, suffix):
    with contextlib.suppress(ValueError):
        assert NetworkRule.from_string(prefix + suffix).path_pattern.startswith("/")


@given(st.sampled_from([b"/", b"http://", b"https://a.test"]), *[st.text("a.tes:4@/[]#?", max_size=9)] * 2)
def test_accepted_request_names_only_host_of_connection(prefix, suffix, host_suffix):
    request = h11.Request(method="GET", target=prefix + suffix.encode(), headers=[("Host", f"a.test{host_suffix}")])
    with contextlib.suppress(RejectionError):
        assert check_request(request, ("a.test",), 4).target.startswith(b"/")
        assert host_suffix in ("", ".", ":4", ".:4")
