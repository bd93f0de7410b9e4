"""Installs npm packages in two steps, so that no code of a package runs outside the sandbox.

npm install    has the network and the user's credentials. It cannot start a process.
npm rebuild    runs the install scripts, in the sandbox. It has neither.
"""

import os
import re
import time
from pathlib import Path

import msgspec

from toolrun_runtimes import build_cache
from toolrun_runtimes.environments import get_host_interpreter
from toolrun_runtimes.environments.installer.processes import run_installer_process
from toolrun_runtimes.environments.installer.progress import show_progress
from toolrun_runtimes.environments.venv import build_timeout_error
from toolrun_runtimes.file_io import read_regular_file
from toolrun_runtimes.formatting import sanitize_build_output
from toolrun_runtimes.launch import DEFAULT_PATH, SandboxedCommand, SetupFailure, SetupOptions
from toolrun_runtimes.programs.dependencies import Dependencies
from toolrun_runtimes.programs.npm_settings import allows_remote_tarballs, get_npm_env
from toolrun_runtimes.programs.npm_types import MANIFEST_NAME, PROJECT_NAME, InstalledPackages, NpmRequest

_MAX_LOCK_FILE_BYTES = 64 * 2**20
_PROCESS_BLOCKED_MESSAGE = "toolrun starts processes only in its sandbox"
# Some versions of npm run `prepare` despite --ignore-scripts, and start another npm in a git dependency, which reads
# that package's .npmrc. With this entry point, none of them can.
_NPM_ENTRY_POINT = f"""
const processes = require("node:child_process");
const refuse = () => {{ throw new Error("{_PROCESS_BLOCKED_MESSAGE}"); }};
processes.ChildProcess.prototype.spawn = processes.spawnSync = processes.execSync = processes.execFileSync = refuse;
require(process.argv[1]);
"""
# These override the user's npmrc. Without `--workspaces=false`, npm looks for a project in each parent directory.
_COMMON_ARGUMENTS = (
    *("--workspaces=false", "--global=false", "--location=project", "--dry-run=false", "--bin-links"),
    *("--no-audit", "--no-fund", "--no-update-notifier", "--no-progress", "--no-color", "--logs-max=0"),
    "--loglevel=error",
)
_INSTALL_ARGUMENTS = (
    *("--ignore-scripts", "--save", "--save-prod", "--package-lock", "--package-lock-only=false"),
    *("--lockfile-version=3", "--install-strategy=hoisted", "--install-links"),
)
# What npm needs of its own directory, which may also contain an npmrc.
_NPM_ENTRIES = ("bin", "lib", "node_modules", "index.js", "package.json")


class _LockedPackage(msgspec.Struct, rename="camel"):
    """An entry of `packages` in package-lock.json."""

    resolved: str = ""
    link: bool = False
    has_install_script: bool = False
    bin: dict[str, str] = {}
    dependencies: dict[str, str] = {}


class _LockFile(msgspec.Struct):
    packages: dict[str, _LockedPackage]


def install_npm_packages(
    request: NpmRequest, output_directory: Path, node_dependencies: Dependencies, options: SetupOptions
) -> None:
    """Fill the cache entry `output_directory`, or raise `SetupFailure`."""
    deadline = time.monotonic() + options.timeout_seconds
    project_directory = output_directory / PROJECT_NAME
    project_directory.mkdir()
    (project_directory / "package.json").write_text("{}")
    summary = sanitize_build_output(", ".join(package.text for package in request.packages))
    with show_progress(f"Installing {summary}") as report_progress:
        exit_code, output = _download_packages(request, project_directory, options, deadline)
        if exit_code:
            raise SetupFailure(f"Cannot install {summary}. {_explain_npm_failure(output)}")
        packages = _read_lock_file(project_directory)
        requested_names = list(packages[""].dependencies)
        _validate_sources(packages, requested_names, summary)
        bin_directory = project_directory / "node_modules/.bin"
        installed = InstalledPackages(
            requested_names[0],
            packages.get(f"node_modules/{requested_names[0]}", _LockedPackage()).bin,
            sorted(os.listdir(bin_directory)) if bin_directory.is_dir() else [],
        )
        (output_directory / MANIFEST_NAME).write_bytes(msgspec.json.encode(installed))
        # These files record URLs, which may contain credentials.
        for name in ("package-lock.json", "node_modules/.package-lock.json"):
            (project_directory / name).unlink(missing_ok=True)
        manifest = {"dependencies": dict.fromkeys(requested_names, "*")}
        (project_directory / "package.json").write_bytes(msgspec.json.encode(manifest))
        if request.runs_scripts and _has_install_scripts(packages, project_directory):
            report_progress("running install scripts")
            exit_code, output = _run_install_scripts(request, project_directory, node_dependencies, options, deadline)
            if exit_code:
                raise SetupFailure(
                    f"Cannot install {summary}: an install script failed in the sandbox, which has no network access. "
                    f"{_format_npm_output(output)}\nIf the program works without it, pass --ignore-scripts to npx."
                )


def _download_packages(
    request: NpmRequest, project_directory: Path, options: SetupOptions, deadline: float
) -> tuple[int, str]:
    cache_directory = build_cache.get_or_build_entry("downloads", "npm", lambda directory: None)
    argv = [request.node.executable, "--eval", _NPM_ENTRY_POINT, "--", request.node.npm_script, "install"]
    argv += [*_COMMON_ARGUMENTS, *_INSTALL_ARGUMENTS, f"--cache={cache_directory}"]
    argv += ["--offline"] * options.is_offline + ["--legacy-peer-deps"] * request.ignores_peers
    # As variables, these are ignored by a version of npm that lacks them. Then `_validate_sources` applies.
    scope = "none" if all(package.name for package in request.packages) else "root"
    env = {f"npm_config_allow_{source}": scope for source in ("remote", "file", "directory")}
    if allows_remote_tarballs():
        env["npm_config_allow_remote"] = "all"
    env |= get_npm_env()
    env |= {"npm_config_allow_git": "none", "PATH": DEFAULT_PATH}
    if request.registry:
        # Other users can read a command line, and the URL may contain credentials.
        env = {name: value for name, value in env.items() if name.lower() != "npm_config_registry"}
        env["npm_config_registry"] = request.registry
    argv += ["--", *(package.text for package in request.packages)]
    return run_installer_process(argv, project_directory, env, options, deadline)


def _read_lock_file(project_directory: Path) -> dict[str, _LockedPackage]:
    content = read_regular_file(project_directory / "package-lock.json", _MAX_LOCK_FILE_BYTES)
    try:
        return msgspec.json.decode(content, type=_LockFile).packages
    except msgspec.DecodeError as error:
        raise SetupFailure(f"An npm package has invalid metadata: {error}. Select another version.") from None


def _validate_sources(packages: dict[str, _LockedPackage], requested_names: list[str], summary: str) -> None:
    """Raise `SetupFailure` if a dependency came from the host's files, which the program could then read."""
    requested_paths = {f"node_modules/{name}" for name in requested_names}
    for path, package in packages.items():
        if package.link or (path not in requested_paths and not re.match("$|https?://", package.resolved)):
            raise SetupFailure(
                f"Cannot install {summary}. {_describe_forbidden_source(path.rpartition('node_modules/')[2])}"
            )


def _has_install_scripts(packages: dict[str, _LockedPackage], project_directory: Path) -> bool:
    """The lock file also lists optional packages for other platforms, which are not installed."""
    return any(
        (package.has_install_script and (project_directory / path).is_dir())
        or (project_directory / path / "binding.gyp").exists()
        for path, package in packages.items()
    )


def _run_install_scripts(
    request: NpmRequest, project_directory: Path, dependencies: Dependencies, options: SetupOptions, deadline: float
) -> tuple[int, str]:
    npm_directory = Path(request.node.npm_script).parents[1]
    node_prefix = Path(request.node.executable).resolve().parents[1]
    env = dependencies.build_env(os.path.dirname(request.node.executable))
    # Without `nodedir`, node-gyp would download Node's headers.
    env |= {"npm_config_dangerously_allow_all_scripts": "true", "npm_package_config_node_gyp_nodedir": str(node_prefix)}
    env |= {"npm_config_nodedir": str(node_prefix), "npm_config_offline": "true"}
    readable_paths = (*(npm_directory / name for name in _NPM_ENTRIES), node_prefix / "include/node")
    result = options.run_sandboxed(
        SandboxedCommand(
            (request.node.executable, request.node.npm_script, "rebuild", *_COMMON_ARGUMENTS, "--ignore-scripts=false"),
            get_host_interpreter(),
            str(project_directory),
            (*dependencies.readable_paths, *map(str, readable_paths)),
            (str(project_directory),),
            env,
            max(deadline - time.monotonic(), 0.001),
            dependencies.symlinks,
        )
    )
    options.cancellation.raise_if_cancelled()
    if time.monotonic() >= deadline:
        raise build_timeout_error(options)
    return result


def _explain_npm_failure(output: str) -> str:
    if _PROCESS_BLOCKED_MESSAGE in output:
        return (
            "npm tried to run git or a `prepare` script outside the sandbox. For a local package, upgrade npm or give "
            "the tarball from `npm pack`. Otherwise, select a version whose dependencies are all on the registry."
        )
    if "EALLOWREMOTE" in output:
        return (
            f"It needs a file from a host other than the registry. {_format_npm_output(output)}\n"
            "If you trust that host, run `npm config set allow-remote all`."
        )
    if re.search(r"\bEALLOW[A-Z]+", output):
        match = re.search(r'Refusing to fetch "(@?[\w./~-]+)@', output)
        return _describe_forbidden_source(match[1] if match else "")
    if re.search(r"code (E404|ETARGET|ENOVERSIONS)\b", output):
        reason = re.search(r"No matching version found for \S+|(?<=')\S+(?=' (could not be found|is not in))", output)
        detail = f" ({sanitize_build_output(reason[0].rstrip('.'))})" if reason else ""
        return f"The registry has no such package or version{detail}. Check the name, and your npm registry settings."
    if re.search("ENOSPC|EDQUOT|EROFS", output):
        return "Free disk space for toolrun's cache, or set TOOLRUN_CACHE_DIR to a writable directory."
    return f"{_format_npm_output(output)}\nCheck the package, and that your npm registry is reachable."


def _describe_forbidden_source(package_name: str) -> str:
    dependency = f"Its dependency {sanitize_build_output(package_name)}" if package_name else "It or a dependency"
    return (
        f"{dependency} comes from git or a path, and toolrun installs dependencies only from the registry. "
        "Select another version, or install it yourself and run its program by path."
    )


def _format_npm_output(output: str) -> str:
    lines = [re.sub(r"^npm (error|ERR!) ?", "", line) for line in output.splitlines()]
    lines = [line for line in lines if line.strip() and not re.match("Log files were not|You can rerun", line)]
    return "Output of npm:\n" + sanitize_build_output("\n".join(lines))
