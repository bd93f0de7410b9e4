"""Extraction of untrusted zip and tar archives."""

import gzip
import io
import os
import stat
import struct
import tarfile
import tempfile
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.package_samples import ECHO_SOURCE, build_python_package, build_tar, build_zip, read_files
from toolrun_runtimes import build_cache
from toolrun_runtimes.launch import SetupFailure
from toolrun_runtimes.packages import archives, load_package_tool

PACKAGE_FILES = build_python_package()
CODE_FILES = {"code/function.py": ECHO_SOURCE}
OS_METADATA_FILES = {"__MACOSX/top/._spec.json": "x", ".DS_Store": "x", "top/code/Thumbs.db": "x", "._top": "x"}
SYMLINK, HARD_LINK = tarfile.SYMTYPE, tarfile.LNKTYPE


def prefix_paths(directory, files):
    return {f"{directory}/{name}": content for name, content in files.items()}


@pytest.fixture
def load_archive(project, cache):
    def write_and_load_archive(content):
        (project / "echo.zip").write_bytes(content)
        return load_package_tool(project / "echo.zip", "local")

    return write_and_load_archive


@pytest.fixture
def get_load_error(load_archive):
    def load_invalid_archive(content):
        """Assert that loading fails and caches nothing, and return the error message."""
        with pytest.raises(SetupFailure) as error:
            load_archive(content)
        assert [entry.content_directory for entry in build_cache.iter_entries()] == [None]
        return str(error.value)

    return load_invalid_archive


@pytest.mark.parametrize(
    "build_archive", [build_zip, build_tar, *(partial(build_tar, compression=name) for name in ("gz", "bz2", "xz"))]
)
@pytest.mark.parametrize(
    "files",
    [
        pytest.param(PACKAGE_FILES, id="package directory"),
        pytest.param(CODE_FILES, id="code archive"),
        pytest.param({"function.py": ECHO_SOURCE}, id="bare code"),
        pytest.param(
            {"spec.json": PACKAGE_FILES["spec.json"], "tool.md": "", "tool.zip": build_zip(CODE_FILES)}, id="bundle"
        ),
        pytest.param(prefix_paths("top", PACKAGE_FILES) | OS_METADATA_FILES, id="top-level directory and OS metadata"),
        pytest.param(prefix_paths(".", CODE_FILES), id="dot prefix"),
    ],
)
def test_every_layout_and_format_extracts_same_code(load_archive, build_archive, files):
    package = load_archive(build_archive(files))
    assert package.name == "echo"
    assert read_files(package.get_code_directory()) == {"function.py": ECHO_SOURCE.encode()}


def test_backslashes_in_zip_are_path_separators(load_archive):
    assert read_files(load_archive(build_zip({"code\\function.py": "x"})).get_directory()) == {"code/function.py": b"x"}


def test_internal_links_are_extracted_and_file_mode_is_private(load_archive):
    links = {"code/soft": (SYMLINK, "function.py"), "code/hard": (HARD_LINK, "code/function.py")}
    code = load_archive(build_tar(PACKAGE_FILES | links)).get_code_directory()
    assert (code / "soft").read_text() == (code / "hard").read_text() == ECHO_SOURCE
    assert stat.S_IMODE((code / "function.py").stat().st_mode) == 0o700


@pytest.mark.parametrize("build_archive", [build_zip, build_tar])
@pytest.mark.parametrize("name", ["../../../../canary", "code/../../../../../canary", "{}/canary", "C:/canary"])
def test_path_traversal_is_rejected(get_load_error, tmp_path, build_archive, name):
    assert "resolves outside" in get_load_error(build_archive(PACKAGE_FILES | {name.format(tmp_path): "x"}))
    assert not list(tmp_path.rglob("canary"))


@pytest.mark.parametrize(
    ("entries", "expected_message"),
    [
        ({"out": (SYMLINK, "..")}, "resolves outside"),
        ({"out": (SYMLINK, "/nowhere")}, "resolves outside"),
        ({"out": (HARD_LINK, "../lock")}, "resolves outside"),
        ({"here": (SYMLINK, "."), "out": (SYMLINK, "here/..")}, "resolves outside"),
        ({"here": (SYMLINK, "."), "out": (HARD_LINK, "here")}, "resolves outside"),
        ({"link": (SYMLINK, "code"), "link/file": "x"}, "also used as a directory"),
        ({"a": (SYMLINK, "b"), "b": (SYMLINK, "a")}, "dangling or forms a loop"),
        ({"pipe": (tarfile.FIFOTYPE, "")}, "a device, a pipe"),
        ({"a/" * 100 + "b": ""}, "nested more than"),
    ],
)
def test_unsafe_tar_entry_is_rejected(get_load_error, entries, expected_message):
    assert expected_message in get_load_error(build_tar(PACKAGE_FILES | entries))


def test_zip_symlink_outside_output_directory_is_rejected(get_load_error):
    link = zipfile.ZipInfo("code/out")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    assert "resolves outside" in get_load_error(build_zip(PACKAGE_FILES | {link: "../.."}))


def test_oversized_tar_is_rejected_from_header(get_load_error):
    header = tarfile.TarInfo("big")
    header.size = (1 << 30) + 1
    assert "more than 1 GiB" in get_load_error(gzip.compress(header.tobuf()))


@pytest.mark.parametrize(
    ("declared_size", "expected_message"), [((1 << 30) + 1, "more than 1 GiB"), (10, "is corrupt")]
)
def test_zip_declared_size_is_enforced(get_load_error, declared_size, expected_message):
    content = bytearray(build_zip({"big": bytes(100_000)}))
    struct.pack_into("<I", content, content.index(b"PK\x01\x02") + 24, declared_size)
    assert expected_message in get_load_error(content)


@pytest.mark.parametrize("build_archive", [build_zip, build_tar])
@pytest.mark.parametrize("names", [range(21), ["a/" * 22]])
def test_entry_count_limit_is_enforced(get_load_error, monkeypatch, build_archive, names):
    monkeypatch.setattr(archives, "MAX_ENTRIES", 20)
    assert "more than 20 entries" in get_load_error(build_archive({f"{name}x": "" for name in names}))


def test_oversized_tar_header_is_rejected(get_load_error):
    assert "too large" in get_load_error(build_tar({"n" * (1 << 20): ""}, "gz"))


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"", "is corrupt"),
        (b"plain text" * 100, "is corrupt"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "web page"),
        (build_zip(PACKAGE_FILES)[:-30], "is corrupt"),
        (build_zip(PACKAGE_FILES, zipfile.ZIP_BZIP2), "unsupported compression method"),
        (build_tar(PACKAGE_FILES)[:1024], "missing end-of-archive block"),
        (build_tar(PACKAGE_FILES, "gz")[:-8] + bytes(8), "CRC"),
    ],
    ids=["empty", "text", "html", "truncated zip", "bzip2 zip", "truncated tar", "bad checksum"],
)
def test_corrupt_archive_raises_setup_failure_and_leaves_no_cache_entry(get_load_error, content, expected_message):
    assert expected_message in get_load_error(content)


@given(st.sampled_from([build_zip(PACKAGE_FILES), build_tar(PACKAGE_FILES), build_tar(PACKAGE_FILES, "gz")]), st.data())
def test_corrupted_archive_never_writes_outside_output_directory(content, data):
    corrupted_content = bytearray(content)
    for _ in range(3):
        corrupted_content[data.draw(st.integers(0, min(len(content), 2048) - 1))] = data.draw(st.integers(0, 255))
    with tempfile.TemporaryDirectory() as parent:
        (output_directory := Path(parent, "output")).mkdir()
        with suppress(SetupFailure):
            archives.extract_archive(io.BytesIO(corrupted_content), output_directory, "test archive")
        assert os.listdir(parent) == ["output"]
