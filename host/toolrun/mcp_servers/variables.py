"""Expands the variables of a `ServerEntry`, and reads its `envFile`.

An entry gets only what its policy grants the server anyway: a variable needs an `env` grant, and a file a `read` grant.
"""

import os
import re
from collections.abc import Callable

from msgspec.structs import replace

from toolrun.errors import InvalidPolicy
from toolrun.mcp_servers.config import ServerEntry
from toolrun.permissions.env_file import read_env_file
from toolrun.permissions.path_grants import PathGrants
from toolrun.permissions.protected_paths import find_denied_paths
from toolrun.permissions.secret_suggestions import suggest_secret_hosts
from toolrun.policy import Policy
from toolrun.results import format_secret_suggestion
from toolrun_runtimes.formatting import quote_shell_argument
from toolrun_runtimes.launch import SetupFailure
from toolrun_worker.paths import is_under_any, open_without_symlinks

# Any other `${...}`, such as `${1}` in a shell script, is not a variable of the configuration.
_VARIABLE = re.compile(
    r"\$\{(?:input:(?P<input>[\w.-]+)|(?:env:)?(?P<name>[A-Za-z_]\w*|/)(?::-(?P<default>[^{}]*))?)\}"
)


def list_required_variables(entry: ServerEntry) -> list[str]:
    """Return the names of the environment variables to which `entry` refers."""
    matches = [match for value in entry.list_values() for match in _VARIABLE.finditer(value)]
    return [name for name in dict.fromkeys(map(_get_variable_name, matches)) if name not in _get_predefined_values("")]


def find_env_file(entry: ServerEntry, workspace_directory: str) -> str | None:
    """Return the absolute path of the `envFile` of `entry`, if it has one. Environment variables stay unexpanded."""
    if not entry.env_file:
        return None
    values = _get_predefined_values(workspace_directory)
    path = _VARIABLE.sub(lambda match: values.get(_get_variable_name(match), match[0]), entry.env_file)
    return os.path.join(workspace_directory, os.path.expanduser(path))


def expand_entry(entry: ServerEntry, workspace_directory: str, policy: Policy, cwd: str) -> ServerEntry:
    """Return `entry` without variables, with absolute paths, and with the variables of its `envFile` in `env`.

    A secret becomes its name between two NUL characters, which the worker replaces with the placeholder.

    Raises:
        SetupFailure: `policy` does not grant a variable or the file, or one of them does not exist.
    """
    secret_names = set(policy.secrets)
    expand = _create_expander(entry, workspace_directory, policy, secret_names)
    env = {name: expand(value) for name, value in entry.env.items() if name not in secret_names}
    if env_file := find_env_file(replace(entry, env_file=expand(entry.env_file or "")), workspace_directory):
        file_variables = _read_granted_env_file(env_file, policy, cwd)
        env = {name: value for name, value in file_variables.items() if name not in secret_names} | env
    server_cwd = entry.cwd and os.path.normpath(os.path.join(cwd, os.path.expanduser(expand(entry.cwd))))
    return ServerEntry(
        os.path.expanduser(expand(entry.command)), tuple(map(expand, entry.args)), env, server_cwd or None, env_file
    )


def _create_expander(
    entry: ServerEntry, workspace_directory: str, policy: Policy, secret_names: set[str]
) -> Callable[[str], str]:
    granted_variables = policy.get_env_variables()
    values = {name: os.environ.get(name) if value is None else value for name, value in granted_variables.items()}
    values |= {name: f"\0{name}\0" for name in secret_names}
    values |= _get_predefined_values(workspace_directory)

    def get_value(match: re.Match[str]) -> str:
        name, default = _get_variable_name(match), match["default"]
        # The default must not silently replace a value that the user has set.
        if name not in values and (default is None or name in os.environ):
            names = [name for name in list_required_variables(entry) if name not in values]
            flags = " ".join(f"--allow-env {name}" for name in names)
            suggestions = [
                f"{format_secret_suggestion(name, hosts)} "
                for name in names
                if (hosts := suggest_secret_hosts(name, policy, ()))
            ]
            lead = f"{''.join(suggestions)}Or allow" if suggestions else "Allow"
            raise SetupFailure(
                f"its configuration refers to `{match[0].partition(':-')[0].rstrip('}')}}}`, which is not granted. "
                f"{lead} it with `{flags}`, or `Policy(env={names!r})`."
            )
        if values.get(name) is None and default is None:
            raise SetupFailure(f"its configuration refers to `{match[0]}`, but the variable {name} is not set. Set it.")
        return values.get(name) or default or ""

    return lambda text: _VARIABLE.sub(get_value, text)


def _get_variable_name(match: re.Match[str]) -> str:
    """VS Code prompts for `${input:api-key}`. Here it is the variable `API_KEY`."""
    return match["name"] or re.sub(r"\W", "_", match["input"]).upper()


def _get_predefined_values(workspace_directory: str) -> dict[str, str]:
    return {
        "workspaceFolder": workspace_directory,
        "workspaceFolderBasename": os.path.basename(workspace_directory),
        **dict.fromkeys(("userHome", "HOME"), os.path.expanduser("~")),
        **dict.fromkeys(("pathSeparator", "/"), "/"),
    }


def _read_granted_env_file(path: str, policy: Policy, cwd: str) -> dict[str, str]:
    if "\0" in path:
        raise SetupFailure("the path of its `envFile` refers to a secret. Remove that variable from the path.")
    grants, real_path = PathGrants(policy, cwd), os.path.realpath(path)
    grants.remove_unused_placeholders()
    if not is_under_any(real_path, [*grants.readable_paths, *grants.writable_paths]):
        raise SetupFailure(
            f"its configuration has the `envFile` {real_path}, which is not granted. Allow it with "
            f"`--allow-read {quote_shell_argument(real_path)}`, or `Policy(read=[{real_path!r}])`."
        )
    if is_under_any(real_path, find_denied_paths(policy, cwd, [real_path])):
        raise SetupFailure(f"its `envFile` {real_path} is protected by `deny`. Pass the variables with `--env-file`.")
    # A tool with a write grant could replace the file with a symlink or a FIFO after the check.
    fd = open_without_symlinks(real_path)
    descriptor_path = f"/proc/self/fd/{fd}"
    try:
        if not os.path.isfile(descriptor_path):
            raise SetupFailure(f"its `envFile` {real_path} is not a regular file.")
        return read_env_file(descriptor_path)
    except InvalidPolicy as error:
        raise SetupFailure(str(error).replace(descriptor_path, real_path)) from None
    finally:
        os.close(fd)
