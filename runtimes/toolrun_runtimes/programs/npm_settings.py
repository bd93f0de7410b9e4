"""Finds the user's Node and npm, and the registry, proxy and certificate settings that npm may receive."""

import os
import re
from contextlib import suppress
from pathlib import Path

from toolrun_runtimes.directories import is_trusted_location, list_untrusted_directories
from toolrun_runtimes.file_io import read_project_text
from toolrun_runtimes.launch import DEFAULT_PATH, SetupFailure
from toolrun_runtimes.programs.npm_types import NodeInstallation
from toolrun_runtimes.programs.program import ProgramUnavailable
from toolrun_runtimes.programs.search import get_search_directories, is_executable_file
from toolrun_worker.paths import is_under_any

_VARIABLE_PATTERN = (
    r"HOME|TZ|NODE_(EXTRA_CA_CERTS|USE_SYSTEM_CA)|SSL_CERT_(FILE|DIR)|(?i:(https?|no)_proxy"
    r"|npm_config_((@.+:)?registry|//.+|_auth\w*|(user|global)config|prefix|ca|cafile|cert|key|strict.ssl"
    r"|(https.|no)?proxy|offline|before|min.release.age.*|fetch..+|replace.registry.host))"
)
_PATH_VARIABLE_PATTERN = r"NODE_EXTRA_CA_CERTS|SSL_CERT_FILE|(?i:npm_config_((user|global)config|prefix|cafile))"


def find_node_installation(launcher: str, cwd: str) -> NodeInstallation:
    """Return the Node and npm for `launcher`, which is `npx` or an absolute path of it.

    Both run outside the sandbox. So they come from `PATH`, or from nvm's directory if `launcher` is in it, and never
    from a working directory.
    """
    directories = [*get_search_directories(), *DEFAULT_PATH.split(":")]
    nvm_directory = os.path.realpath(os.path.expanduser(os.environ.get("NVM_DIR") or "~/.nvm"))
    if launcher.startswith("/"):
        directory = os.path.realpath(os.path.dirname(launcher))
        if is_under_any(directory, [nvm_directory]) or directory in map(os.path.realpath, directories):
            directories.insert(0, directory)
    untrusted_directories = list_untrusted_directories(cwd)
    # `npm run` puts the `node_modules/.bin` of every parent directory on `PATH`.
    for directory in (item for item in directories if not item.endswith("/node_modules/.bin")):
        if is_executable_file(node_path := f"{directory}/node") and is_trusted_location(
            node_path, untrusted_directories
        ):
            npm_script = os.path.realpath(f"{directory}/npm")
            if not npm_script.endswith("/npm-cli.js"):
                npm_script = os.path.realpath(Path(node_path).resolve() / "../../lib/node_modules/npm/bin/npm-cli.js")
            if os.path.isfile(npm_script) and is_trusted_location(npm_script, untrusted_directories):
                return NodeInstallation(node_path, npm_script)
    raise ProgramUnavailable(
        "npx needs `node` and `npm`, which were not found on PATH outside the working directory. "
        "Install Node.js, or add its `bin` directory to PATH."
    )


def get_npm_env() -> dict[str, str]:
    """Return the host's variables that npm may receive: its own settings, and those that the user's npmrc names."""
    referenced_names = re.findall(r"\$\{(\w+)\??\}", _read_user_config())
    return {
        name: os.path.abspath(os.path.expanduser(value))
        if value and re.fullmatch(_PATH_VARIABLE_PATTERN, name)
        else value
        for name, value in os.environ.items()
        if re.fullmatch(_VARIABLE_PATTERN, name) or name in referenced_names
    }


def allows_remote_tarballs() -> bool:
    """Return whether the user has explicitly set `allow-remote=all`, which lets a package choose a URL to download."""
    settings = [
        f"{name[len('npm_config_') :]}={value}"
        for name, value in os.environ.items()
        if name.lower().startswith("npm_config_")
    ]
    return re.search(r"(?mi)^\s*allow[-_]remote\s*=\s*all\s*$", "\n".join([*settings, _read_user_config()])) is not None


def get_registry_identity() -> str:
    """Return a cache key component for the registry settings. It omits credentials, so it survives their rotation."""
    settings = sorted(item for item in os.environ.items() if re.fullmatch("(?i)npm_config_.*registry", item[0]))
    settings += re.findall(r"(?m)^\s*((?:@\S+:)?registry)\s*=\s*(\S+)", _read_user_config())
    return re.sub(r"://[^/\s]*@", "://", repr(settings))


def _read_user_config() -> str:
    path = os.environ.get("npm_config_userconfig") or os.environ.get("NPM_CONFIG_USERCONFIG")  # noqa: SIM112
    with suppress(SetupFailure):
        return read_project_text(Path(os.path.expanduser(path or "~/.npmrc")))
    return ""
