"""Derives the denied paths of a command, whose system calls the worker does not observe.

The host examines only the working directory and the paths that occur in the caller's `argv`. The command's stderr is
untrusted: it selects among those paths, and decides between a read grant and a write grant. A write to any other path
is reported without a look at the host's file system.
"""

import os
import re
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property

from toolrun.permissions.command_paths import iter_operand_paths, requires_missing_output
from toolrun.permissions.denials import (
    AccessiblePaths,
    build_denials,
    find_protected_accesses,
    list_ungrantable_directories,
    parse_denials_from_stderr,
    shorten_path,
)
from toolrun.policy import Policy
from toolrun.results import Denial
from toolrun_runtimes.formatting import quote_shell_argument
from toolrun_runtimes.programs import count_program_arguments
from toolrun_worker.paths import RESOLVER_PATHS, SYSTEM_PATHS, is_system_path, is_under_any
from toolrun_worker.protocol.commands import CommandArguments, iter_path_arguments
from toolrun_worker.protocol.messages import AccessType, DeniedAccess

_STDERR_TAIL_LENGTH = 4000
_MAX_UNVERIFIED_DENIALS = 5
_READ_ONLY_PATTERN = r"(?i)read-only file system|changing (permissions|ownership) of"
_PERMISSION_PATTERN = r"(?i)permission denied"
# git and make name no path.
_MISSING_PROJECT_PATTERN = r"not a git repository|no makefile found"
_ACCESS_ERROR_PATTERN = (
    f"{_READ_ONLY_PATTERN}|permission denied|no such file( or directory)?|directory nonexistent"
    f"|{_MISSING_PROJECT_PATTERN}"
)
_WRITE_VERB_PATTERN = r"(?i)\b(create|write|writing|touch|mkdir|remove|unlink|move|output|temporary|nonexistent)\b"
# A word of a shell command or of an error message.
_WORD_PATTERN = r"""[^\s'"‘’`:,;|&<>()=]+"""  # noqa: RUF001
# The name of the program, and a shell's line number.
_MESSAGE_PREFIX_PATTERN = r"^\S+: ((line )?\d+: )?(?=.*: )"
# From curl, git, Node.js and Go. A connection to an address needs no DNS query that the worker could record.
_CONNECT_ERROR_PATTERN = r"(?:Failed to connect to|connect E[A-Z]+|dial tcp) ([\w.-]+)(?: port |:)(\d+)"
_OUTPUT_OPTIONS = ("-o", "--output")


def build_command_denials(
    tool_name: str,
    command: CommandArguments,
    stderr: str,
    reported_accesses: Collection[DeniedAccess],
    policy: Policy,
    accessible_paths: AccessiblePaths,
    has_exited: bool,
) -> tuple[Denial, ...]:
    """Return the denials of `command`. `reported_accesses` are those from the egress proxy and from the worker."""
    argv = [*map(os.fsdecode, command.argv)]
    # The installer reads a path among the options of `uvx` or `npx`, outside the sandbox.
    argv = argv[count_program_arguments(argv) - 1 :]
    if not (argv[1:] or stderr.strip() or reported_accesses):
        return ()
    cwd = accessible_paths.cwd
    finder = _AccessFinder(argv, cwd, accessible_paths)
    for line in stderr[-_STDERR_TAIL_LENGTH:].splitlines():
        finder.parse_error_line(line)
    accesses = [
        access
        for access in (*reported_accesses, *parse_denials_from_stderr(stderr, cwd))
        if access.access_type not in ("stat", "read", "write", "create_directory", "modify_directory")
    ]
    for host, port in re.findall(_CONNECT_ERROR_PATTERN, stderr[-_STDERR_TAIL_LENGTH:]):
        accesses.append(DeniedAccess("network", f"{host}:{port}".encode()))
    accesses += find_protected_accesses(stderr, cwd, accessible_paths)
    denials = build_denials(tool_name, [*accesses, *finder.iter_accesses()], policy, accessible_paths, "")
    if has_exited and policy.write:
        denials += tuple(
            _build_placeholder_denial(tool_name, path, cwd) for path in finder.iter_unwritten_placeholders(stderr)
        )
    # The worker reports the entries that the command has left in its private /tmp.
    tmp_paths = [os.fsdecode(access.target) for access in reported_accesses if access.access_type == "write"]
    unverified_grants = [path for path in dict.fromkeys(tmp_paths) if re.fullmatch(r"/tmp/(?!\.\.?$)[^/]+", path)]
    if not any(denial.kind in ("write", "deny") for denial in denials):
        unverified_grants += (f"{shorten_path(path, accessible_paths.cwd)}/" for path in finder.written_directories)
    if protection := accessible_paths.protection:
        unverified_grants = [
            grant
            for grant in unverified_grants
            if not protection.is_protected(os.path.join(accessible_paths.cwd, grant), is_write=True)
        ]
    return denials + tuple(
        Denial(tool_name, "write", grant, grant) for grant in unverified_grants[:_MAX_UNVERIFIED_DENIALS]
    )


def _build_placeholder_denial(tool_name: str, path: str, cwd: str) -> Denial:
    """`cp -n` even succeeds without writing, so this is reported whatever the exit code."""
    grant = shorten_path(os.path.dirname(path), cwd).rstrip("/") + "/"
    reason = (
        "Its grant created it empty, and the command did not write to it. If the command needs a path that does not "
        f"exist, grant the directory instead: `--allow-write {quote_shell_argument(grant)}`, or "
        f"`Policy(write=[{grant!r}])`."
    )
    return Denial(tool_name, "write", shorten_path(path, cwd), "", reason=reason)


class _AccessFinder:
    """Finds the paths in the `argv` of one command that need a grant.

    Attributes:
        written_directories: The directories of the failed writes that name no path of `argv`, as an ordered set.
    """

    def __init__(self, argv: list[str], cwd: str, accessible_paths: AccessiblePaths) -> None:
        self.written_directories: dict[str, None] = {}
        self._argv, self._arguments = argv, argv[1:]
        self._cwd = cwd
        self._accessible_paths = accessible_paths
        self._path_arguments = dict.fromkeys(iter_path_arguments(self._arguments))
        self._failed_accesses: list[tuple[AccessType, str]] = []
        self._needs_cwd = False

    def parse_error_line(self, line: str) -> None:
        """Record the access whose failure `line` of stderr reports, if any."""
        if not re.search(_ACCESS_ERROR_PATTERN, line):
            return
        name = self._find_supplied_name(re.sub(_ACCESS_ERROR_PATTERN, "", re.sub(_MESSAGE_PREFIX_PATTERN, "", line)))
        is_write = bool(
            re.search(_READ_ONLY_PATTERN, line) or re.search(_WRITE_VERB_PATTERN, line.replace(name or "\0", ""))
        )
        if name is None:
            self._needs_cwd |= not is_write and bool(
                re.search(_MISSING_PROJECT_PATTERN, line) or {".", "./", self._cwd} & {*re.findall(_WORD_PATTERN, line)}
            )
            for access in parse_denials_from_stderr(line, self._cwd) if is_write else ():
                directory = os.path.dirname(os.fsdecode(access.target))
                excluded_paths = [*self._accessible_paths.writable_paths, *list_ungrantable_directories()]
                if directory != "/" and not is_under_any(directory, excluded_paths):
                    self.written_directories[directory] = None
            return
        path = self._resolve_path(name)
        is_write |= self._is_output_argument(name)
        if re.search(_PERMISSION_PATTERN, line) and not is_system_path(path):
            # Only a write can be denied for a missing or readable path. `./NAME` is more often a file to execute.
            is_readable = is_under_any(path, self._accessible_paths.readable_paths) and os.access(path, os.R_OK)
            is_write |= not os.path.lexists(path) or (is_readable and not name.startswith("./"))
        self._failed_accesses.append((self._classify_write(line, path) if is_write else "stat", path))

    def iter_accesses(self) -> Iterator[DeniedAccess]:
        """Yield the failed accesses, and a read of each argument that is an existing path without a grant."""
        accessible_paths = self._accessible_paths
        granted_paths = [*accessible_paths.readable_paths, *accessible_paths.writable_paths]
        accesses = [*self._failed_accesses]
        # `rm -f` succeeds for a path that it cannot see.
        operand_access_type: AccessType = "modify_directory" if os.path.basename(self._argv[0]) == "rm" else "stat"
        for path in map(self._resolve_path, dict.fromkeys(iter_operand_paths(self._argv))):
            if not is_under_any(path, granted_paths) and os.path.lexists(path):
                accesses.append((operand_access_type, path))
        if self._needs_cwd:
            accesses.append(("stat", self._cwd))
        for access_type, path in accesses:
            # On the host, /dev/stdout and /proc/self would resolve to the files of this process.
            if not is_under_any(path, [*SYSTEM_PATHS, *RESOLVER_PATHS, "/dev", "/proc"]):
                yield DeniedAccess(access_type, os.fsencode(path))

    def iter_unwritten_placeholders(self, stderr: str) -> Iterator[str]:
        """Yield each path in `argv` that exists only because of its write grant, which gave it an mtime of zero."""
        argument_paths = {*map(self._resolve_path, self._argument_words)}
        for path in filter(argument_paths.__contains__, self._accessible_paths.writable_paths):
            with suppress(OSError):
                status = os.lstat(path)
                # An empty directory is a result too, as for `mkdir -p`.
                if not status.st_mtime_ns and (
                    "exists" in stderr if stat.S_ISDIR(status.st_mode) else not status.st_size
                ):
                    yield path

    def _classify_write(self, line: str, path: str) -> AccessType:
        """A grant creates its path. If the command would then fail, it needs a grant for the parent directory."""
        if "cannot create directory" in line:
            # `mkdir` would fail, and `cp -r` would copy into the directory.
            is_idempotent = re.search(r"\bmkdir +(-[a-z]*p|--parents)", " ".join(self._argv))
            return "create_directory" if is_idempotent else "modify_directory"
        if re.search("mkdir|create (directory|work tree dir)", line):
            return "create_directory"
        if re.search(r"\b(remove|unlink|move)\b", line) or (
            not os.path.lexists(path) and requires_missing_output(self._argv)
        ):
            return "modify_directory"
        return "write"

    def _resolve_path(self, name: str) -> str:
        return os.path.normpath(os.path.join(self._cwd, name))

    def _find_supplied_name(self, message: str) -> str | None:
        """Return the last path in `message` that is an argument, or a word of one, as in `sh -c "cat FILE"`."""
        for argument in self._multiword_arguments:
            if argument in message:
                return argument
        return next((word for word in re.findall(_WORD_PATTERN, message)[::-1] if word in self._argument_words), None)

    @cached_property
    def _argument_words(self) -> set[str]:
        return {*re.findall(_WORD_PATTERN, " ".join(self._arguments)), *self._path_arguments}

    @cached_property
    def _multiword_arguments(self) -> list[str]:
        return [argument for argument in self._path_arguments if len(re.findall(_WORD_PATTERN, argument)) > 1]

    def _is_output_argument(self, name: str) -> bool:
        arguments = self._arguments
        return f"--output={name}" in arguments or any(
            argument == name and option in _OUTPUT_OPTIONS
            for option, argument in zip(arguments, arguments[1:], strict=False)  # noqa: RUF007
        )
