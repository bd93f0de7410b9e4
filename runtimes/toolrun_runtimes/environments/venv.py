"""The layout of a venv, and `InstallJob`, which finds or builds venvs in the cache.

The installer imports this module, so this module does not import the installer: `InstallJob` receives it as a callable.
"""

import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from toolrun_runtimes import build_cache
from toolrun_runtimes.directories import find_shared_cache_directory
from toolrun_runtimes.environments.requirements import RequirementSet
from toolrun_runtimes.launch import Interpreter, SetupFailure, SetupOptions
from toolrun_runtimes.shared_cache import find_shared_entry, require_writable_cache
from toolrun_worker.protocol.messages import Venv

if TYPE_CHECKING:
    from toolrun_runtimes.environments.build_budget import BuildBudget

# Creates a venv with the requirements at `venv/` in the output directory, or raises `SetupFailure`.
type InstallFunction = Callable[[RequirementSet, Path, InstallJob], None]
# Receives the interpreter, a release such as `numpy==1.26.4`, and a function that returns whether that release has a
# wheel for a Python version such as "3.12". It may raise to prevent the source build.
type MissingWheelCallback = Callable[[Interpreter, str, Callable[[str], bool]], None]


class InstallJob(msgspec.Struct, frozen=True):
    """The context for installing one venv, and the build venvs that its source builds require."""

    # `python.can_run_workers` is false while msgspec is being installed for this interpreter.
    python: Interpreter
    options: SetupOptions
    # A `time.monotonic()` value.
    deadline: float
    install_requirements: InstallFunction
    # The requirements whose source builds are waiting for this venv, outermost first.
    build_stack: tuple[str, ...] = ()
    # Called before a release from the index is built from source, except for a build requirement.
    on_missing_wheel: MissingWheelCallback | None = None
    # Limits those builds, if some requirements may be omitted.
    build_budget: BuildBudget | None = None

    def get_or_build_venv(self, requirement_set: RequirementSet) -> Path:
        """Return the prefix of the cached venv for `requirement_set`, and build it first if it is missing.

        No policy is applied here: pass a tool's requirements through `apply_install_policy` first.
        """

        def build_venv(output_directory: Path) -> None:
            if requirement_set.requirements:
                self.install_requirements(requirement_set, output_directory, self)
            else:
                create_venv_directories(output_directory / "venv", self.python)
                write_venv_launchers(output_directory / "venv", self.python)

        # Each nesting level has its own key. Otherwise, a build venv could deadlock on the lock of an outer venv.
        key = self.compute_cache_key(requirement_set) + "-build" * len(self.build_stack)
        if requirement_set.requirements and not find_shared_entry("venvs", key):
            require_writable_cache()
        return self.get_or_build_entry("venvs", key, build_venv) / "venv"

    def get_or_build_entry(self, kind: str, key: str, build: Callable[[Path], None]) -> Path:
        """Call `build_cache.get_or_build_entry` with this job's deadline and cancellation."""
        return build_cache.get_or_build_entry(kind, key, build, self.get_remaining_seconds(), self.options.cancellation)

    def compute_cache_key(self, requirement_set: RequirementSet) -> str:
        """Hash the interpreter, the requirements, the index settings and the file metadata of local requirements."""
        python_identity = (self.python.executable, self.python.version, self.python.stdlib_directory)
        if not requirement_set.requirements:
            return build_cache.compute_cache_key(python_identity)
        # These imports would slow the start-up of a tool without requirements.
        from toolrun_runtimes.environments.install_policy import compute_local_fingerprint
        from toolrun_runtimes.environments.uv_settings import get_index_identity

        requirements_text = str(msgspec.structs.replace(requirement_set, requires_python=""))
        requirements_text += "".join(f"\n{argument}" for argument in self.options.index_arguments)
        if find_shared_cache_directory():
            # Its users have neither the builder's index settings nor credentials, and images round modification times.
            return build_cache.compute_cache_key(
                python_identity,
                re.sub(r"://[^/\s]*@", "://", requirements_text),
                compute_local_fingerprint(requirement_set, hash_content=True),
            )
        return build_cache.compute_cache_key(
            python_identity, requirements_text, get_index_identity(), compute_local_fingerprint(requirement_set)
        )

    def get_remaining_seconds(self) -> float:
        """Return the time until `deadline`, or 0 if it has passed."""
        return max(0.0, self.deadline - time.monotonic())


def build_timeout_error(options: SetupOptions) -> SetupFailure:
    """Return the error to raise when the deadline of an installation has passed."""
    return SetupFailure(
        f"Installation timed out after {options.timeout_seconds:g} s. Increase Policy(setup_timeout=...)."
    )


def get_bytecode_marker_path(venv: Venv) -> Path:
    """Return the file that exists once the whole of `venv` has been compiled."""
    return Path(venv.prefix, "bytecode-complete")


def get_site_packages_path(prefix: str | Path, python: Interpreter) -> str:
    """Return the `site-packages` directory of a venv for `python` at `prefix`."""
    return f"{prefix}/lib/{python.abi_name}/site-packages"


def create_venv_directories(prefix: Path, python: Interpreter) -> None:
    """Create the directories of a venv at `prefix`, without an interpreter or pyvenv.cfg."""
    os.makedirs(get_site_packages_path(prefix, python))
    (prefix / "bin").mkdir()
    (prefix / "lib64").symlink_to("lib")


def write_venv_launchers(prefix: Path, python: Interpreter) -> None:
    """Create the interpreter symlinks and pyvenv.cfg, replacing any files that a package installed at those paths."""
    launcher_paths = [prefix / "bin" / name for name in ("python", "python3", python.abi_name)]
    for path in (*launcher_paths, prefix / "pyvenv.cfg"):
        path.unlink(missing_ok=True)
    for path in launcher_paths:
        path.symlink_to(python.executable)
    (prefix / "pyvenv.cfg").write_text(
        f"home = {os.path.dirname(python.executable)}\n"
        "include-system-site-packages = false\n"
        f"version = {python.version_string}\n",
        encoding="utf-8",
    )


def describe_venv(prefix: Path, python: Interpreter, *symlink_paths: str) -> Venv:
    """Return the `Venv` struct for `prefix`. `symlink_paths` lead to its base interpreter, and are made readable."""
    return Venv(
        str(prefix), f"{prefix}/bin/python", (get_site_packages_path(prefix, python),), (str(prefix), *symlink_paths)
    )
