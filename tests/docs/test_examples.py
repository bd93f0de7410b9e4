"""Runs the examples of every page with real workers. `code_blocks.py` describes the format.

A page that needs servers or input files has a fixture in `PAGE_FIXTURES`. The fixture returns a mapping from each
address that the page shows to the loopback address that replaces it.
"""

import json
import os
import sys
import threading
from pathlib import Path

import pytest

from docs.code_blocks import parse_blocks, run_block
from support.loopback_cluster import LoopbackCluster
from support.loopback_registry import FakeRegistry, start_static_server
from support.package_index import PackageIndex, build_source_tree
from support.package_samples import TEXT_STATS_DIRECTORY, read_files, write_files
from support.scripted_model import ScriptedModel
from support.servers import make_certificate, run_web_server

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PAGE_FIXTURES = {
    "cluster.md": "cluster_addresses",
    "environments.md": "environments_addresses",
    "network.md": "network_addresses",
    "packages.md": "packages_addresses",
    "secrets.md": "secrets_addresses",
    "workspaces.md": "workspaces_addresses",
}
PAGE_MARKS = {
    "cluster.md": [
        pytest.mark.cluster,
        pytest.mark.xdist_group("cluster"),
        pytest.mark.skipif(sys.version_info >= (3, 15), reason="Ray has no build for Python 3.15"),
    ],
    "workspaces.md": [pytest.mark.frameworks],
}
# The tool calls in the model's first response to each example.
MODEL_CALLS = {
    "agents.md": [("add", {"a": 2, "b": 40})],
    "tutorial.md": [("read_notes", {"topic": "caching"})],
}
# The settings with which uv reaches the real index.
INDEX_VARIABLES = {name: os.environ.get(name) for name in ("HOME", "UV_NO_CONFIG", "UV_DEFAULT_INDEX")}
HUMANIZE_STUB = "def naturalsize(value): return f'{value / 1e6:.1f} MB'"


@pytest.fixture(autouse=True)
def shell_environment(project, monkeypatch):
    """Put `toolrun` and `python` on `PATH`, and make the parent of the project the home directory."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(project.parent))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
    monkeypatch.delenv("TOOLRUN_REGISTRY", raising=False)


@pytest.fixture(autouse=True)
def package_index(tmp_path, monkeypatch):
    """An empty loopback index, which is the only one that uv uses."""
    index = PackageIndex(tmp_path / "index")
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.url)
    yield index
    index.close()


@pytest.fixture
def model_server(monkeypatch):
    """A loopback server that the OpenAI, Anthropic and Gemini clients use in place of their APIs."""
    with ScriptedModel() as server:
        for name in ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
        for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GOOGLE_API_KEY"):
            monkeypatch.setenv(name, "not-a-key")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def cluster_addresses():
    with LoopbackCluster() as cluster:
        cluster.add_node()
        yield {"10.0.0.5:6379": cluster.address}


@pytest.fixture
def environments_addresses(project, package_index):
    package_index.add_wheel("humanize", "4.0", files={"humanize.py": HUMANIZE_STUB})
    write_files(project / "my-library", build_source_tree("my_library"))
    with run_web_server(make_certificate(project / "company-ca.pem", "localhost")) as server:
        yield {"wiki.example.com": f"localhost:{server.port}"}


@pytest.fixture
def network_addresses():
    with run_web_server() as server:
        yield {"api.example.com": f"127.0.0.1:{server.port}"}


@pytest.fixture
def packages_addresses(project):
    with start_static_server(project / "site") as file_server, FakeRegistry() as registry:
        registry.add_package(read_files(TEXT_STATS_DIRECTORY))
        yield {"https://tools.example.com": file_server.url, "https://registry.example.com": registry.url}


@pytest.fixture
def secrets_addresses():
    with run_web_server() as server:
        address = f"127.0.0.1:{server.port}"
        yield {"https://api.example.com": f"http://{address}", "api.example.com": address}


@pytest.fixture
def workspaces_addresses(monkeypatch):
    """The data analysis installs the real pandas, Matplotlib and openpyxl."""
    for name, value in INDEX_VARIABLES.items():
        if value is None:
            monkeypatch.delenv(name)
        else:
            monkeypatch.setenv(name, value)
    return {}


@pytest.mark.parametrize(
    "page", [pytest.param(page, id=page.name, marks=PAGE_MARKS.get(page.name, ())) for page in PAGES]
)
def test_examples_behave_as_shown(page, project, model_server, request):
    replacements = {"/home/me": str(project.parent)}
    if fixture_name := PAGE_FIXTURES.get(page.name):
        replacements |= request.getfixturevalue(fixture_name)
    markdown = page.read_text()
    for documented, replacement in replacements.items():
        markdown = markdown.replace(documented, replacement)

    for block in parse_blocks(markdown):
        if block.is_skipped:
            continue
        model_server.calls, model_server.requests = MODEL_CALLS.get(page.name, []), []
        try:
            run_block(block)
            # A failed tool call does not end an agent loop, so look for its message in the requests.
            assert "Error:" not in json.dumps(model_server.requests)
        except AssertionError as error:
            error.add_note(f"In the block at {page.relative_to(ROOT)}:{block.line_number}")
            raise
