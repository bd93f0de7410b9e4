"""Builds a wheel from source in the sandbox. The source and every output of the build are untrusted.

The build works on a private copy of the source, which is obtained without running any of its code.
"""

import os
import re
import shlex
import shutil
import zipfile
from collections import deque
from collections.abc import Collection
from email.parser import HeaderParser
from pathlib import Path
from tempfile import mkdtemp
from typing import Any
from urllib.parse import parse_qs, urlsplit

import msgspec
import packaging.requirements
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from toolrun_runtimes.environments.install_policy import build_url_requirement_error, get_local_path, iter_source_paths
from toolrun_runtimes.environments.installer.uv import UvFailure, UvRunner
from toolrun_runtimes.environments.requirement_parser import normalize_package_name, parse_requirement
from toolrun_runtimes.environments.requirements import (
    UNKNOWN_VERSION,
    PathSource,
    Requirement,
    RequirementSet,
    append_hash_options,
)
from toolrun_runtimes.environments.venv import InstallJob, build_timeout_error
from toolrun_runtimes.file_io import (
    MAX_PROJECT_FILE_BYTES,
    delete_tree,
    parse_toml,
    read_project_bytes,
    read_project_text,
    resolve_project_file,
)
from toolrun_runtimes.formatting import sanitize_build_output
from toolrun_runtimes.launch import SandboxedCommand, SetupFailure

MAX_NESTED_BUILDS = 5

_VERSION_VARIABLES = ("SETUPTOOLS_SCM_PRETEND_VERSION", "PDM_BUILD_SCM_VERSION")
_PATH_SOURCE_NOTE = (
    "A path source is built from only its Python files, manifest, README and license. If you trust it, pass --with {} "
    "to build it from all of its files."
)
_CALL_BACKEND_SCRIPT = str(Path(__file__).with_name("scripts") / "call_backend.py")


class _BuildSystem(msgspec.Struct, rename="kebab"):
    """The `[build-system]` table of pyproject.toml. The defaults apply to a project that has only a setup.py."""

    requires: list[str] = msgspec.field(default_factory=lambda: ["setuptools>=40.8"])
    build_backend: str = "setuptools.build_meta:__legacy__"
    backend_path: list[str] = []


def build_wheel(requirement: Requirement, output_directory: Path, uv: UvRunner) -> Path:
    """Build `requirement`, and return the path of its wheel in `output_directory`, to which no build can write.

    `requirement` must have a URL, a path or an exact version. Raise `SetupFailure` if the build fails.
    """
    label = sanitize_build_output(requirement.pep508_string)
    job = msgspec.structs.replace(uv.job, build_stack=(*uv.job.build_stack, requirement.pep508_string))
    if len(job.build_stack) > MAX_NESTED_BUILDS:
        raise SetupFailure(f"{label} requires more than {MAX_NESTED_BUILDS} nested source builds.")
    scratch_directory = Path(mkdtemp(dir=uv.working_directory))
    try:
        uv.report_progress(f"building {label}")
        project_directory = _copy_source(requirement, scratch_directory, uv)
        build_system = _read_build_system(project_directory, scratch_directory / "source")
        # A path source has no repository, without which setuptools-scm, hatch-vcs and pdm-backend fail.
        env = dict.fromkeys(_VERSION_VARIABLES if requirement.source else (), UNKNOWN_VERSION)
        requires_directory = _run_hook(
            job, "get_requires_for_build_wheel", build_system, project_directory, scratch_directory, env
        )
        build_system.requires += _read_build_requirements(requires_directory / "requires.json")
        wheel_path = _find_built_wheel(
            _run_hook(job, "build_wheel", build_system, project_directory, scratch_directory, env), requirement
        )
        return Path(shutil.copyfile(wheel_path, output_directory / wheel_path.name))
    except SetupFailure as failure:
        note = (
            _PATH_SOURCE_NOTE.format(shlex.quote(requirement.source.path))
            if isinstance(requirement.source, PathSource)
            else ""
        )
        raise SetupFailure(
            f"Cannot build {label} from source. {failure}\n{sanitize_build_output(note)}".rstrip()
        ) from None
    finally:
        delete_tree(scratch_directory)


def extract_path_source(requirement: Requirement, working_directory: Path) -> Requirement:
    """If `requirement` has a `PathSource`, write its files below `working_directory`, and point its URL to them."""
    if not isinstance(source := requirement.source, PathSource):
        return requirement
    directory = working_directory / "sources" / source.digest
    for relative_path, content in source.files:
        (directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (directory / relative_path).write_bytes(content)
    path = directory / source.files[0][0] if source.is_archive else directory
    return msgspec.structs.replace(requirement, url=path.as_uri())


def read_wheel_metadata(
    wheel_path: Path, extras: Collection[str], allowed_url_packages: Collection[str]
) -> dict[str, Any]:
    """Return the wheel's metadata as an entry for uv's `dependency-metadata` setting, with all URLs removed.

    Raise `SetupFailure` if the wheel is invalid, or if, with `extras`, it depends on a URL for a package that is not in
    `allowed_url_packages`.
    """
    try:
        name, version, _, _ = parse_wheel_filename(wheel_path.name)
        with zipfile.ZipFile(wheel_path) as archive:
            [metadata_name] = filter(re.compile(r"[^/]+\.dist-info/METADATA").fullmatch, archive.namelist())
            with archive.open(metadata_name) as file:
                metadata = HeaderParser().parsestr(file.read(MAX_PROJECT_FILE_BYTES).decode(errors="replace"))
        dependencies = []
        for text in metadata.get_all("Requires-Dist", []):
            dependency = packaging.requirements.Requirement(" ".join(text.split()))
            if not dependency.url or normalize_package_name(dependency.name) in allowed_url_packages:
                dependency.url = None
                dependencies.append(str(dependency))
            elif not dependency.marker or any(dependency.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
                raise build_url_requirement_error(name, dependency.name)
    except SetupFailure:
        raise
    except Exception as error:  # zipfile and its codecs have no common exception class for corrupt data.
        raise SetupFailure(sanitize_build_output(f"{wheel_path.name} is not a valid wheel: {error}")) from None
    return {
        "name": name,
        "version": str(version),
        "requires-dist": dependencies,
        "requires-python": metadata.get("Requires-Python") or ">=3",
        "provides-extra": metadata.get_all("Provides-Extra", []),
    }


def _copy_source(requirement: Requirement, scratch_directory: Path, uv: UvRunner) -> Path:
    """Copy the source tree to `scratch_directory/source`, and return the project's directory within the copy."""
    subdirectory = parse_qs(urlsplit(requirement.url).fragment).get("subdirectory", [""])[0]
    source_root = local_path = get_local_path(requirement)
    if not (local_path and local_path.is_dir()):
        url, hashes = local_path.as_uri() if local_path else requirement.url, requirement.hashes
        if not url:
            url, index_hashes = _find_sdist(requirement, uv)
            hashes = hashes or index_hashes
        source_root = _fetch_source(append_hash_options(url, hashes), scratch_directory / "fetched", subdirectory, uv)
    if not (source_root and _is_project_directory(source_root / subdirectory)):
        raise SetupFailure("It has no pyproject.toml or setup.py.")
    (scratch_directory / "source").mkdir()
    for source_path in iter_source_paths(source_root):
        destination_path = scratch_directory / "source" / source_path.relative_to(source_root)
        if source_path.is_dir() and not source_path.is_symlink():
            destination_path.mkdir()
        else:
            shutil.copy2(source_path, destination_path, follow_symlinks=False)
    return scratch_directory / "source" / subdirectory


def _find_sdist(requirement: Requirement, uv: UvRunner) -> tuple[str, tuple[str, ...]]:
    """Return the URL of the sdist of the pinned `requirement`, and the hashes that the index publishes for it."""
    [package] = uv.resolve_packages([requirement.pep508_string], "--no-deps", "--no-binary=:all:")
    sdist = package["sdist"]
    hashes = tuple(f"{algorithm}:{digest}" for algorithm, digest in sdist.get("hashes", {}).items())
    return sdist.get("url") or (uv.working_directory / sdist["path"]).as_uri(), hashes


def _fetch_source(requirement_line: str, cache_directory: Path, subdirectory: str, uv: UvRunner) -> Path | None:
    """Download and unpack a source distribution or repository. Return its root, or None if it has no project.

    uv has no command for this. But to read a source's metadata, a dry run verifies and unpacks it in `cache_directory`.
    """
    try:
        uv.run_pip(["install", "--dry-run", "--no-deps", "-r"], [requirement_line], cache_directory)
    except UvFailure as failure:
        if not failure.is_build_blocked:
            raise
    pending_directories = deque([cache_directory])
    while pending_directories:
        directory = pending_directories.popleft()
        if _is_project_directory(directory / subdirectory):
            return directory
        pending_directories += (path for path in directory.iterdir() if path.is_dir() and not path.is_symlink())
    return None


def _is_project_directory(directory: Path) -> bool:
    return (directory / "pyproject.toml").exists() or (directory / "setup.py").exists()


def _read_build_system(project_directory: Path, source_root: Path) -> _BuildSystem:
    if not os.path.lexists(project_directory / "pyproject.toml"):
        return _BuildSystem()
    text = read_project_text(resolve_project_file(project_directory / "pyproject.toml", source_root, (".toml",)))
    try:
        return msgspec.convert(parse_toml(text, Path("pyproject.toml")).get("build-system", {}), _BuildSystem)
    except msgspec.ValidationError as error:
        raise SetupFailure(f"Its [build-system] table is invalid: {error}.") from None


def _run_hook(
    job: InstallJob,
    hook_name: str,
    build_system: _BuildSystem,
    project_directory: Path,
    scratch_directory: Path,
    env: dict[str, str],
) -> Path:
    """Run one PEP 517 hook in the sandbox, and return the new directory that contains its output."""
    if not job.python.can_run_workers:
        raise SetupFailure("It has no wheel for this Python version. Select another interpreter with --python.")
    requirements = tuple(parse_requirement(text, "Its build requirements") for text in build_system.requires)
    if any(requirement.url for requirement in requirements):
        raise SetupFailure("Its build requires a URL or a path. Build a wheel yourself, and pass it to --with.")
    prefix = job.get_or_build_venv(RequirementSet(requirements))
    output_directory = scratch_directory / hook_name
    output_directory.mkdir()
    script_arguments = (hook_name, str(output_directory), msgspec.json.encode(build_system).decode())
    exit_code, output = job.options.run_sandboxed(
        SandboxedCommand(
            (f"{prefix}/bin/python", "-I", _CALL_BACKEND_SCRIPT, *script_arguments),
            job.python,
            cwd=str(project_directory),
            readable_paths=(str(prefix), _CALL_BACKEND_SCRIPT),
            writable_paths=(str(scratch_directory / "source"), str(output_directory)),
            env=env | {"PATH": f"{prefix}/bin:/usr/local/bin:/usr/bin:/bin"},
            timeout_seconds=job.get_remaining_seconds(),
        )
    )
    if not job.get_remaining_seconds():
        raise build_timeout_error(job.options)
    if exit_code:
        raise SetupFailure(
            "A build cannot access the network or your files. If this one must, build a wheel yourself and pass it "
            f"to --with. The build exited with status {exit_code}. Its output:\n{sanitize_build_output(output)}"
        )
    return output_directory


def _read_build_requirements(path: Path) -> list[str]:
    try:
        return msgspec.json.decode(
            read_project_bytes(resolve_project_file(path, path.parent, (".json",))), type=list[str]
        )
    except msgspec.DecodeError:
        raise SetupFailure("Its build backend did not return a list of build requirements.") from None


def _find_built_wheel(directory: Path, requirement: Requirement) -> Path:
    """Return the only wheel in `directory`, after verifying that it is a regular file and matches `requirement`."""
    try:
        [wheel_path] = directory.glob("*.whl")
        name, version, _, _ = parse_wheel_filename(wheel_path.name)
        is_valid_file = not wheel_path.is_symlink() and wheel_path.is_file() and wheel_path.name.isprintable()
    except ValueError, OSError:
        is_valid_file = False
    if not is_valid_file:
        raise SetupFailure("Its build must produce exactly one wheel, as a regular file.")
    expected_version = version
    if not requirement.url:
        [specifier] = packaging.requirements.Requirement(requirement.pep508_string).specifier
        expected_version = Version(specifier.version)
    if name != (requirement.name or name) or version.public != expected_version.public:
        raise SetupFailure(f"Its build produced a wheel of a different package or version: {name} {version}.")
    return wheel_path
