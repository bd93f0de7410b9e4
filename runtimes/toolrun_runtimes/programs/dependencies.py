"""Lists the files that an executable needs, from its symlinks, its `#!` line, its ELF headers and its prefix.

Someone else may have written any of these references, in order to have a secret mounted. Two rules prevent that:

- A referenced file must be a program or a shared library by its content. An interpreter may itself be a script only if
  it belongs to an installed package, or if the file that names it is on `PATH`.
- A file in the working directory may refer only to that directory, to the system directories, to a program on `PATH`
  and to a version manager's installation. Any other file that is not on `PATH` has the same limits in the home
  directory.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct

from toolrun_runtimes.directories import list_untrusted_directories
from toolrun_runtimes.environments.shared_libraries import read_elf_dependencies
from toolrun_runtimes.file_io import open_regular_file
from toolrun_runtimes.launch import DEFAULT_PATH, SetupFailure
from toolrun_runtimes.programs.layouts import VENV_LAYOUT, find_layout, iter_prefix_paths, list_python_directories
from toolrun_runtimes.programs.program import NOT_EXECUTABLE_EXIT_CODE, FileVersions, ProgramUnavailable
from toolrun_runtimes.programs.search import is_executable_file, search_executable
from toolrun_worker.paths import SYSTEM_PATHS, is_under_any, remove_nested_paths, resolve_symlinks

_ELF_MAGIC = b"\x7fELF"
_HEADER_BYTES = 4096
_MAX_LIBRARY_LOOKUPS = 50_000
_MAX_CACHED_PROGRAMS = 256
# The words before the program in `#!/usr/bin/env -S NAME=VALUE PROGRAM`.
_ENV_ARGUMENTS_PATTERN = r"(?:-S\s*|(?:-[uCa]|--unset|--chdir|--argv0)\s+\S+\s+|-\S*\s+|\w+=\S*\s+)*(\S+)"
# The second line of a script from pip or uv, if the path of its interpreter is too long or contains a space.
_TRAMPOLINE_PATTERN = (
    r"""\n'''exec' (?:"\$\(dirname -- "\$\(realpath -- "\$0"\)"\)"/)?(?:'(.+?)'|"(.+?)"|(\S+)) "\$0\""""
)


class Dependencies(Struct, frozen=True):
    """What an executable needs in addition to the system directories.

    Attributes:
        readable_paths: Real paths.
        symlinks: The symlinks that lead to them, with their targets.
        bin_directories: The directories to put on `PATH`.
        library_directories: The directories to put on `LD_LIBRARY_PATH`.
        file_versions: The files that the other attributes were derived from.
    """

    readable_paths: tuple[str, ...]
    symlinks: dict[str, str]
    bin_directories: tuple[str, ...]
    library_directories: tuple[str, ...]
    file_versions: FileVersions

    def build_env(self, *first_directories: str) -> dict[str, str]:
        """Return the variables that differ from a worker's defaults. `PATH` starts with `first_directories`."""
        env = {}
        if bin_directories := (*first_directories, *self.bin_directories):
            env["PATH"] = ":".join(dict.fromkeys((*bin_directories, *DEFAULT_PATH.split(":"))))
        if self.library_directories:
            env["LD_LIBRARY_PATH"] = ":".join(self.library_directories)
        return env


# The results of `find_dependencies`.
_cached_results: dict[object, Dependencies] = {}


def find_dependencies(
    executable: str, search_directories: tuple[str, ...], cwd: str, granted_prefix: str | None = None
) -> Dependencies:
    """Return the dependencies of `executable`. The result is cached until one of their files changes.

    Args:
        executable: The absolute path of an executable file.
        search_directories: The caller's `PATH`.
        cwd: The working directory, which is untrusted.
        granted_prefix: A venv that the worker can already read, as well as its base interpreter.

    Raises:
        ProgramUnavailable: A file is not a program, its interpreter is missing, or a reference is not allowed.
    """
    variables = [os.environ.get(name) for name in ("HOME", "LD_LIBRARY_PATH", "PYENV_VERSION")]
    key = (executable, search_directories, cwd, tuple(list_untrusted_directories()), granted_prefix, *variables)
    if (cached := _cached_results.get(key)) and not cached.file_versions.is_outdated():
        return cached
    collector = _DependencyCollector(search_directories, cwd, granted_prefix)
    try:
        collector.add_executable(executable)
    except OSError as error:
        message = f"Cannot inspect the program {executable!r}: {error}. Check its path and permissions."
        raise ProgramUnavailable(message, NOT_EXECUTABLE_EXIT_CODE) from None
    dependencies = collector.build_dependencies()
    if len(_cached_results) >= _MAX_CACHED_PROGRAMS:
        _cached_results.clear()
    _cached_results[key] = dependencies
    return dependencies


class _DependencyCollector:
    def __init__(self, search_directories: Sequence[str], cwd: str, granted_prefix: str | None) -> None:
        self._inspected_paths: list[str] = []
        self._search_directories = search_directories
        self._cwd = cwd
        self._home = os.path.realpath(os.path.expanduser("~"))
        self._untrusted_directories = list_untrusted_directories(cwd)
        self._trusted_directories = {
            os.path.realpath(directory)
            for directory in (*search_directories, f"{self._home}/.local/bin")
            if not is_under_any(directory, self._untrusted_directories)
        }
        self._granted_prefixes = [granted_prefix] if granted_prefix else []
        self._visited_paths: set[str] = set()
        self._readable_paths: list[str] = []
        self._symlinks: dict[str, str] = {}
        self._bin_directories: list[str] = []
        self._library_directories: list[str] = []

    def build_dependencies(self) -> Dependencies:
        """Return what has been collected, without the paths that every worker has."""
        return Dependencies(
            tuple(remove_nested_paths(path for path in self._readable_paths if not _is_system_file(path))),
            {path: target for path, target in self._symlinks.items() if not _is_system_file(path)},
            tuple(dict.fromkeys(path for path in self._bin_directories if not _is_system_file(path))),
            tuple(dict.fromkeys(self._library_directories)),
            FileVersions(self._inspected_paths),
        )

    def add_executable(self, path: str, script_path: str | None = None, is_trusted: bool | None = None) -> None:
        """Add the executable `path`. `script_path` is the real path of the script whose `#!` line contains `path`."""
        if path in self._visited_paths:
            return
        self._visited_paths.add(path)
        self._inspected_paths.append(path)
        directory = os.path.realpath(os.path.dirname(path))
        # Unlike `real_path`, this is inside a venv if `path` is its interpreter.
        entry_path = os.path.join(directory, os.path.basename(path))
        real_path = resolve_symlinks(path, self._symlinks)
        if is_trusted is None:
            is_trusted = directory in self._trusted_directories or _is_system_file(entry_path)
        is_granted = is_under_any(entry_path, self._granted_prefixes)
        if is_granted and real_path != entry_path:
            return
        for referrer in filter(None, (script_path, path)):
            for target in (entry_path, real_path):
                if not self._allows_reference(referrer, target, is_trusted):
                    raise ProgramUnavailable(
                        f"{referrer!r} refers to {target!r}, which is outside its directory and not on PATH. "
                        "If you trust that program, run it by its own path.",
                        NOT_EXECUTABLE_EXIT_CODE,
                    )
        header = _read_header(real_path)
        is_elf = header.startswith(_ELF_MAGIC)
        if not is_elf and not _is_system_file(real_path) and (script_path or not header.startswith(b"#!")):
            raise ProgramUnavailable(
                f"The interpreter {path!r} of {script_path!r} is not an ELF executable. Correct its `#!` line."
                if script_path
                else f"{path!r} is neither an ELF executable nor a script. Add a `#!` line, or run it with `sh`.",
                NOT_EXECUTABLE_EXIT_CODE,
            )
        if not is_granted:
            self._readable_paths.append(real_path)
            self._bin_directories.append(os.path.dirname(path))
            self._add_prefix(entry_path)
            self._add_prefix(real_path)
        if is_elf:
            self._add_libraries(real_path, is_trusted)
        elif header.startswith(b"#!"):
            self._add_interpreter(real_path, os.fsdecode(header), is_trusted)

    def _allows_reference(self, referrer: str, target: str, is_trusted: bool) -> bool:
        """Apply the second rule of the module docstring."""
        if _is_system_file(target) or os.path.dirname(target) in self._trusted_directories:
            return True
        if is_under_any(referrer, self._untrusted_directories):
            if is_under_any(target, self._untrusted_directories):
                return True
        else:
            own_directory = os.path.dirname(referrer).removesuffix("/bin")
            if is_trusted or referrer == target or not is_under_any(target, [self._home]):
                return True
            if is_under_any(target, [own_directory]) and not is_under_any(self._home, [own_directory]):
                return True
        if prefix_and_layout := find_layout(target):
            return prefix_and_layout[1] is not VENV_LAYOUT or is_under_any(target, self._granted_prefixes)
        return bool(_list_standard_libraries(target))

    def _add_interpreter(self, script_path: str, header: str, is_trusted: bool) -> None:
        path, arguments = (*header[2:].partition("\n")[0].replace("\0", " ").split(maxsplit=1), "", "")[:2]
        interpreter_paths = [os.path.join(self._cwd, path)]
        if match := re.search(_TRAMPOLINE_PATTERN, header):
            interpreter_paths.append(os.path.join(os.path.dirname(script_path), "".join(match.groups(""))))
        for interpreter_path in interpreter_paths:
            if "\0" in interpreter_path or not is_executable_file(interpreter_path):
                raise _build_interpreter_error(interpreter_path, script_path)
            self.add_executable(interpreter_path, script_path, is_trusted)
        match = re.match(_ENV_ARGUMENTS_PATTERN, arguments) if os.path.basename(path) == "env" else None
        if match and is_executable_file(match[1]) and match[1].startswith("/"):
            self.add_executable(match[1], script_path, is_trusted)
        elif match and "/" not in match[1]:
            # The `node` of an nvm installation is next to its scripts, even if it is not on the caller's `PATH`.
            directories = (*self._search_directories, *self._bin_directories, *DEFAULT_PATH.split(":"))
            if not (found_path := search_executable(match[1], directories, self._cwd)):
                raise _build_interpreter_error(match[1], script_path)
            self._inspected_paths += directories
            # With `env -S BASH_ENV=FILE NAME`, other code runs first, and could read the tokens in a user's script.
            real_path = os.path.realpath(found_path)
            is_installed = find_layout(real_path) or "/node_modules/" in real_path
            if is_trusted or is_installed or is_under_any(real_path, self._untrusted_directories):
                self.add_executable(found_path)
            else:
                self.add_executable(found_path, script_path)

    def _add_libraries(self, executable: str, is_trusted: bool) -> None:
        """Add the libraries that the dynamic loader would find outside the system directories, transitively."""
        executable_rpath = read_elf_dependencies(executable).rpath
        variable_directories = [path for path in os.environ.get("LD_LIBRARY_PATH", "").split(":") if path[:1] == "/"]
        cached_paths = {} if _is_system_file(executable) else _read_loader_cache()
        pending_paths, lookup_count = [executable], 0
        while pending_paths:
            elf_dependencies = read_elf_dependencies(referrer := pending_paths.pop())
            directories = [*elf_dependencies.rpath, *executable_rpath, *variable_directories]
            for name in filter(None, (*elf_dependencies.library_names, elf_dependencies.loader_path)):
                if (lookup_count := lookup_count + len(directories) + 1) > _MAX_LIBRARY_LOOKUPS:
                    return
                candidate_paths = [f"{directory}/{name}" for directory in directories] + cached_paths.get(name, [])
                path = next(filter(os.path.isfile, [name] if name.startswith("/") else candidate_paths), None)
                if path is None or path in self._visited_paths:
                    continue
                self._visited_paths.add(path)
                real_path = os.path.realpath(path)
                is_configured = os.path.dirname(path) in variable_directories or path in cached_paths.get(name, ())
                if _is_shared_library(real_path) and (
                    (is_configured and "/" not in name) or self._allows_reference(referrer, real_path, is_trusted)
                ):
                    self._readable_paths.append(resolve_symlinks(path, self._symlinks))
                    self._inspected_paths.append(path)
                    pending_paths.append(real_path)
                    if os.path.dirname(path) in variable_directories:
                        self._library_directories.append(os.path.dirname(path))

    def _add_prefix(self, path: str) -> None:
        """Add the directories of the prefix that contains the executable `path`, if its layout is known."""
        if _is_system_file(path) or not (prefix_and_layout := find_layout(path)):
            return
        prefix, layout = prefix_and_layout
        # Otherwise, a marker file in the user's own directory would expose its `bin`, `lib` and `share`.
        own_directories = (f"{self._home}/.local", *self._untrusted_directories)
        if prefix in self._visited_paths or any(is_under_any(directory, [prefix]) for directory in own_directories):
            return
        self._visited_paths.add(prefix)
        self._bin_directories.append(f"{prefix}/bin")
        for exposed_path in iter_prefix_paths(prefix, layout, self._inspected_paths):
            if os.path.islink(exposed_path):
                self._symlinks[exposed_path] = os.readlink(exposed_path)
            elif os.path.isdir(exposed_path) or os.path.isfile(exposed_path):
                self._readable_paths.append(exposed_path)
        if layout is VENV_LAYOUT:
            self._add_base_interpreter(prefix)

    def _add_base_interpreter(self, venv_prefix: str) -> None:
        """Add the Python installation that `venv_prefix` is based on. Any other target of its files is ignored."""
        candidate_paths = [f"{venv_prefix}/bin/python"]
        # A venv that was created with --copies has no symlink to its base interpreter.
        if match := re.search(
            r"(?m)^home *= *(/[^\0\n]*?)\s*$", os.fsdecode(_read_header(f"{venv_prefix}/pyvenv.cfg"))
        ):
            names = map(os.path.basename, list_python_directories(venv_prefix, "site-packages"))
            candidate_paths += [f"{match[1]}/{name}" for name in names]
        for path in filter(is_executable_file, candidate_paths):
            real_path = os.path.realpath(path)
            if (directories := _list_standard_libraries(real_path)) and _read_header(real_path)[:4] == _ELF_MAGIC:
                resolve_symlinks(path, self._symlinks)
                self.add_executable(real_path)
                self._readable_paths += directories


def _list_standard_libraries(executable: str) -> list[str]:
    """Return the standard library directories if the real path `executable` is that of a base Python interpreter."""
    match = re.fullmatch(r"(.*)/bin/(python|pypy)[\d.]*t?", executable)
    directories = list_python_directories(match[1], "os.py") if match else []
    return [directory for directory in directories if os.path.realpath(directory) == directory]


def _read_loader_cache() -> dict[str, list[str]]:
    """Map each library name to its paths in ld.so.cache that are outside the system directories."""
    paths_by_name: dict[str, list[str]] = {}
    with suppress(OSError), open("/etc/ld.so.cache", "rb") as file:
        for path in map(os.fsdecode, re.findall(rb"\0(/(?!(?:usr/)?lib)[ -~]+\.so[\d.]*)(?=\0)", file.read())):
            paths_by_name.setdefault(os.path.basename(path), []).append(path)
    return paths_by_name


def _build_interpreter_error(path: str, script_path: str) -> ProgramUnavailable:
    return ProgramUnavailable(
        f"The interpreter {path!r} of {script_path!r} was not found. Install it, or correct the `#!` line."
    )


def _is_shared_library(real_path: str) -> bool:
    return ".so" in os.path.basename(real_path) and _read_header(real_path).startswith(_ELF_MAGIC)


def _is_system_file(path: str) -> bool:
    return is_under_any(path, SYSTEM_PATHS)


def _read_header(path: str) -> bytes:
    """Return the first bytes of the regular file `path`, or none if it is unreadable."""
    try:
        with open_regular_file(path) as file:
            return file.read(_HEADER_BYTES)
    except OSError, SetupFailure:
        return b""
