"""An intercepted connection behaves like a direct one, fails closed, and uses bounded resources."""

import http.client
import select
import socket
import ssl
import threading

import psutil
import pytest

from support.interception import (
    OK_RESPONSE,
    PLACEHOLDER,
    TIMEOUT_SECONDS,
    VALUE,
    create_client_context,
    encode_chunk,
    read_head,
)
from support.waiting import wait_until
from toolrun.network import certificates, interception, proxy


def test_connection_is_kept_and_ends_with_server_connection(harness):
    def send_response(connection, reader, head):
        connection.sendall(OK_RESPONSE.removesuffix(b"ok") if head.startswith(b"HEAD") else OK_RESPONSE)
        return b"/last" in head

    client = harness.connect_to_new_server(send_response)
    responses = [client.fetch(line) for line in (b"GET /", b"HEAD /", b"GET /last")]
    assert [(item.body, item.getheader("Content-Length")) for item in responses] == [
        (b"ok", "2"),
        (b"", "2"),
        (b"ok", "2"),
    ]
    assert client.read_until_closed() == b"" and not harness.reports


def test_chunked_upload_after_100_continue(harness):
    uploads = []

    def send_response(connection, reader, head):
        connection.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        uploads.append(read_head(reader))
        connection.sendall(OK_RESPONSE)

    client = harness.connect_to_new_server(send_response)
    client.send_head(b"PUT /", b"Expect: 100-continue", b"Transfer-Encoding: chunked")
    assert client.socket.recv(100).startswith(b"HTTP/1.1 100 ")
    client.socket.sendall(encode_chunk(b"abc") + b"0\r\nX-Sum: 1\r\nX-HTTP-Method: DELETE\r\n\r\n")
    assert client.receive_head().read() == b"ok" and uploads == [b"3\r\nabc\r\n0\r\nx-sum: 1\r\n"]


def test_early_response_survives_rest_of_upload(harness):
    def reject_upload(connection, reader, head):
        connection.sendall(b"HTTP/1.1 413 Too Large\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")
        return True

    client = harness.connect_to_new_server(reject_upload)
    client.send_head(b"PUT /", b"Content-Length: %d" % 2**23)
    client.socket.sendall(bytes(2**23))
    assert client.receive_head().status == 413


def test_response_streams_during_upload(harness):
    def echo_body(connection, reader, head):
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\n")
        for _ in range(2):
            connection.sendall(reader.read(2))

    client = harness.connect_to_new_server(echo_body)
    for _ in range(2):
        client.send_head(b"POST /", b"Content-Length: 4")
        response = client.receive_head()
        for data in (b"1\n", b"2\n"):
            client.socket.sendall(data)
            assert response.read(2) == data


@pytest.mark.parametrize("version", [b"1.0", b"1.1"])
def test_close_delimited_body(harness, version):
    client = harness.connect_to_new_server(
        lambda connection, *_: not connection.sendall(b"HTTP/%s 200 OK\r\n\r\n%s" % (version, VALUE))
    )
    response = client.fetch()
    assert response.body == PLACEHOLDER and response.will_close


def test_http_1_0_client_without_host(harness):
    client = harness.connect_to_new_server(
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\nA: b\r\n\r\n"
    )
    client.socket.sendall(b"GET / HTTP/1.0\r\n\r\n")
    assert client.read_until_closed().endswith(b"\r\n\r\nok")


def test_truncated_response_stays_truncated(harness):
    client = harness.connect_to_new_server(
        lambda connection, *_: not connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\na" + VALUE[:-1])
    )
    with pytest.raises(http.client.IncompleteRead) as error:
        client.fetch()
    assert error.value.partial == b"a"


@pytest.mark.parametrize("uses_tls", [False, True])
def test_half_close_reaches_server_and_response_follows(harness, uses_tls):
    def respond_after_half_close(connection, reader, head):
        # The TCP stream is watched directly, because OpenSSL cannot write after it has read its end.
        poller = select.poll()
        poller.register(connection, select.POLLRDHUP)
        if poller.poll(TIMEOUT_SECONDS * 1000):
            connection.sendall(OK_RESPONSE)

    harness.start_server(respond_after_half_close, uses_tls)
    harness.start_proxy()
    client = harness.connect() if uses_tls else harness.open_tunnel()
    client.send_head()
    socket.socket.shutdown(client.socket, socket.SHUT_WR)
    assert client.read_until_closed() == OK_RESPONSE


def test_optional_upgrade_to_http2_is_removed(harness):
    client = harness.connect_to_new_server()
    for _ in range(2):
        assert client.fetch(b"GET /", b"Connection: Upgrade, Host", b"Upgrade: h2c").body == b"ok"
    assert b"Upgrade" not in harness.server.heads[0]


def test_client_that_requires_http2_is_reported(harness):
    harness.start_server()
    harness.start_proxy()
    context = create_client_context()
    context.set_alpn_protocols(["h2"])
    harness.connect(context=context).socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
    wait_until(lambda: harness.reports)
    assert "requires HTTP/2" in harness.reports[0] and not harness.server.heads


@pytest.mark.parametrize("data", [b"SSH-2.0-client\r\n", b"\0\0\0\x08\x04\xd2\x16\x2f", b"GET key\r\n"])
def test_other_protocol_is_refused(harness, data):
    server = harness.start_server(uses_tls=False)
    harness.start_proxy()
    client = harness.open_tunnel()
    client.socket.sendall(data)
    assert b"did not send HTTP/1.1" in client.read_until_closed() and not server.heads


def test_protocol_in_which_server_sends_first_is_refused(harness):
    harness.start_server()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        harness.start_proxy(hosts=["localhost"])
        client = harness.open_tunnel(port=listener.getsockname()[1])
        with listener.accept()[0] as connection, pytest.raises(ConnectionResetError):
            connection.sendall(b"220 ready\r\n")
            client.socket.recv(100)
    assert "did not send HTTP/1.1" in harness.reports[0]


@pytest.mark.parametrize("data", [b"", b"\x16\x03\x01"])
def test_stalled_handshake_times_out(harness, monkeypatch, data):
    monkeypatch.setattr(interception, "HANDSHAKE_TIMEOUT_SECONDS", 0.2)
    server = harness.start_server()
    harness.start_proxy()
    with pytest.raises(ConnectionError):
        client = harness.open_tunnel()
        client.socket.sendall(data)
        client.socket.recv(100)
    server.closed_connections.get(timeout=TIMEOUT_SECONDS)


def test_endless_head_is_refused_in_both_directions(harness):
    client = harness.connect_to_new_server(b"HTTP/1.1 200 OK\r\nX: " + b"a" * 2**20)
    assert client.fetch().status == 502
    client = harness.connect()
    client.socket.sendall(b"GET / HTTP/1.1\r\nX: " + b"a" * 2**20)
    assert client.receive_head().status == 431


def test_slow_reader_stops_server(harness):
    body_length, sent_lengths, has_stopped = 2**27, [], threading.Event()

    def send_until_blocked(connection, reader, head):
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % body_length)
        while sum(sent_lengths) < body_length and select.select([], [connection], [], 0.3)[1]:
            sent_lengths.append(connection.send(bytes(2**14)))
        has_stopped.set()

    harness.connect_to_new_server(send_until_blocked).send_head()
    assert has_stopped.wait(TIMEOUT_SECONDS) and sum(sent_lengths) < body_length / 2


def test_tunnels_are_limited_and_release_descriptors(harness, monkeypatch):
    monkeypatch.setattr(proxy, "MAX_CONNECTIONS_PER_WORKER", 8)
    harness.start_server()
    harness.start_proxy()
    descriptor_count = psutil.Process().num_fds()
    clients = [harness.connect() for _ in range(8)]
    with pytest.raises((PermissionError, ConnectionError)):
        harness.open_tunnel()
    for client in clients[::2]:
        assert client.fetch().body == b"ok"
    for client in clients:
        client.socket.close()
    # The harness still holds the socket that the proxy rejected.
    wait_until(lambda: psutil.Process().num_fds() <= descriptor_count + 1)


def test_certificates_of_many_hosts_are_evicted():
    for index in range(140):
        certificates.get_server_context(f"{'a' * 60}.host{index}.test")
    assert certificates.get_server_context.cache_info().currsize < 140


def test_rejected_certificate_is_diagnosed(harness):
    harness.start_server()
    harness.start_proxy()
    with pytest.raises(ssl.SSLCertVerificationError):
        harness.connect(context=ssl.create_default_context(cafile=harness.certificate))
    wait_until(lambda: harness.reports)
    assert "must trust the CA bundle" in harness.proxy.interceptor.collect_diagnostics(0)[0]
