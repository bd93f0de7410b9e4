"""Reads the user's index, proxy and certificate settings for uv, from environment variables and uv.toml files.

Only the settings that are listed here are passed to uv. A project's own configuration files are never read.
"""

import os
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import platformdirs

from toolrun_runtimes.directories import get_user_directory
from toolrun_runtimes.file_io import parse_toml, read_project_text

# Settings that determine which packages are available.
_INDEX_VARIABLES = (
    *("UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS"),
    *("UV_INDEX_STRATEGY", "UV_EXCLUDE_NEWER", "UV_TORCH_BACKEND", "UV_PROXY_INDEX", "UV_DEFAULT_INDEX_IS_PROXY"),
)
_INDEX_KEYS = (
    *("index", "index-url", "extra-index-url", "find-links", "no-index"),
    *("index-strategy", "exclude-newer", "exclude-newer-package", "torch-backend", "proxy-index"),
)
# Settings for connecting and authenticating to an index or a git server.
_ACCESS_VARIABLE_PATTERN = (
    r"HOME|PATH|TZ|NETRC|XDG_(CONFIG|DATA)_HOME|SSL_(CERT_FILE|CERT_DIR|CLIENT_CERT)|(?i:(https?|all|no)_proxy)"
    r"|SSH_AUTH_SOCK|GIT_(SSH|SSH_COMMAND|ASKPASS|SSL_\w+|CONFIG_\w+)|UV_(PROXY_)?INDEX_\w+"
    r"|UV_(HTTP_\w+|NATIVE_TLS|SYSTEM_CERTS|TLS_CA_STORE|GIT_LFS|INSECURE_HOST|KEYRING_PROVIDER|CREDENTIALS_DIR|OFFLINE)"
)
_ACCESS_KEYS = (
    *("native-tls", "system-certs", "tls-ca-store", "allow-insecure-host", "keyring-provider", "offline"),
    *("http-proxy", "https-proxy", "no-proxy"),
)
# Settings that may contain relative paths, which must be made absolute because uv runs in a different working
# directory. Each variable maps to its list separator, or to NUL if it has a single value.
_PATH_VARIABLE_SEPARATORS = {
    **dict.fromkeys(("UV_DEFAULT_INDEX", "UV_INDEX_URL", "NETRC", "SSL_CERT_FILE", "SSL_CLIENT_CERT"), "\0"),
    "UV_INDEX": " ",
    "UV_EXTRA_INDEX_URL": " ",
    "UV_FIND_LINKS": ",",
    "SSL_CERT_DIR": ":",
}
_PATH_KEYS = ("index", "index-url", "extra-index-url", "find-links")


def get_uv_env() -> dict[str, str]:
    """Return the host's environment variables that uv may receive."""
    return {
        name: _resolve_variable(name)
        for name in os.environ
        if name in _INDEX_VARIABLES or re.fullmatch(_ACCESS_VARIABLE_PATTERN, name)
    }


def load_uv_config(keys: tuple[str, ...] = _INDEX_KEYS + _ACCESS_KEYS) -> dict[str, Any]:
    """Return the settings in `keys`, merged from the system's uv.toml and the user's."""
    settings: dict[str, Any] = {}
    for path in _find_config_files():
        document = _parse_config_file(path, os.stat(path).st_ctime_ns)
        for table in (document, document.get("pip", {})):
            for key in filter(table.__contains__, keys):
                value = _make_paths_absolute(table[key], os.path.dirname(path)) if key in _PATH_KEYS else table[key]
                # As in uv, tables are merged and lists are concatenated, with the higher-precedence items first.
                if isinstance(value, dict):
                    value = settings.get(key, {}) | value
                settings[key] = value + settings.get(key, []) if isinstance(value, list) else value
    return settings


def get_index_identity() -> str:
    """Return a cache key component for the index settings. It omits credentials, so it survives their rotation."""
    settings = [*map(_resolve_variable, _INDEX_VARIABLES), load_uv_config(_INDEX_KEYS)]
    return re.sub(r"://[^/\s]*@", "://", repr(settings))


def _find_config_files() -> list[str]:
    """Return the system and user configuration files that uv would read, in order of increasing precedence."""
    if configured_path := os.environ.get("UV_CONFIG_FILE"):
        return _find_first_readable([os.path.abspath(configured_path)])
    if _is_flag_enabled("UV_NO_CONFIG"):
        return []
    directories = [*platformdirs.site_config_dir("uv", multipath=True).split(os.pathsep), "/etc/uv"]
    system_paths = (
        [] if _is_flag_enabled("UV_NO_SYSTEM_CONFIG") else [f"{directory}/uv.toml" for directory in directories]
    )
    return _find_first_readable(system_paths) + _find_first_readable([f"{get_user_directory('config', 'uv')}/uv.toml"])


def _find_first_readable(paths: list[str]) -> list[str]:
    return [path for path in paths if os.access(path, os.R_OK)][:1]


def _is_flag_enabled(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true", "t", "yes", "y", "on")


def _resolve_variable(name: str) -> str:
    """Return the value of the environment variable `name`, with its relative paths made absolute."""
    value = os.environ.get(name, "")
    if separator := _PATH_VARIABLE_SEPARATORS.get(name):
        locations = _make_paths_absolute(value.split(separator), os.curdir, as_url=separator in " ,")
        return separator.join(locations)
    return value


def _make_paths_absolute(setting: Any, base_directory: str, as_url: bool = False) -> Any:
    """Resolve each relative path in `setting` against `base_directory`.

    `setting` is a URL, a path, `NAME=PATH`, an index table or a list of those. `as_url` converts the paths to `file:`
    URLs, so that a space or a comma in a directory name is not mistaken for a list separator.
    """
    if isinstance(setting, list):
        return [_make_paths_absolute(location, base_directory, as_url) for location in setting]
    if isinstance(setting, dict):
        return {
            key: _make_paths_absolute(value, base_directory) if key == "url" else value
            for key, value in setting.items()
        }
    if not isinstance(setting, str) or not (match := re.fullmatch(r"([\w.-]+=)?([^/:=~][^:=]*)", setting)):
        return setting
    path = Path(os.path.abspath(os.path.join(base_directory, match[2])))
    return f"{match[1] or ''}{path.as_uri() if as_url else path}"


@lru_cache(4)
def _parse_config_file(path: str, ctime_ns: int) -> dict[str, Any]:
    """Parse the TOML file at `path`. `ctime_ns` is used only as part of the cache key."""
    return parse_toml(read_project_text(Path(path)), Path(path))
