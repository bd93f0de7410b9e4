"""The benchmark. It compares this checkout with its peers (the alternatives), and prints Markdown tables.

A suite is the script with the same name in this directory. It runs in one of the venvs of `environments.py`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from environments import build_wheel, fetch_programs, reset_cache, update_environment

# For each suite, the venv that it runs in, followed by the venvs of its peers.
SUITE_ENVIRONMENTS = {
    "workspaces": ["default"],
    "install": ["minimal"],
    "commands": ["python314"],
    "mcp_calls": ["default"],
    "secret_injection": ["minimal", "mitmproxy"],
    "calls": ["default"],
    "startup": ["minimal", "pyisolate"],
    "listing": ["python314", "praisonai"],
    "network": ["minimal"],
    "packages": ["minimal"],
    "cluster": ["python314"],
    "features": ["python314"],
    "limits": ["minimal"],
}


def parse_options() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        choices=SUITE_ENVIRONMENTS,
        metavar="SUITE",
        help=f"any of {', '.join(SUITE_ENVIRONMENTS)} (default: all but limits)",
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the rows whose title contains TEXT")
    parser.add_argument("--quick", action="store_true", help="check that each row runs, with one small sample")
    parser.add_argument("--output", type=Path, metavar="FILE", help="append each Markdown row to FILE when it is ready")
    parser.add_argument(
        "--environments", type=Path, metavar="DIR", help="keep the peers and downloads in DIR for later runs"
    )
    options = parser.parse_args()
    options.suites = options.suites or [suite for suite in SUITE_ENVIRONMENTS if suite != "limits"]
    return options


def run_suite(suite: str, environments_directory: Path, suite_directory: Path, variables: dict[str, str]) -> bool:
    """Run `suite` in the new `suite_directory` with additional `variables`, and return whether every row ran."""
    bin_directory = environments_directory / SUITE_ENVIRONMENTS[suite][0] / "bin"
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")} | {
        "PATH": f"{bin_directory}:{environments_directory}/programs/usr/bin:{os.environ['PATH']}",
        "TOOLRUN_CACHE_DIR": f"{environments_directory}/cache",
        "XDG_DATA_HOME": f"{suite_directory}-data",
        "XDG_CONFIG_HOME": f"{suite_directory}-config",
        "BENCH_ENVIRONMENTS": str(environments_directory),
    }
    suite_directory.mkdir()
    argv = [bin_directory / "python", "-B", Path(__file__).resolve().with_name(f"{suite}.py")]
    return subprocess.run(argv, cwd=suite_directory, env=env | variables).returncode == 0


def main() -> int:
    """Run the selected suites, and return a nonzero exit code if a row failed."""
    options = parse_options()
    with tempfile.TemporaryDirectory(prefix="toolrun-bench-") as directory_name:
        directory = Path(directory_name)
        environments_directory = (options.environments or directory / "environments").resolve()
        environments_directory.mkdir(parents=True, exist_ok=True)
        wheel = build_wheel(directory)
        for name in {name for suite in options.suites for name in SUITE_ENVIRONMENTS[suite]}:
            update_environment(environments_directory / name, wheel)
        fetch_programs(environments_directory / "programs")
        reset_cache(environments_directory / "cache")
        report_path = (options.output or directory / "report.md").resolve()
        report_path.touch()
        variables = {"BENCH_ONLY": options.only, "BENCH_QUICK": "1" * options.quick, "BENCH_REPORT": str(report_path)}
        failed_suites = []
        for suite in options.suites:
            print(f"\n## {suite}", flush=True)
            start_time = time.monotonic()
            if not run_suite(suite, environments_directory, directory / suite, variables):
                failed_suites.append(suite)
            print(f"{suite} took {time.monotonic() - start_time:.0f} s", flush=True)
        print(report_path.read_text())
    if failed_suites:
        print(f"Suites with a failed row: {', '.join(failed_suites)}", file=sys.stderr)
    return int(bool(failed_suites))


if __name__ == "__main__":
    sys.exit(main())
