"""Finds the shared libraries that are bundled with an interpreter, by reading ELF headers.

conda installs OpenSSL and SQLite in the same directory as every other library that the user installed. Workers may
read only the libraries that Python links against.
"""

import os
import struct
from collections.abc import Iterable

from msgspec import Struct

from toolrun_runtimes.file_io import open_regular_file
from toolrun_runtimes.launch import SetupFailure

# Program header types and dynamic section tags, from <elf.h>.
_PT_LOAD, _PT_DYNAMIC, _PT_INTERP = 1, 2, 3
_DT_NEEDED, _DT_STRTAB, _DT_RPATH, _DT_RUNPATH = 1, 5, 15, 29
_MAX_TABLE_BYTES = 65536
_MAX_STRING_BYTES = 4096


class ElfDependencies(Struct, frozen=True):
    """What the headers of one ELF file refer to.

    Attributes:
        library_names: The names or paths of the libraries that it needs.
        rpath: Its existing RPATH and RUNPATH directories.
        loader_path: The dynamic loader of an executable, or an empty string.
    """

    library_names: list[str] = []
    rpath: list[str] = []
    loader_path: str = ""


def find_bundled_libraries(executable: str, extension_directories: Iterable[str]) -> list[str]:
    """Return the libraries that `executable` and its extension modules load through RPATH or RUNPATH, transitively."""
    executable_rpath = read_elf_dependencies(executable).rpath
    pending_paths = [executable]
    # Most interpreters bundle at most libpython, and then their extension modules need not be read.
    if any(
        ".so" in name and "libpython" not in name for directory in executable_rpath for name in os.listdir(directory)
    ):
        pending_paths += [
            f"{directory}/{name}"
            for directory in extension_directories
            for name in os.listdir(directory)
            if ".so" in name
        ]
    library_paths: set[str] = set()
    while pending_paths:
        dependencies = read_elf_dependencies(pending_paths.pop())
        for name in dependencies.library_names:
            # `name` may be an absolute path, which `os.path.join` returns unchanged.
            candidate_paths = (
                os.path.normpath(os.path.join(directory, name))
                for directory in (*dependencies.rpath, *executable_rpath, "/")
            )
            if (path := next(filter(os.path.isfile, candidate_paths), None)) and path not in library_paths:
                library_paths.add(path)
                pending_paths.append(path)
    return sorted(library_paths)


def read_elf_dependencies(path: str) -> ElfDependencies:
    """Read the headers of the untrusted file `path`. The result is empty unless it is 64-bit little-endian ELF."""
    try:
        with open_regular_file(path) as file:
            return _parse_elf_headers(file.fileno(), os.path.dirname(path))
    except OSError, OverflowError, SetupFailure, struct.error:
        return ElfDependencies()


def _parse_elf_headers(fd: int, origin: str) -> ElfDependencies:
    def read_bytes(offset: int, size: int) -> bytes:
        return os.pread(fd, min(size, _MAX_TABLE_BYTES), offset)

    def read_string(offset: int) -> str:
        string = os.fsdecode(read_bytes(offset, _MAX_STRING_BYTES).partition(b"\0")[0])
        return string.replace("${ORIGIN}", origin).replace("$ORIGIN", origin)

    header = read_bytes(0, 64)
    if not header.startswith(b"\x7fELF\x02\x01"):
        return ElfDependencies()
    program_header_offset, segment_count = struct.unpack_from("<32xQ16xH", header)
    segments = list(struct.iter_unpack("<I4xQQ8xQ16x", read_bytes(program_header_offset, 56 * segment_count)))
    extents = {segment_type: (offset, size) for segment_type, offset, _, size in segments}
    entries = list(struct.iter_unpack("<qQ", read_bytes(*extents.get(_PT_DYNAMIC, (0, 0)))))
    values = dict(entries)
    strtab_address = values.get(_DT_STRTAB, 0)
    strtab_offset = sum(
        offset + strtab_address - address
        for segment_type, offset, address, size in segments
        if segment_type == _PT_LOAD and address <= strtab_address < address + size
    )
    rpath = ":".join(read_string(strtab_offset + values[tag]) for tag in (_DT_RPATH, _DT_RUNPATH) if tag in values)
    return ElfDependencies(
        [read_string(strtab_offset + value) for tag, value in entries if tag == _DT_NEEDED],
        [directory for directory in rpath.split(":") if directory.startswith("/") and os.path.isdir(directory)],
        read_string(extents[_PT_INTERP][0]) if _PT_INTERP in extents else "",
    )
