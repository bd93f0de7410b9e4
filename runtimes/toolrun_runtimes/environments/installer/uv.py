"""Runs uv with only toolrun's and the user's settings, and prevents it from running package code.

uv runs a build backend with the target interpreter, in the package's source directory. The interpreter that it receives
here has a .pth file that exits at start-up unless the working directory is uv's own. uv can also build a `uv_build`
project without an interpreter, and would read any file that the project names. So uv is used only to resolve
requirements and to install wheels.
"""

import tomllib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import tomli_w
from uv import find_uv_bin

from toolrun_runtimes import build_cache
from toolrun_runtimes.environments import uv_settings, venv
from toolrun_runtimes.environments.installer.processes import run_installer_process
from toolrun_runtimes.environments.venv import InstallJob
from toolrun_runtimes.formatting import sanitize_build_output
from toolrun_runtimes.launch import SetupFailure

# The interpreter writes this to stderr when it blocks a build, and uv includes it in its output.
_BUILD_BLOCKED_MESSAGE = "toolrun builds only in its sandbox"


class UvFailure(SetupFailure):
    """uv exited with an error.

    Attributes:
        output: uv's unsanitized stderr, which may contain credentials.
        is_build_blocked: Whether uv tried to run a build backend, and the interpreter blocked it.
    """

    def __init__(self, output: str) -> None:
        error_lines = [line for line in output.splitlines() if not line.startswith("Using ")]
        super().__init__("Output of uv:\n" + sanitize_build_output("\n".join(error_lines)))
        self.output = output
        self.is_build_blocked = _BUILD_BLOCKED_MESSAGE in output


class UvRunner:
    """Runs uv in `working_directory`. The constructor creates a venv at `prefix`, whose interpreter blocks builds."""

    def __init__(
        self, job: InstallJob, working_directory: Path, prefix: Path, report_progress: Callable[[str], None]
    ) -> None:
        self.job = job
        self.working_directory = working_directory
        self.report_progress = report_progress
        self.cache_directory = build_cache.get_or_build_entry("downloads", "uv", lambda directory: None)
        self._python_path = prefix / "bin/python"
        venv.create_venv_directories(prefix, job.python)
        venv.write_venv_launchers(prefix, job.python)
        exit_expression = f"(os.write(2, {_BUILD_BLOCKED_MESSAGE.encode()!r}), os._exit(1))"
        Path(venv.get_site_packages_path(prefix, job.python), "block_builds.pth").write_text(
            f"import os; os.getcwdb() == {bytes(working_directory)!r} or {exit_expression}\n"
        )

    def resolve_packages(
        self,
        requirement_lines: Iterable[str],
        *options: str,
        preferences: Iterable[tuple[str, str]] = (),
        **settings: object,
    ) -> list[dict[str, Any]]:
        """Resolve `requirement_lines`, and return the packages of the PEP 751 lock, with only compatible wheels.

        `preferences` are the names and versions to select unless they conflict with a requirement.
        """
        lock_path = self.working_directory / "pylock.toml"
        # uv prefers the versions in an existing output file.
        packages = [{"name": name, "version": version} for name, version in preferences]
        lock_path.write_text(tomli_w.dumps({"lock-version": "1.0", "created-by": "toolrun", "packages": packages}))
        self.run_pip(
            ["compile", f"--output-file={lock_path.name}", *options],
            requirement_lines,
            self.cache_directory,
            **settings,
        )
        return list(tomllib.loads(lock_path.read_text("utf-8")).get("packages", []))

    def run_pip(
        self, arguments: Sequence[str], requirement_lines: Iterable[str], cache_directory: Path, **settings: object
    ) -> None:
        """Run `uv pip` with `arguments`, followed by the name of a file that contains `requirement_lines`.

        `settings` are additional uv.toml keys, with underscores for hyphens. Requirements and settings are passed in
        files because they may contain credentials. Raise `UvFailure` if uv fails, or `SetupFailure` on timeout or
        cancellation.
        """
        settings = uv_settings.load_uv_config() | settings
        config = tomli_w.dumps({key.replace("_", "-"): value for key, value in settings.items()})
        (self.working_directory / "uv.toml").write_text(config, encoding="utf-8")
        (self.working_directory / "requested.txt").write_text("\n".join(requirement_lines), encoding="utf-8")
        command = [find_uv_bin(), "pip", *arguments, "requested.txt", "--config-file=uv.toml"]
        command += [f"--cache-dir={cache_directory}", f"--python={self._python_path}", "--no-python-downloads"]
        command += ["--no-build-isolation", "--no-sources", *self.job.options.index_arguments]
        command += ["--offline"] * self.job.options.is_offline
        # uv's GitHub fast path would read a repository's metadata without fetching the source that the build needs.
        env = uv_settings.get_uv_env() | {"UV_NO_GITHUB_FAST_PATH": "1", "UV_NO_WRAP": "1", "NO_COLOR": "1"}
        exit_code, output = run_installer_process(
            command, self.working_directory, env, self.job.options, self.job.deadline, self._report_download
        )
        if exit_code:
            raise UvFailure(output or f"uv exited with status {exit_code}.")

    def _report_download(self, stderr_line: str) -> None:
        if stderr_line.lstrip().startswith(("Download", "Updating")):
            self.report_progress(stderr_line)
