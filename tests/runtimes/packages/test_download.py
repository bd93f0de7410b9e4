"""Downloading and caching of package archives."""

import base64
import hashlib
import logging
import time

import pytest

from support.loopback_registry import LoopbackServer
from support.package_samples import build_python_package, build_zip
from toolrun_runtimes import build_cache
from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.packages import download, load_package_tool

ARCHIVE = build_zip(build_python_package("first"))
DIGEST = hashlib.sha256(ARCHIVE).hexdigest()


def load_tool_name(url):
    return load_package_tool(url, "local").name


def send_partial_body_and_stall(request):
    request.send_reply(200, ARCHIVE[:50], {"Content-Length": len(ARCHIVE)})
    request.server.stopped.wait(10)


def send_body_slowly(request):
    request.send_reply(200, b"", {"Content-Length": 1000})
    while not request.server.stopped.is_set():
        request.wfile.write(b"x")
        time.sleep(0.02)


def test_pinned_url_is_downloaded_once(server):
    server.pages["/my é.zip"] = (200, ARCHIVE)
    assert [load_tool_name(f"{server.url}/my é.zip#sha256={DIGEST.upper()}") for _ in range(2)] == ["first"] * 2
    assert len(server.requests) == 1


def test_unpinned_url_is_downloaded_again_only_when_modified(server):
    def handle_conditional_request(request):
        return (304, b"") if request.headers["If-None-Match"] == '"1"' else (200, ARCHIVE, {"ETag": '"1"'})

    server.pages["/a.zip"] = handle_conditional_request
    assert load_tool_name(f"{server.url}/a.zip") == load_tool_name(f"{server.url}/a.zip") == "first"
    assert server.requests[1].headers["If-None-Match"] == '"1"'
    server.pages["/a.zip"] = (200, build_zip(build_python_package("second")))
    assert load_tool_name(f"{server.url}/a.zip") == "second"


def test_outage_uses_cached_copy_and_logs_warning(server, caplog):
    server.pages["/a.zip"] = (200, ARCHIVE)
    load_tool_name(f"{server.url}/a.zip")
    server.stop()
    assert load_tool_name(f"{server.url}/a.zip") == "first"
    assert "Using the cached copy" in caplog.text


@pytest.mark.parametrize(
    ("response", "fragment", "expected_message"),
    [
        ((404, "gone"), "", "returned HTTP 404"),
        ((500, "oops"), "", "returned HTTP 500"),
        ((200, "<html>Sign in</html>"), "", "web page"),
        ((200, ARCHIVE[:50], {"Content-Length": len(ARCHIVE)}), "", "before the response was complete"),
        ((200, b"x", {"Content-Length": 2 << 30}), "", "larger than the limit"),
        ((302, "", {"Location": "file:///canary.zip"}), "", "returned HTTP 302"),
        ((302, "", {"Location": "/a.zip"}), "", "returned HTTP 302"),
        ((200, ARCHIVE), "#sha256=" + "0" * 64, f"has the SHA-256 {DIGEST}"),
        ((200, ARCHIVE), "#sha256=", "64 hexadecimal digits"),
        (send_partial_body_and_stall, "", "timed out"),
        (send_body_slowly, "", "did not finish downloading"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_download_error_reports_cause_without_secrets(
    server, monkeypatch, caplog, response, fragment, expected_message
):
    monkeypatch.setattr(download, "READ_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(download, "DOWNLOAD_TIMEOUT_SECONDS", 0.2 if response is send_body_slowly else 10)
    caplog.set_level(logging.DEBUG)
    server.pages["/a.zip"] = response
    with pytest.raises(SetupFailure, match=expected_message) as error:
        load_tool_name(f"http://me:canary@{server.url[7:]}/a.zip?signature=canary{fragment}")
    assert "canary" not in str(error.value) + caplog.text
    assert not any(entry.content_directory for entry in build_cache.iter_entries())


def test_url_credentials_are_not_forwarded_on_redirect(server):
    with LoopbackServer() as redirect_target:
        redirect_target.pages["/b.zip"] = (200, ARCHIVE)
        server.pages["/a.zip"] = (302, "", {"Location": f"{redirect_target.url}/b.zip", "Content-Length": 1 << 20})
        assert load_tool_name(f"http://me:p%40ss@{server.url[7:]}/a.zip") == "first"
    assert server.requests[0].headers["Authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    assert redirect_target.requests[0].headers["Authorization"] is None


def test_urls_with_different_queries_have_different_locations(server):
    server.pages["/get"] = (200, ARCHIVE)
    locations = {load_package_tool(f"{server.url}/get?id=canary{index}", "local").location for index in (1, 2)}
    assert len(locations) == 2 and "canary" not in str(locations)
