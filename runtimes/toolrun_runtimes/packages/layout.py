"""Locates the record and the code in a package directory, and hashes its contents.

The record and the code must resolve to paths inside the package directory. Hashing never follows a symlink.
"""

import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from toolrun_runtimes.file_io import is_secret_file_name, open_regular_file
from toolrun_runtimes.launch import SetupFailure

SPEC_FILE_NAME = "spec.json"
MANUAL_FILE_NAME = "tool.md"
FUNCTION_FILE_NAME = "function.py"
# An upload bundle stores the code in this nested archive.
CODE_ARCHIVE_NAME = "tool.zip"

ARCHIVE_SUFFIX_PATTERN = re.compile(r"\.(zip|tar|tgz|tbz2|txz|tar\.(gz|bz2|xz))$", re.IGNORECASE)

_OS_METADATA_NAMES = {"__macosx", ".ds_store", "thumbs.db", "desktop.ini"}
# ELF, a shebang, and a shebang after a UTF-8 byte order mark.
_EXECUTABLE_MAGIC_BYTES = (b"\x7fELF", b"#!", b"\xef\xbb\xbf#!")


def is_os_metadata_file(name: str) -> bool:
    """Return whether `name` is that of a metadata file or directory that macOS or Windows generates."""
    return name.lower() in _OS_METADATA_NAMES or name.startswith("._") or name.endswith(":Zone.Identifier")


def is_archive(path: Path) -> bool:
    """Return whether `path` has the name of a zip or tar archive. The file is not read."""
    return ARCHIVE_SUFFIX_PATTERN.search(path.name) is not None and not is_os_metadata_file(path.name)


def is_package_directory(directory: Path) -> bool:
    """Return whether `directory` contains a package, as opposed to source file tools."""
    if os.path.lexists(directory / "code" / FUNCTION_FILE_NAME):
        return True
    # A directory of source file tools may contain an unrelated `function.py` or `spec.json`.
    if b"AgentSpaceV1Tool" in _read_prefix(directory / FUNCTION_FILE_NAME, 1 << 20):
        return True
    return os.path.lexists(directory / SPEC_FILE_NAME) and (
        os.path.lexists(directory / "code") or not any(directory.glob("*.py"))
    )


def resolve_package_path(path: Path, root_directory: Path) -> Path:
    """Return the real path of `path`, or raise `SetupFailure` if it is outside `root_directory`, a real path."""
    real_path = Path(os.path.realpath(path))
    if not real_path.is_relative_to(root_directory):
        raise SetupFailure(f"{path} is a symlink that resolves outside {root_directory}. Replace it with a copy.")
    return real_path


def find_package_root(extracted_directory: Path) -> Path:
    """Return the package directory of an extracted archive, which may wrap it in one top-level directory."""
    match os.listdir(extracted_directory):
        case [name] if (extracted_directory / name).is_dir() and (
            name != "code" or (extracted_directory / name / SPEC_FILE_NAME).exists()
        ):
            return extracted_directory / name
    return extracted_directory


def find_code_archive(package_directory: Path) -> Path | None:
    """Return the `tool.zip` of an upload bundle, or None. One next to unpacked code may be stale, and is ignored."""
    if any(os.path.lexists(package_directory / name) for name in ("code", FUNCTION_FILE_NAME)):
        return None
    return (
        resolve_package_path(package_directory / CODE_ARCHIVE_NAME, package_directory)
        if os.path.lexists(package_directory / CODE_ARCHIVE_NAME)
        else None
    )


def find_code_directory(package_directory: Path) -> Path:
    """Return `code/`, or `package_directory` itself if it has no `code/` or directly contains `function.py`."""
    if not os.path.lexists(package_directory / "code") or os.path.lexists(package_directory / FUNCTION_FILE_NAME):
        return package_directory
    code_directory = resolve_package_path(package_directory / "code", package_directory)
    if not code_directory.is_dir():
        raise SetupFailure(
            f"{package_directory / 'code'} is not a directory. "
            f"Replace it with a directory that contains {FUNCTION_FILE_NAME} or the binary."
        )
    return code_directory


def reject_secret_files(directory: Path) -> None:
    """Raise `SetupFailure` if `directory` directly contains a secret file, such as `.env`.

    This applies to a local package without `code/`. The tool can read all of it, and the secrets may be the user's.
    """
    for name in filter(is_secret_file_name, os.listdir(directory)):
        raise SetupFailure(
            f"{directory} has no separate code/ directory, so the tool could read {name!r}. "
            "Move the tool's files into code/."
        )


def is_python_package(runtime_type: str, code_directory: Path) -> bool:
    """Return whether the code is Python. Published records often have no `runtime_type`, and then the files decide."""
    if runtime_type := runtime_type.strip().lower():
        return runtime_type.startswith("python")
    names = os.listdir(code_directory)
    if FUNCTION_FILE_NAME in names:
        return True
    return not any(_is_program(path) for path in _list_binary_candidates(code_directory) if path.suffix != ".py")


def validate_function_file(code_directory: Path, display_name: str) -> None:
    """Raise `SetupFailure` unless `code_directory` contains the file `function.py`."""
    if not resolve_package_path(code_directory / FUNCTION_FILE_NAME, code_directory).is_file():
        raise SetupFailure(
            f"{display_name} has no code/{FUNCTION_FILE_NAME}. Define the class `AgentSpaceV1Tool` there, "
            'or set "tool_runtime_type" to "binary" in its record.'
        )


def find_binary(code_directory: Path, display_name: str) -> Path:
    """Return the only program in `code_directory`, which may also contain data files, or raise `SetupFailure`."""
    files = _list_binary_candidates(code_directory)
    programs = [path for path in files if _is_program(path)] or files
    if not programs:
        raise SetupFailure(f"{display_name} has no binary. Put one executable file directly in code/.")
    if code_directory / FUNCTION_FILE_NAME in programs and not _is_program(code_directory / FUNCTION_FILE_NAME):
        raise SetupFailure(f'{display_name} has Python code and no binary. Set "tool_runtime_type" to "python".')
    if len(programs) > 1:
        names = ", ".join(repr(path.name) for path in programs[:5])
        raise SetupFailure(
            f"{display_name} has several files that could be its binary: {names}. "
            "Keep one directly in code/, and move the others into a subdirectory."
        )
    return programs[0]


def walk_directory(directory: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Yield (relative path, entry) for everything under `directory`, in a deterministic order."""
    stack = [(directory, "")]
    while stack:
        directory, prefix = stack.pop()
        with os.scandir(directory) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                yield prefix + entry.name, entry
                if entry.is_dir(follow_symlinks=False):
                    stack.append((entry.path, f"{prefix}{entry.name}/"))


def compute_directory_fingerprint(directory: Path) -> int:
    """Return a hash of file metadata that changes whenever a file does. It is valid only within this process."""
    stat_results = ((name, entry.stat(follow_symlinks=False)) for name, entry in walk_directory(str(directory)))
    return hash(tuple((name, result.st_ino, result.st_size, result.st_ctime_ns) for name, result in stat_results))


def compute_directory_hash(directory: Path, preamble: bytes = b"") -> str:
    """Return the SHA-256 of `preamble` and of every path, file content and symlink target under `directory`.

    Bytecode files are included, because Python would execute them.
    """
    # `hashlib` loads OpenSSL, which listing does not need.
    import hashlib

    digest = hashlib.sha256(hashlib.sha256(preamble).digest())
    for name, entry in walk_directory(str(directory)):
        file_type = stat.S_IFMT(entry.stat(follow_symlinks=False).st_mode)
        if file_type == stat.S_IFREG:
            with open(entry, "rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        else:
            content = os.readlink(entry) if file_type == stat.S_IFLNK else ""
        digest.update(os.fsencode(f"{name}\0{file_type}\0{content}\0"))
    return digest.hexdigest()


def _list_binary_candidates(code_directory: Path) -> list[Path]:
    names = sorted(
        name
        for name in os.listdir(code_directory)
        if not is_os_metadata_file(name) and name not in (SPEC_FILE_NAME, MANUAL_FILE_NAME)
    )
    return [
        code_directory / name
        for name in names
        if not name.startswith(".") and resolve_package_path(code_directory / name, code_directory).is_file()
    ]


def _is_program(path: Path) -> bool:
    """Return whether `path` is a script or an ELF file other than a shared library, regardless of its mode."""
    is_shared_library = ".so" in path.suffixes
    return not is_shared_library and _read_prefix(path, 8).startswith(_EXECUTABLE_MAGIC_BYTES)


def _read_prefix(path: Path, max_bytes: int) -> bytes:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return b""
    with open_regular_file(path) as file:
        return file.read(max_bytes)
