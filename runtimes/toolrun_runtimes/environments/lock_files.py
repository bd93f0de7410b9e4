"""Parses an untrusted uv.lock, pylock.toml or poetry.lock into names, versions, markers and hashes.

No URL or index is extracted, so a lock file can only select among the releases on the user's index.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import Struct, ValidationError, convert, field
from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from toolrun_runtimes.environments.requirements import LockFile
from toolrun_runtimes.file_io import parse_toml
from toolrun_runtimes.formatting import decode_text
from toolrun_runtimes.launch import SetupFailure

MAX_LOCKED_PACKAGES = 20_000

_HASH_PATTERN = re.compile(r"(\w+):[0-9a-fA-F]+", re.ASCII)
# The algorithms that uv verifies.
_HASH_ALGORITHMS = ("md5", "sha256", "sha384", "sha512", "blake2b")


class LockedPackage(Struct, frozen=True):
    """One release from an index. A lock file has several for a name if they apply to different environments."""

    name: str
    version: str
    # It applies if any of these is true, or if there are none.
    markers: tuple[str, ...]
    hashes: tuple[str, ...]


class _Artifact(Struct):
    """A wheel or a source distribution. pylock.toml has `hashes`, and the other formats have `hash`."""

    hash: str = ""
    hashes: dict[str, str] = {}


class _UvPackage(Struct, rename="kebab"):
    name: str
    source: dict[str, object]
    version: str = ""
    resolution_markers: list[str] = []
    sdist: _Artifact = field(default_factory=_Artifact)
    wheels: list[_Artifact] = []


class _UvLock(Struct):
    version: int
    package: list[_UvPackage] = []


class _PylockPackage(Struct):
    name: str
    version: str = ""
    marker: str = ""
    sdist: _Artifact | None = None
    wheels: list[_Artifact] = []


class _Pylock(Struct, rename="kebab"):
    lock_version: str
    packages: list[_PylockPackage] = []


class _PoetryPackage(Struct):
    name: str
    version: str
    # A table has one marker for each dependency group.
    markers: str | dict[str, str] = ""
    files: list[_Artifact] = []
    source: dict[str, object] = {}


class _PoetryMetadata(Struct, rename="kebab"):
    lock_version: str = "1.0"
    # Version 1 of the format lists the files here, by package name.
    files: dict[str, list[_Artifact]] = {}


class _PoetryLock(Struct):
    metadata: _PoetryMetadata
    package: list[_PoetryPackage] = []


def parse_lock_file(lock_file: LockFile) -> list[LockedPackage]:
    """Return the packages that `lock_file` takes from an index, or raise `SetupFailure` if it is malformed."""
    path = Path(lock_file.path)
    iter_packages = {"pylock.toml": _iter_pylock_packages, "poetry.lock": _iter_poetry_packages}
    try:
        document = parse_toml(decode_text(lock_file.content), path)
        packages = list(iter_packages.get(path.name, _iter_uv_packages)(document))
        if len(packages) > MAX_LOCKED_PACKAGES:
            raise ValidationError(f"It has more than {MAX_LOCKED_PACKAGES} packages")
    except SetupFailure as failure:
        problem = str(failure)
    except ValidationError as error:
        problem = f"{path} is not a valid lock file: {error}."
    else:
        return packages
    raise SetupFailure(f"{problem} Restore it, or delete it and run `{get_lock_command(lock_file)}`.")


def get_lock_command(lock_file: LockFile) -> str:
    """Return the command that writes `lock_file`."""
    commands = {"uv.lock": "uv lock", "pylock.toml": "uv export -o pylock.toml", "poetry.lock": "poetry lock"}
    return commands.get(Path(lock_file.path).name, "uv lock --script FILE")


def _iter_uv_packages(document: object) -> Iterator[LockedPackage]:
    lock = convert(document, _UvLock)
    _check_format_version(str(lock.version), "1")
    for package in lock.package:
        if "registry" in package.source:
            artifacts = [package.sdist, *package.wheels]
            yield _build_package(package.name, package.version, package.resolution_markers, artifacts)


def _iter_pylock_packages(document: object) -> Iterator[LockedPackage]:
    lock = convert(document, _Pylock)
    _check_format_version(lock.lock_version, "1")
    for package in lock.packages:
        if package.version and (artifacts := [*filter(None, [package.sdist]), *package.wheels]):
            yield _build_package(package.name, package.version, [package.marker], artifacts)


def _iter_poetry_packages(document: object) -> Iterator[LockedPackage]:
    lock = convert(document, _PoetryLock)
    _check_format_version(lock.metadata.lock_version, "1", "2")
    for package in lock.package:
        # "legacy" is any index other than PyPI.
        if package.source.get("type", "legacy") == "legacy":
            markers = [package.markers] if isinstance(package.markers, str) else package.markers.values()
            artifacts = package.files or lock.metadata.files.get(package.name, [])
            yield _build_package(package.name, package.version, markers, artifacts)


def _check_format_version(version: str, *supported_major_versions: str) -> None:
    if version.partition(".")[0] not in supported_major_versions:
        raise ValidationError(f"Its format version must be {' or '.join(supported_major_versions)}")


def _build_package(name: str, version: str, markers: Iterable[str], artifacts: list[_Artifact]) -> LockedPackage:
    """Validate the values, which are written to uv's input files. An error omits the value, which may be a secret."""
    try:
        name = canonicalize_name(name, validate=True)
    except InvalidName:
        raise ValidationError("A package has an invalid name") from None
    try:
        version = str(Version(version))
    except InvalidVersion:
        raise ValidationError(f"The version of {name} is invalid") from None
    hashes = [artifact.hash for artifact in artifacts if artifact.hash]
    hashes += [f"{algorithm}:{digest}" for artifact in artifacts for algorithm, digest in artifact.hashes.items()]
    supported_hashes = [digest.lower() for digest in hashes if digest.partition(":")[0].lower() in _HASH_ALGORITHMS]
    if not all(map(_HASH_PATTERN.fullmatch, hashes)):
        raise ValidationError(f"A hash of {name} is invalid")
    if hashes and not supported_hashes:
        raise ValidationError(f"{name} has no hash of the algorithms {', '.join(_HASH_ALGORITHMS)}")
    return LockedPackage(name, version, tuple(filter(None, markers)), tuple(sorted(set(supported_hashes))))
