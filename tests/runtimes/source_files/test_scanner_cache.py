"""The on-disk cache of scan results."""

import os

import pytest

from toolrun import ToolResolver
from toolrun.cli.commands import cache
from toolrun_runtimes.source_files import ast_parsing, candidates, scanner
from toolrun_worker import frameworks
from toolrun_worker.frameworks import open_webui
from toolrun_worker.loaders import new_syntax

LARGE_SOURCE = "".join(f'def tool_{index}(a: int):\n    """{"Words. " * 9}"""\n' for index in range(200))


@pytest.fixture
def scan_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLRUN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / scanner.SCAN_DIRECTORY_NAME


@pytest.fixture
def scanned_sources(scan_directory, monkeypatch):
    """The sources that missed the cache and were scanned."""
    sources, scan_source = [], scanner.scan_source
    monkeypatch.setattr(scanner, "scan_source", lambda source: sources.append(source) or scan_source(source))
    return sources


def test_only_changed_file_is_rescanned_and_syntax_error_is_not_cached(write_file, scanned_sources):
    write_file("tools/many.py", LARGE_SOURCE)
    write_file("tools/one.py", "def one(): ...\n")
    expected_listing = ToolResolver().list_available()
    scanned_sources.clear()
    assert (ToolResolver().list_available(), scanned_sources) == (expected_listing, [])
    write_file("tools/one.py", "def one(: ...\n")
    for _ in range(2):
        (problem,) = ToolResolver().problems()
        assert "one.py, line 1: SyntaxError" in problem
    assert set(scanned_sources) == {b"def one(: ...\n"}


def test_cached_scan_result_equals_original(scan_directory):
    source = f"""{LARGE_SOURCE}
from . import a as b
from lyzr import Tool
TOOLS = {{"x": Tool(name="y", function=tool_1)}}
def outer():
    @tool
    def inner(): ...
""".encode()
    scan_cache = scanner.ScanCache(["tools.py"])
    original_result = scan_cache.get_or_scan(source)
    scan_cache.save_results()
    cached_result = scanner.ScanCache(["tools.py"]).get_or_scan(source)
    assert cached_result == original_result and cached_result is not original_result


@pytest.mark.parametrize("corrupt_content", [lambda data: data[:99], lambda data: b"another version." + data[16:]])
def test_truncated_or_outdated_cache_file_is_ignored(write_file, scan_directory, scanned_sources, corrupt_content):
    write_file("tools.py", LARGE_SOURCE)
    expected_listing = ToolResolver().list_available()
    (cache_file,) = scan_directory.iterdir()
    cache_file.write_bytes(corrupt_content(cache_file.read_bytes()))
    assert (ToolResolver().list_available(), len(scanned_sources)) == (expected_listing, 2)
    cache.prune_cache(0)
    assert not cache_file.exists()


def test_listing_succeeds_with_unusable_cache_directory(write_file, monkeypatch):
    monkeypatch.setenv("TOOLRUN_CACHE_DIR", str(write_file("tools.py", LARGE_SOURCE)))
    assert "tool_199" in ToolResolver().list_available()


def test_fingerprint_covers_modules_that_affect_scan_results(monkeypatch):
    directories, scandir = [], os.scandir
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda path: directories.append(path) or scandir(path))
        scanner._compute_scanner_fingerprint.__wrapped__()
    for module in (scanner, ast_parsing, candidates, frameworks, open_webui, new_syntax):
        assert os.path.dirname(module.__file__) in directories
