"""A tool can use a secret but cannot read it. `tests/host/network/test_secret_clients.py` has more clients."""

import pytest

from support.api_server import API_HOST, API_KEY, run_api_server
from support.snippets import HAS_BROKER, HAS_NAMESPACES
from toolrun import Secret


@pytest.mark.skipif(not (HAS_BROKER or HAS_NAMESPACES), reason="the egress proxy is unavailable")
def test_server_receives_the_value_and_tool_has_a_placeholder(create_sandbox, tmp_path, monkeypatch):
    source = """
    from urllib.request import Request, urlopen
    key = os.environ["API_KEY"]
    result = urlopen(Request(url, headers={"Authorization": f"Bearer {key}"})).read(), str(os.environ)
    """
    with run_api_server(tmp_path, monkeypatch) as server:
        runner = create_sandbox(network=[server.address], secrets={"API_KEY": Secret([API_HOST], API_KEY)})
        body, environment = runner(source, url=server.url)
    assert (body, API_KEY in environment) == (b"authorized", False)
