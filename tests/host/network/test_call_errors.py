"""What a call reports when the proxy refuses a request of a real worker, by both routes to the proxy."""

import shutil
import subprocess
import sys

import pytest

from support.interception import VALUE
from toolrun import Secret, ToolError

TOOLS_SOURCE = """
    import http.client, os, ssl
    from urllib.request import urlopen

    def fetch(url: str):
        return urlopen(url).read().decode()

    def connect(host: str, port: int, uses_tunnel: bool = False, mode: str = "default"):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if mode == "own bundle" else ssl.create_default_context()
        address = (os.environ["https_proxy"].removeprefix("http://"),) if uses_tunnel else (host, port)
        connection = http.client.HTTPSConnection(*address, context=context)
        if uses_tunnel:
            connection.set_tunnel(host, port)
        connection.connect()
        if mode == "pinning":
            connection.close()
            raise ValueError("unexpected fingerprint")
        connection.request("GET", "/", headers={"Authorization": os.environ["API_KEY"]})
        return connection.getresponse().read().decode()

    def handle_tls_error(port: int):
        try:
            connect("localhost", port, mode="own bundle")
        except ssl.SSLError:
            return "handled"
"""


def test_secret_is_substituted_on_both_routes_and_failures_are_explained(harness, create_executor):
    port = harness.start_server().port
    secret = Secret(hosts=["api.test", f"localhost:{port}"], value=VALUE.decode())
    executor = create_executor(TOOLS_SOURCE, secrets={"API_KEY": secret})
    for host in ("api.test", "localhost"):
        for uses_tunnel in (False, True):
            assert executor.run("connect", {"host": host, "port": port, "uses_tunnel": uses_tunnel}) == "ok"
    assert [VALUE in head for head in harness.server.heads] == [True] * 4
    for mode in ("own bundle", "pinning"):
        with pytest.raises(ToolError, match="must trust the CA bundle") as error:
            executor.run("connect", {"host": "api.test", "port": port, "mode": mode})
        assert [(denial.target, denial.grant) for denial in error.value.denied] == [(f"api.test:{port}", "")]


def test_handled_tls_error_is_in_the_result_and_not_in_the_log(harness, create_executor, caplog):
    port = harness.start_server().port
    executor = create_executor(TOOLS_SOURCE, network=[f"GET localhost:{port}"])
    for _ in range(40):
        (denial,) = executor.call("handle_tls_error", {"port": port}).denied
        assert "must trust the CA bundle" in denial.reason
    assert "must trust the CA bundle" not in caplog.text


def test_denial_names_rule_that_allows_request(harness, create_executor):
    endpoint = f"localhost:{harness.start_server().port}"
    arguments, rule = {"url": f"https://{endpoint}/b?c"}, f"GET {endpoint}/b"
    with pytest.raises(ToolError, match="403") as error:
        create_executor(TOOLS_SOURCE, network=[f"GET {endpoint}/a"]).run("fetch", arguments)
    assert [denial.grant for denial in error.value.denied] == [rule] and rule in str(error.value)
    argv = [sys.executable, "-m", "toolrun", "fetch", f"url={arguments['url']}", "--allow-net", f"GET {endpoint}/a"]
    assert f"--allow-net '{rule}'" in subprocess.run(argv, capture_output=True, text=True).stderr
    assert "ok" in subprocess.run([*argv, "--allow-net", rule], capture_output=True, text=True).stdout


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_silent_command_that_pins_certificate_is_explained(harness, create_executor):
    endpoint = f"localhost:{harness.start_server().port}"
    argv = ["curl", "-s", "--pinnedpubkey", f"sha256//{'A' * 43}=", f"https://{endpoint}/"]
    result = create_executor("", network=[f"GET {endpoint}"]).run_command(argv)
    assert result.exit_code and "must not pin a certificate" in result.denied[0].reason


def test_grant_without_rules_imports_no_interception():
    source = (
        "import sys; from toolrun.network.proxy import EgressProxy; EgressProxy(['a.test'], print);"
        "assert not {'h11', 'cryptography'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", source], check=True)
