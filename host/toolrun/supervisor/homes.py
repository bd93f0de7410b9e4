"""The HOME directories of tools, which persist between runs. They hold user data, so this layout must never change.

    <homes directory>/
        NAME-HASH/          The directory of one location, which is usually a file. HASH is that of the location.
            home/           HOME. It is all that a tool can access.
            owner           The owner ID of the executor that opened it first
            LINK            An empty file for each entry of `.links` that refers to this directory
        NAME-HASH.OWNER/    The directory of that location for any other owner
        .links/LINK         The directory name for a location that has shared a worker, and so a HOME, with another
        .key                The key of the owner IDs

An *owner ID* is a keyed hash of the credentials that an executor was given in code. An explicit homes directory has
no owners. For each running worker, the host holds a shared `flock` on the parent of `home`. The last host to release
its lock removes that directory if `home` is empty.
"""

import fcntl
import os
import re

# This is `hashlib.blake2b`, without the 2 ms that `hashlib` takes to load OpenSSL.
from _blake2 import blake2b
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from toolrun.errors import InvalidPolicy
from toolrun_runtimes.build_cache import compute_cache_key
from toolrun_runtimes.directories import get_data_directory
from toolrun_runtimes.file_io import open_atomic_writer, open_regular_file
from toolrun_runtimes.formatting import log_warning_once
from toolrun_worker.paths import is_under_any

_NO_CREDENTIALS_OWNER_ID = "none"
_MAX_RECORD_BYTES = 255


class HomeSettings(Struct, frozen=True):
    """Selects the homes of one executor.

    Attributes:
        directory: The absolute path from `Executor(home=...)`, or None for the default directory.
        credentials_digest: From `hash_credentials`. It has no key, so it must not be stored.
    """

    directory: str | None = None
    credentials_digest: bytes = b""


class HomeRequest(Struct, frozen=True):
    """Identifies the HOME of a worker. A new HOME is named after the first of `locations`."""

    settings: HomeSettings
    locations: tuple[str, ...]


class WorkspaceHomeRequest(Struct, frozen=True):
    """The directories of a workspace, which outlive its worker and are not in a homes directory.

    Attributes:
        private_directory: Has the subdirectories `files`, `home` and `tmp`. All of it counts toward the disk limit.
        working_directory: Either `files`, or a directory that the policy grants.
    """

    private_directory: str
    working_directory: str


def parse_homes_directory(home: object) -> str:
    """Return the absolute path for `Executor(home=...)`. Raise `InvalidPolicy` if it cannot be a directory."""
    path = os.fspath(home) if isinstance(home, os.PathLike) else home
    if not isinstance(path, str) or not path or "\0" in path:
        raise InvalidPolicy(f"`home` must be the path of a directory, not {home!r}.")
    path = os.path.abspath(os.path.expanduser(path))
    if os.path.exists(path) and not os.path.isdir(path):
        raise InvalidPolicy(f"`home` must be a directory, but {path} is a file.")
    return path


def hash_credentials(credentials: frozenset[str]) -> bytes:
    """Return a digest of `credentials`, or `b""` if there are none."""
    return blake2b(ascii(sorted(credentials)).encode()).digest() if credentials else b""


def get_homes_directory() -> Path:
    """Return the default directory for the HOME of every tool."""
    return get_data_directory() / "homes"


def get_home_path(location: str) -> str:
    """Return the HOME of the tool at `location` in the default directory, for its first owner."""
    return f"{get_homes_directory()}/{_format_directory_name(location)}/home"


class HomeStore:
    """The homes that one owner can use. Its methods raise `OSError` if the homes directory cannot be used."""

    def __init__(self, settings: HomeSettings) -> None:
        self.is_default = settings.directory is None
        self.directory = os.path.realpath(settings.directory) if settings.directory else str(get_homes_directory())
        self.owner_id = _NO_CREDENTIALS_OWNER_ID
        if self.is_default and settings.credentials_digest:
            os.makedirs(self.directory, 0o700, exist_ok=True)
            key = _read_or_initialize_record(f"{self.directory}/.key", os.urandom(32).hex())
            self.owner_id = blake2b(settings.credentials_digest, key=key.encode()[:64], digest_size=16).hexdigest()

    def find_used_home(self, location: str) -> str | None:
        """Return the path of the non-empty HOME of `location`, or None if it has none."""
        name = next(filter(self._has_data, self._list_existing_names(location)), None)
        return name and f"{self.directory}/{name}/home"

    def open_home(self, locations: tuple[str, ...]) -> PersistentHome:
        """Lock the HOME of those of `locations` that have data, and make it the HOME of those that have none."""
        # A local executor has split such a group. The driver of a cluster cannot, because the homes are on the nodes.
        if len(locations) > 1 and len(used_homes := {*filter(None, map(self.find_used_home, locations))}) > 1:
            raise OSError(
                f"files that share a worker have data in separate HOME directories on {os.uname().nodename}: "
                f'{", ".join(sorted(used_homes))}. Pass `Policy(scope="tool")` so that each file keeps its HOME, '
                "move the data into one of these directories, or pass `home=` to start with an empty HOME"
            )
        existing_names = [name for location in locations for name in self._list_existing_names(location)]
        names = [*filter(self._has_data, existing_names), *existing_names, _format_directory_name(locations[0])]
        home = PersistentHome(f"{self.directory}/{names[0]}", follows_symlinks=self.is_default)
        try:
            if self.is_default and not self._claim_home(home):
                other_home, home = home, PersistentHome(f"{home.directory}.{self.owner_id}", follows_symlinks=True)
                other_home.release_lock()
            for location in locations:
                self._link_location(location, home.directory)
            if self.is_default and not self._has_data(os.path.basename(home.directory)):
                self._warn_about_other_owner(locations, home)
        except BaseException:
            home.release_lock()
            raise
        return home

    def _claim_home(self, home: PersistentHome) -> bool:
        """Become the owner of `home` if it has none. Return False if it has another."""
        return _read_or_initialize_record(f"{home.directory}/owner", self.owner_id) == self.owner_id

    def _list_existing_names(self, location: str) -> list[str]:
        """Return the directories that `location` may use, in order of preference."""
        name = _format_directory_name(location)
        link_name = f"{name}.{self.owner_id}"
        names = [link_name]
        if not self.is_default or _read_record(f"{self.directory}/{name}/owner") in ("", self.owner_id):
            names.append(name)
        target_name = _read_record(f"{self.directory}/.links/{link_name}")
        # Without its counterpart, a link refers to a directory that has since been removed.
        if re.fullmatch(r"[\w-][\w.-]*", target_name) and os.path.exists(f"{self.directory}/{target_name}/{link_name}"):
            names.insert(0, target_name)
        return [name for name in names if os.path.isdir(f"{self.directory}/{name}")]

    def _has_data(self, name: str) -> bool:
        try:
            with os.scandir(f"{self.directory}/{name}/home") as entries:
                return any(entries)
        except OSError as error:
            return isinstance(error, PermissionError)

    def _link_location(self, location: str, directory: str) -> None:
        name, target_name = _format_directory_name(location), os.path.basename(directory)
        link_name = f"{name}.{self.owner_id}"
        link_path = Path(self.directory, ".links", link_name)
        if target_name in (name, link_name):
            link_path.unlink(missing_ok=True)
        elif self.find_used_home(location) in (None, f"{directory}/home"):
            _read_or_initialize_record(f"{directory}/{link_name}", "")
            if _read_record(str(link_path)) != target_name:
                link_path.parent.mkdir(0o700, exist_ok=True)
                with open_atomic_writer(link_path) as file:
                    file.write(target_name.encode())

    def _warn_about_other_owner(self, locations: Iterable[str], home: PersistentHome) -> None:
        # Without a key, no executor has had credentials.
        if not os.path.exists(f"{self.directory}/.key"):
            return
        prefixes = tuple(map(_format_directory_name, locations))
        other_names = sorted(name for name in os.listdir(self.directory) if name.startswith(prefixes))
        if other_name := next(filter(self._has_data, other_names), None):
            log_warning_once(
                f"The credentials in the policy differ from those with which {self.directory}/{other_name}"
                f"/home was used, so this executor starts a new HOME, {home.path}. To keep one HOME when a "
                "credential changes, pass `Executor(home=DIRECTORY)`, with one directory for each tenant."
            )


class PersistentHome:
    """Creates `directory` and the HOME in it, and holds a shared lock on `directory` until `release_lock`.

    Unless `follows_symlinks` is true, neither may be a symlink, which a tool with a write grant could have created.
    """

    def __init__(self, directory: str, follows_symlinks: bool) -> None:
        self.directory = directory
        self.path = f"{directory}/home"
        flags = os.O_DIRECTORY | (0 if follows_symlinks else os.O_NOFOLLOW)
        while True:
            os.makedirs(directory, 0o700, exist_ok=True)
            # Another host may remove the directory at any time before the lock is acquired.
            with suppress(FileNotFoundError):
                self._lock_fd = os.open(directory, flags)
                try:
                    fcntl.flock(self._lock_fd, fcntl.LOCK_SH)
                    with suppress(FileExistsError):
                        os.mkdir("home", 0o700, dir_fd=self._lock_fd)
                    if not follows_symlinks:
                        os.close(os.open(self.path, flags | os.O_PATH))
                    return
                except BaseException:
                    os.close(self._lock_fd)
                    raise

    def release_lock(self) -> None:
        """Release the lock, and remove the directory if HOME is empty and no other worker uses it."""
        with suppress(OSError):
            fcntl.flock(self._lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.rmdir("home", dir_fd=self._lock_fd)
            for name in os.listdir(self._lock_fd):
                if name == "owner" or re.search(r"-[0-9a-f]{24}\.\w+$", name):
                    os.unlink(name, dir_fd=self._lock_fd)
            os.rmdir(self.directory)
        # A forked child shares the lock, so after `close` alone it would keep it and block every later start.
        fcntl.flock(self._lock_fd, fcntl.LOCK_UN)
        os.close(self._lock_fd)


def _format_directory_name(location: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", os.path.basename(location))[:40].lstrip(".")
    return f"{name}-{compute_cache_key(os.fsencode(location))[:24]}"


def _read_record(path: str) -> str:
    """Return the content of a small file, or an empty string if it does not exist."""
    with suppress(FileNotFoundError, NotADirectoryError), open_regular_file(path, os.O_NOFOLLOW) as file:
        return file.read(_MAX_RECORD_BYTES).decode(errors="replace")
    return ""


def _read_or_initialize_record(path: str, initial_content: str) -> str:
    """Return the content of a small file. If it is empty or missing, exactly one host writes `initial_content`."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        if content := os.pread(fd, _MAX_RECORD_BYTES, 0):
            return content.decode(errors="replace")
        os.write(fd, initial_content.encode())
        return initial_content
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)
        os.close(fd)


def get_caller_directory(home_request: HomeRequest | WorkspaceHomeRequest | None) -> str | None:
    """Return the `directory` argument of a workspace, or None if there is none."""
    if not isinstance(home_request, WorkspaceHomeRequest):
        return None
    is_private = is_under_any(home_request.working_directory, [home_request.private_directory])
    return None if is_private else home_request.working_directory
