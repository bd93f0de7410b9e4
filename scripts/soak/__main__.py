"""Soak test: use every feature from concurrent callers, inject faults, verify each outcome, and check for leaks.

    python -m scripts.soak [--seconds N] [--kills N] [--seed N]

The seed determines the sequence of steps of each caller. The interleaving of the callers is not deterministic.
"""

import argparse
import ctypes
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

from .api_server import run_api_server
from .host import CALLER_CLASSES
from .resources import find_remnants

_PACKAGE_DIRECTORY = Path(__file__).resolve().parent
_PR_SET_CHILD_SUBREAPER = 36
_MAX_KILL_DELAY_SECONDS = 1.0


def create_project(directory: Path) -> dict[str, str]:
    """Copy the project to `directory`. Return an environment that redirects toolrun's directories into it."""
    shutil.copytree(_PACKAGE_DIRECTORY / "project", directory, dirs_exist_ok=True)
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    names_by_variable = {
        "TMPDIR": "tmp",
        "XDG_DATA_HOME": "data",
        "XDG_CONFIG_HOME": "config",
        "TOOLRUN_CACHE_DIR": "cache",
    }
    for variable, name in names_by_variable.items():
        (directory / name).mkdir()
        env[variable] = str(directory / name)
    return env | {"PYTHONPATH": os.pathsep.join([str(_PACKAGE_DIRECTORY.parent), *sys.path[1:]])}


def start_host(mode: str, seed: int, options: argparse.Namespace, env: dict[str, str]) -> subprocess.Popen[bytes]:
    argv = [sys.executable, "-Pm", "soak.host", mode, *map(str, (seed, options.seconds, options.fault_rate))]
    return subprocess.Popen(argv, env=env, stdout=subprocess.PIPE if mode == "endless" else None)


def kill_hosts(options: argparse.Namespace, env: dict[str, str]) -> bool:
    """Start hosts, and kill each while all of its callers are running. Return whether nothing remained of any."""
    for seed in range(options.seed, options.seed + options.kills):
        with start_host("endless", seed, options, env) as host:
            try:
                host.stdout.readline()
                time.sleep(random.Random(seed).uniform(0, _MAX_KILL_DELAY_SECONDS))
                if host.poll() is not None:
                    return False
            finally:
                host.kill()
        if remnants := find_remnants():
            print(f"The killed host with seed {seed} left:", *remnants, sep="\n")
            return False
    print(f"Killed hosts: {options.kills}. No process or temporary file remained.")
    return True


def main() -> int:
    """Run the soak test, and return a nonzero exit code if an outcome was wrong or a resource leaked."""
    features = [caller_class.FEATURE for caller_class in CALLER_CLASSES]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=300, help="extended until each fault has been injected")
    parser.add_argument("--kills", type=int, default=10, help="the number of hosts to kill afterwards")
    parser.add_argument("--fault-rate", type=float, default=0.01, help="the fraction of steps that have a fault")
    parser.add_argument("--features", nargs="+", choices=features, default=features)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if not 0 < options.fault_rate <= 1:
        parser.error("--fault-rate must be greater than 0 and at most 1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Orphans then remain descendants of this process.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with tempfile.TemporaryDirectory(prefix="toolrun-soak-") as directory, chdir(directory):
        env, certificate_path = create_project(Path(directory)), Path(directory, "server.pem")
        with run_api_server(certificate_path) as port:
            env["SSL_CERT_FILE"], env["API_AUTHORITY"] = str(certificate_path), f"localhost:{port}"
            env["SOAK_FEATURES"] = " ".join(options.features)
            return start_host("measure", options.seed, options, env).wait() or not kill_hosts(options, env)


if __name__ == "__main__":
    sys.exit(main())
