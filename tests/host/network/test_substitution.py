"""Where the proxy replaces a placeholder with the value of a secret, as loopback servers observe it."""

import base64
import socket
import ssl
from ipaddress import ip_address

import pytest
from rich.pretty import pretty_repr

from support.interception import PLACEHOLDER, VALUE, Client, read_head
from support.servers import make_certificate
from toolrun.network import connector
from toolrun.network.worker_secret import WorkerSecret

AUTHORIZATION = b"Authorization: Bearer " + PLACEHOLDER


def test_value_is_only_in_named_headers(harness):
    bodies = []

    def send_response(connection, reader, head):
        bodies.append(reader.read(len(PLACEHOLDER)))
        connection.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")

    client = harness.connect_to_new_server(send_response)
    length_header = b"Content-Length: %d" % len(PLACEHOLDER)
    client.send_head(
        b"POST /%s?key=%s" % (PLACEHOLDER, PLACEHOLDER), AUTHORIZATION, b"User-Agent: " + PLACEHOLDER, length_header
    )
    client.socket.sendall(PLACEHOLDER)
    assert client.receive_head().status == 204
    [head] = harness.server.heads
    assert b"Authorization: Bearer " + VALUE in head and head.count(VALUE) == 1 and head.count(PLACEHOLDER) == 3
    assert bodies == [PLACEHOLDER]
    assert "not in one of the secret's `headers`" in harness.proxy.interceptor.collect_diagnostics(0)[0]


@pytest.mark.parametrize("template", [b"user:%s", b"%s:"])
def test_basic_credentials_are_decoded(harness, template):
    client = harness.connect_to_new_server()
    client.fetch(b"GET /", b"authorization: basic " + base64.b64encode(template % PLACEHOLDER))
    assert b"Basic " + base64.b64encode(template % VALUE) in harness.server.heads[0]


def test_named_query_parameter_gets_encoded_value(harness):
    client = harness.connect_to_new_server(query=("key",), value="a&b=c/d+e")
    client.fetch(b"GET /?q=%s&key=%s&key=;q=%s" % ((PLACEHOLDER,) * 3))
    assert harness.server.heads[0].split()[1] == b"/?q=%s&key=a%%26b%%3Dc%%2Fd%%2Be&key=;q=%s" % ((PLACEHOLDER,) * 2)


def test_placeholder_is_bound_to_its_own_hosts(harness):
    server = harness.start_server()
    other_secret = WorkerSecret(
        name="OTHER", placeholder="x" * 24, value="y" * 24, hosts=("other.test",), headers=("authorization",)
    )
    harness.start_proxy(["127.0.0.1:{port}"], ["api.test"], [other_secret])
    for host in ("other.test", "api.test"):
        harness.connect(host).fetch(b"GET /", AUTHORIZATION)
    assert [VALUE in head for head in server.heads] == [False, True]


def test_rules_of_secret_limit_substitution_on_granted_host(harness):
    client = harness.connect_to_new_server(network=["localhost:{port}"], hosts=["GET localhost:{port}/v1/*"])
    for request_line in (b"GET /v1/a", b"GET /keys", b"DELETE /v1/a", b"GET /v1/../keys"):
        assert client.fetch(request_line, AUTHORIZATION).status == 200
    assert [VALUE in head for head in harness.server.heads] == [True, False, False, False]


def test_rules_of_secret_grant_only_their_requests(harness):
    client = harness.connect_to_new_server(hosts=["GET localhost:{port}/v1/*"])
    assert client.fetch(b"GET /v1/a").status == 200
    response = client.fetch(b"POST /keys")
    assert response.status == 403
    assert b"--allow-secret 'API_KEY@POST localhost:%d/keys'" % harness.server.port in response.body


def test_redirect_is_returned_to_tool(harness):
    client = harness.connect_to_new_server(b"HTTP/1.1 302 Found\r\nLocation: /next\r\nContent-Length: 0\r\n\r\n")
    assert client.fetch(b"GET /", AUTHORIZATION).status == 302 and len(harness.server.heads) == 1


@pytest.mark.parametrize(("host", "has_value"), [("localhost", True), ("127.0.0.1", True), ("api.test", False)])
def test_plain_http_gets_value_only_on_named_loopback_address(harness, host, has_value):
    server = harness.start_server(uses_tls=False)
    harness.start_proxy(["127.0.0.1:{port}"], [host + ":{port}"])
    harness.open_tunnel(host).fetch(b"GET /", AUTHORIZATION)
    with socket.create_connection(harness.proxy_address) as connection:
        client = Client(connection, f"{host}:{server.port}")
        assert client.fetch(b"GET http://%s/" % client.authority, AUTHORIZATION).body == b"ok"
    assert [VALUE in head for head in server.heads] == [has_value] * 2


@pytest.mark.parametrize("is_trusted", [False, True], ids=["unknown CA", "another name"])
def test_unverified_server_receives_no_request(harness, tmp_path, monkeypatch, is_trusted):
    certificate = make_certificate(tmp_path / "other.pem", "other.test" if is_trusted else "localhost")
    if is_trusted:
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    server = harness.start_server(certificate=certificate)
    harness.start_proxy()
    response = harness.connect().fetch(b"GET /", AUTHORIZATION)
    assert response.status == 502 and b"certificate failed verification" in response.body
    assert not server.heads and "SSL_CERT_FILE" in harness.reports[0]


def test_other_hosts_stay_end_to_end(harness):
    other_server = harness.start_server()
    harness.start_server()
    harness.start_proxy([f"localhost:{other_server.port}"])
    context = ssl.create_default_context(cafile=harness.certificate)
    harness.connect(port=other_server.port, context=context).fetch(b"GET /", AUTHORIZATION)
    assert PLACEHOLDER in other_server.heads[0]


def test_interception_works_through_upstream_proxy(harness, monkeypatch):
    def serve_tunnel(connection, reader, head):
        connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(harness.certificate, harness.certificate.with_suffix(".key"))
        with context.wrap_socket(connection.dup(), server_side=True) as stream, stream.makefile("rb") as tunnel_reader:
            upstream_proxy.heads.append(read_head(tunnel_reader))
            stream.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")
        return True

    async def resolve_only_proxy(self, host, port):
        if host != "127.0.0.1":
            raise socket.gaierror
        return [ip_address(host)]

    upstream_proxy = harness.start_server(serve_tunnel, uses_tls=False)
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{upstream_proxy.port}")
    monkeypatch.setattr(connector.Connector, "_resolve_host", resolve_only_proxy)
    harness.start_proxy(hosts=["api.test"])
    assert harness.connect("api.test", 443).fetch(b"GET /", AUTHORIZATION).status == 204
    connect_head, request_head = upstream_proxy.heads
    assert connect_head.startswith(b"CONNECT api.test:443") and VALUE not in connect_head and VALUE in request_head


def test_invalid_value_is_not_quoted(harness):
    client = harness.connect_to_new_server(value=f"{VALUE.decode()}\r\nX: y")
    response = client.fetch(b"GET /", AUTHORIZATION)
    assert response.status == 400 and VALUE not in response.body + repr(harness.reports).encode()


def test_repr_omits_value():
    secret = WorkerSecret(name="KEY", placeholder="p", value=VALUE.decode(), hosts=("a.test",), headers=())
    assert VALUE.decode() not in f"{secret} {secret!r} {pretty_repr(secret)}"
