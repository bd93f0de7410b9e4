"""SSRF protection. All servers listen on loopback, and one loopback address is treated as public."""

from ipaddress import ip_address

import pytest

from support.loopback_registry import FakeRegistry
from support.package_samples import build_python_package, build_zip
from toolrun import SetupError
from toolrun.registry.source import RegistrySource
from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.packages import load_package_tool
from toolrun_runtimes.packages.http_client import SsrfGuard

PUBLIC_ADDRESS = "127.0.0.2"
BLOCKED_MESSAGE_PATTERN = "private address (127.0.0.1|::1)"


def is_simulated_public_address(address):
    return str(address) == PUBLIC_ADDRESS


@pytest.fixture
def public_registry(cache, monkeypatch):
    monkeypatch.setattr("toolrun_runtimes.packages.http_client.is_public_address", is_simulated_public_address)
    with FakeRegistry(PUBLIC_ADDRESS) as registry:
        yield registry


@pytest.fixture
def private_server(server):
    server.pages["/code.zip"] = (200, build_zip(build_python_package()))
    return server


@pytest.mark.parametrize(
    ("origin_addresses", "allows_private"),
    [([], False), (["8.8.8.8"], False), (["8.8.8.8", "10.0.0.1"], False), (["10.0.0.1", "::1"], True)],
)
def test_private_address_is_allowed_only_if_all_origin_addresses_are_private(origin_addresses, allows_private):
    ssrf_guard = SsrfGuard()
    ssrf_guard.origin_addresses = frozenset(map(ip_address, origin_addresses))
    assert ssrf_guard.is_address_allowed(ip_address("1.1.1.1"))
    for address in ("127.0.0.1", "192.168.1.1", "169.254.1.1", "fd00::1", "0.0.0.0"):
        assert ssrf_guard.is_address_allowed(ip_address(address)) == allows_private


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"])
@pytest.mark.parametrize("uses_redirect", [False, True])
def test_public_record_cannot_link_to_private_address(
    public_registry, private_server, monkeypatch, host, uses_redirect
):
    monkeypatch.setenv("no_proxy", "*")
    download_url = f"http://{host}:{private_server.server_port}/code.zip"
    public_registry.pages["/redirect"] = (302, "", {"Location": download_url})
    public_registry.add_package(
        build_python_package(),
        tool_source_code_link=f"{public_registry.url}/redirect" if uses_redirect else download_url,
    )
    with pytest.raises(SetupFailure, match=BLOCKED_MESSAGE_PATTERN):
        RegistrySource(public_registry.url).find_tool("echo").get_directory()
    assert not private_server.requests


def test_public_server_cannot_redirect_to_private_address(public_registry, private_server):
    public_registry.pages["/tools/echo"] = (302, "", {"Location": f"{private_server.url}/code.zip"})
    with pytest.raises(SetupError, match=BLOCKED_MESSAGE_PATTERN):
        RegistrySource(public_registry.url).find_tool("echo")
    with pytest.raises(SetupFailure, match=BLOCKED_MESSAGE_PATTERN):
        load_package_tool(f"{public_registry.url}/tools/echo", "local")
    assert not private_server.requests


def test_guard_applies_to_cached_record_during_outage(public_registry, registry, private_server):
    for fake_registry in (public_registry, registry):
        fake_registry.add_package(build_python_package(), tool_source_code_link=f"{private_server.url}/code.zip")
        RegistrySource(fake_registry.url).find_tool("echo")
        fake_registry.stop()
    with pytest.raises(SetupFailure, match=BLOCKED_MESSAGE_PATTERN):
        RegistrySource(public_registry.url).find_tool("echo").get_directory()
    assert (RegistrySource(registry.url).find_tool("echo").get_directory() / "code").is_dir()


def test_private_proxy_is_used_but_private_destination_is_blocked(public_registry, server, monkeypatch):
    public_registry.add_package(build_python_package(), tool_source_code_link=f"{server.url}/code.zip")
    server.pages["/tools/echo"] = (200, public_registry.records["echo"])
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(SetupFailure, match=BLOCKED_MESSAGE_PATTERN):
        RegistrySource(public_registry.url).find_tool("echo").get_directory()
    assert [request.path for request in server.requests] == [f"{public_registry.url}/tools/echo"]
