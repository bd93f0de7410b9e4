"""Builds the benchmark's venvs and programs in a directory. A later run reuses them, except for toolrun itself."""

import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import uv

CHECKOUT_DIRECTORY = Path(__file__).resolve().parents[2]
# The programs of Bubblewrap and sandbox-runtime, and the Debian packages that provide them.
DEBIAN_PACKAGES = {"bwrap": ["bubblewrap"], "socat": ["socat", "libwrap0"], "rg": ["ripgrep"]}


class Environment(NamedTuple):
    """A venv. Each peer has a minimum version, so that an installer cannot select an old release for a new Python."""

    python_version: str
    requirements: list[str]
    has_toolrun: bool = True


# Monty is several times slower without opentelemetry-api.
MONTY_REQUIREMENTS = ["pydantic-monty>=1.7", "opentelemetry-api"]
ENVIRONMENTS = {
    "default": Environment(
        "3.15", [*MONTY_REQUIREMENTS, "pyeryx>=0.11", "ipykernel>=7.4", "mcp>=2.4", "pandas", "langchain-core"]
    ),
    # msgspec imports typing_extensions if it is installed, which would slow down the baseline of the `startup` suite.
    "minimal": Environment("3.15", []),
    # nono, Ray and a dependency of PraisonAI have no build for Python 3.15.
    "python314": Environment("3.14", ["nono-py>=0.16", "ray>=2.61,<2.62", "mcp>=2.4", "pandas"]),
    "mitmproxy": Environment("3.15", ["mitmproxy>=12.3"], has_toolrun=False),
    "praisonai": Environment("3.14", ["praisonai>=4.7", "requests"], has_toolrun=False),
    "pyisolate": Environment("3.15", ["pyisolate>=0.10"], has_toolrun=False),
}


def run_uv(*argv: object) -> None:
    """Run uv outside any project. It prints its own errors, and the rows that need the missing package then fail."""
    subprocess.run([uv.find_uv_bin(), "-q", *map(str, argv)], cwd="/")


def build_wheel(output_directory: Path) -> Path:
    """Build the checkout's wheel in `output_directory`, and return its path."""
    run_uv("build", "--wheel", "--out-dir", output_directory, CHECKOUT_DIRECTORY)
    (wheel,) = output_directory.glob("*.whl")
    return wheel


def update_environment(directory: Path, wheel: Path) -> None:
    """Create or complete the venv `ENVIRONMENTS[directory.name]`, with bytecode, and install toolrun from `wheel`."""
    environment = ENVIRONMENTS[directory.name]
    if not directory.exists():
        run_uv("venv", "-p", environment.python_version, directory)
    toolrun_argv = ["--reinstall-package", "toolrun", wheel] if environment.has_toolrun else []
    run_uv("pip", "install", "--compile-bytecode", "-p", directory, *environment.requirements, *toolrun_argv)


def fetch_programs(directory: Path) -> None:
    """Extract the missing `DEBIAN_PACKAGES` and install sandbox-runtime in `directory`. This does not require root."""
    directory.mkdir(exist_ok=True)
    for program, packages in DEBIAN_PACKAGES.items():
        if shutil.which(program) or (directory / "usr/bin" / program).exists() or not shutil.which("apt-get"):
            continue
        subprocess.run(["apt-get", "-qq", "download", *packages], cwd=directory)
        for archive in directory.glob("*.deb"):
            subprocess.run(["dpkg", "-x", archive, directory])
            archive.unlink()
    if shutil.which("npm") and not (directory / "node_modules").exists():
        npm_argv = ["npm", "install", "--silent", "--ignore-scripts", "--prefix", directory]
        subprocess.run([*npm_argv, "@anthropic-ai/sandbox-runtime"])


def reset_cache(cache_directory: Path) -> None:
    """Delete everything in toolrun's cache except the downloads."""
    for path in cache_directory.glob("*"):
        if path.is_dir() and path.name != "downloads":
            shutil.rmtree(path)
