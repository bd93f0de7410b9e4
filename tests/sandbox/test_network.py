"""Network grants by host name. Every name resolves to a loopback server that the test starts."""

import shutil
import socket
import sys

import pytest

from support.servers import find_free_port, make_certificate, run_postgres, run_web_server
from support.snippets import HAS_BROKER, HAS_NAMESPACES
from toolrun import ToolError

GRANTED_HOST = "api.example.test"
# Each snippet stores the server's JSON response in `result`.
PROXY_AWARE_CLIENTS = {
    "urllib": "import json, urllib.request; result = json.load(urllib.request.urlopen(url))",
    "requests": "import requests; result = requests.get(url).json()",
    "httpx": "import httpx; result = httpx.get(url).json()",
    "openai": "import openai; result = openai.OpenAI(base_url=url, api_key='k', max_retries=0).models.list().to_dict()",
    "curl": "import json; result = json.loads(subprocess.check_output(['curl', '-fsS', url]))",
}
DIRECT_CLIENTS = {
    "aiohttp": """
        import aiohttp, asyncio
        async def main():
            async with aiohttp.ClientSession() as session, session.get(url) as response:
                return await response.json()
        result = asyncio.run(main())
    """,
    "http.client": """
        import http.client, json
        connection_class = http.client.HTTPSConnection if url.startswith("https") else http.client.HTTPConnection
        connection = connection_class(url.split("/")[2], timeout=10)
        connection.request("GET", "/")
        result = json.load(connection.getresponse())
    """,
    "curl --noproxy": PROXY_AWARE_CLIENTS["curl"].replace("'-fsS'", "'-fsS', '--noproxy', '*'"),
}
requires_broker = pytest.mark.skipif(
    not HAS_BROKER, reason="without the broker, only clients that use the proxy variables can connect"
)


@pytest.fixture(autouse=True)
def resolved_hosts(monkeypatch):
    """The names that the host process looks up. Only the test's names resolve, so all traffic stays on loopback."""
    hosts, original_getaddrinfo = [], socket.getaddrinfo

    def resolve_to_loopback(host, *args, **kwargs):
        hosts.append(host)
        if host not in (GRANTED_HOST, "other.example.test", "localhost", "127.0.0.1"):
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return original_getaddrinfo("127.0.0.1", *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_to_loopback)
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    return hosts


@pytest.fixture
def server():
    with run_web_server() as server:
        yield server


def test_unmodified_clients_connect_only_to_granted_hosts(create_sandbox, server, tmp_path, resolved_hosts):
    certificate = make_certificate(tmp_path / "server.pem", GRANTED_HOST)
    ca_env = dict.fromkeys(["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"], str(certificate))
    runner = create_sandbox(venv=sys.prefix, network=[GRANTED_HOST, "127.0.0.1"], read=[certificate], env=ca_env)
    with run_web_server(certificate) as tls_server:
        for client, source in (PROXY_AWARE_CLIENTS | DIRECT_CLIENTS).items():
            if "curl" in client and not shutil.which("curl"):
                continue
            for scheme, port in (("http", server.port), ("https", tls_server.port)):
                if HAS_BROKER or client in PROXY_AWARE_CLIENTS:
                    result = runner.call(source, url=f"{scheme}://{GRANTED_HOST}:{port}/")
                    assert (client, result.value["host"], result.denied) == (client, f"{GRANTED_HOST}:{port}", ())
                request_count = len(server.received_requests + tls_server.received_requests)
                with pytest.raises(ToolError) as exc_info:
                    runner(source, url=f"{scheme}://other.example.test:{port}/")
                assert len(server.received_requests + tls_server.received_requests) == request_count
                if HAS_BROKER or client in PROXY_AWARE_CLIENTS:
                    assert "`--allow-net other.example.test`" in str(exc_info.value), client
    assert "other.example.test" not in resolved_hosts


@requires_broker
def test_socket_connect_returns_the_result_of_the_upstream_connection(create_sandbox, server):
    closed_port = find_free_port()
    runner = create_sandbox(network=[f"{GRANTED_HOST}:{server.port}", f"{GRANTED_HOST}:{closed_port}", "localhost"])
    source = """
    client = socket.socket()
    client.settimeout(socket_timeout)
    result = errno.errorcode.get(client.connect_ex((host, port)), "ok")
    """
    for socket_timeout in (None, 5):
        assert runner(source, host=GRANTED_HOST, port=server.port, socket_timeout=socket_timeout) == "ok"
        assert runner(source, host="localhost", port=server.port, socket_timeout=socket_timeout) == "ok"
        assert runner(source, host=GRANTED_HOST, port=closed_port, socket_timeout=socket_timeout) == "ECONNREFUSED"
        assert runner(source, host=GRANTED_HOST, port=closed_port + 1, socket_timeout=socket_timeout) == "EACCES"


@requires_broker
def test_native_client_connects_to_postgres(create_sandbox):
    source = """
    import psycopg
    from psycopg import pq
    with psycopg.connect(conninfo) as connection:
        result = [connection.execute("select 6 * 7").fetchone()[0]]
    # Call libpq directly, so that native code also resolves the name.
    result += [pq.__impl__, pq.PGconn.connect(conninfo.encode()).status]
    """
    with run_postgres() as port:
        conninfo = f"host={GRANTED_HOST} port={port} user=tool dbname=postgres"
        runner = create_sandbox(venv=sys.prefix, network=[f"{GRANTED_HOST}:{port}", f"127.0.0.1:{port}"])
        assert runner(source, conninfo=conninfo) == [42, "binary", 0]
        with pytest.raises(ToolError, match=f"--allow-net 127.0.0.1:{port}"):
            create_sandbox(venv=sys.prefix, network=[GRANTED_HOST])(source, conninfo=conninfo)


@pytest.mark.parametrize("grant", ["*", "*.example.test", GRANTED_HOST])
@pytest.mark.parametrize("host", [GRANTED_HOST, "127.0.0.1", "localhost"])
def test_loopback_requires_an_explicit_grant(create_sandbox, server, grant, host):
    with pytest.raises(ToolError, match=f"--allow-net (127.0.0.1|localhost):{server.port}"):
        create_sandbox(network=[grant])(PROXY_AWARE_CLIENTS["urllib"], url=f"http://{host}:{server.port}/")
    assert not server.received_requests


def test_keep_alive_connection_is_not_reused_for_another_destination(create_sandbox, server):
    source = """
    import requests
    with requests.Session() as session:
        result = [session.get(url).headers["Connection"] for url in urls]
    """
    with run_web_server() as other_server:
        urls = [f"http://{GRANTED_HOST}:{target.port}/" for target in (server, other_server, server)]
        assert create_sandbox(venv=sys.prefix, network=[GRANTED_HOST, "127.0.0.1"])(source, urls=urls) == ["close"] * 3
    assert (len(server.received_requests), len(other_server.received_requests)) == (2, 1)


@pytest.mark.skipif(not HAS_NAMESPACES, reason="a tool can listen only in a network namespace")
def test_loopback_port_without_a_listener_raises_connection_refused(create_sandbox):
    with pytest.raises(ToolError, match="ConnectionRefusedError"):
        create_sandbox()("socket.create_connection(('127.0.0.1', port))", port=find_free_port())


def test_redirect_cannot_reach_a_destination_without_a_grant(create_sandbox, server):
    with (
        run_web_server() as denied_server,
        pytest.raises(ToolError, match=f"--allow-net 127.0.0.1:{denied_server.port}"),
    ):
        runner = create_sandbox(network=["*", f"127.0.0.1:{server.port}"])
        runner(
            PROXY_AWARE_CLIENTS["urllib"],
            url=f"http://{GRANTED_HOST}:{server.port}/to/{GRANTED_HOST}:{denied_server.port}",
        )
    assert server.received_requests and not denied_server.received_requests


def test_upstream_proxy_is_used_without_exposing_its_password(create_sandbox, server, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://user:p%40ss@127.0.0.1:{server.port}")
    runner = create_sandbox(network=["outside.example.test"])
    assert runner(PROXY_AWARE_CLIENTS["urllib"], url="http://outside.example.test/a")["host"] == "outside.example.test"
    (method, target, headers), (_, path, _) = server.received_requests
    assert (method, target, path) == ("CONNECT", "outside.example.test:80", "/a")
    assert headers["Proxy-Authorization"] == "Basic dXNlcjpwQHNz"
    assert "ss@" not in runner("result = str(os.environ)")


@requires_broker
def test_connection_count_is_limited_per_worker(create_sandbox):
    source = """
    connections = []
    try:
        for _ in range(300):
            connections.append(socket.create_connection(("127.0.0.1", port)))
    except OSError as error:
        result = len(connections), errno.errorcode[error.errno]
    """
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        port = listener.getsockname()[1]
        assert create_sandbox(network=[f"127.0.0.1:{port}"])(source, port=port) == [128, "EMFILE"]


@pytest.mark.skipif(not HAS_NAMESPACES, reason="a tool can listen only in a network namespace")
@pytest.mark.parametrize("network", [False, [GRANTED_HOST]])
def test_tool_can_connect_to_its_own_listener(create_sandbox, network):
    source = """
    listener = socket.create_server(("127.0.0.1", 0))
    socket.create_connection(("127.0.0.1", listener.getsockname()[1])).send(b"hi")
    result = listener.accept()[0].recv(2)
    """
    result = create_sandbox(network=network).call(source)
    assert (result.value, result.denied) == (b"hi", ())
