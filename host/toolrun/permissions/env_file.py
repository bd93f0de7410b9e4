"""Parses `--env-file`. The host reads the variables, so the tool needs no read access to the file."""

import io
import os
from dataclasses import replace

from dotenv.parser import parse_stream

from toolrun.errors import InvalidPolicy
from toolrun.permissions.config_files import read_config_file
from toolrun.permissions.credentials import EnvFileValue
from toolrun.permissions.permission import Permission
from toolrun.policy import Policy
from toolrun_worker.paths import is_under_any, resolve_symlinks


def apply_env_files(policies: list[Policy], paths: list[str], flag_permissions: list[Permission]) -> list[Policy]:
    """Return `policies` with the variables of the env files at `paths`.

    If `flag_permissions` names environment variables, only those are added. Otherwise all are, except the secrets of
    another policy. In both cases, a policy gets the values of its own secrets, which a worker receives as placeholders.
    """
    variables: dict[str, EnvFileValue] = {}
    for path in paths:
        for name, value in read_env_file(path).items():
            variables[name] = EnvFileValue(value)
            variables[name].path = os.path.realpath(os.path.expanduser(path))
    selected_names = {permission.target for permission in flag_permissions if permission.kind == "env"} or (
        variables.keys() - {name for policy in policies for name in policy.secrets}
    )

    def add_variables(policy: Policy) -> Policy:
        values = {name: value for name, value in variables.items() if name in selected_names or name in policy.secrets}
        return replace(policy, env=policy.get_env_variables() | values)

    return list(map(add_variables, policies))


def read_env_file(path: str) -> dict[str, str]:
    """Return the variables in an env file.

    The file may be untrusted, so neither `${NAME}` nor a bare `NAME` reads the host's environment.
    """
    path = os.path.expanduser(path)
    text = read_config_file(path, "env file")
    _reject_escaping_symlink(path)
    variables = {}
    for name, value, (source, line_number), is_malformed in parse_stream(io.StringIO(text)):
        if is_malformed or (value is not None and ("=" in (name or "") or "\0" in source)):
            # The parser's line number is that of the first blank line before the entry.
            line_number += source.removesuffix(source.lstrip()).count("\n")
            # The message omits the line's content, which may be a secret.
            raise InvalidPolicy(f"{path}, line {line_number}: expected NAME=VALUE, with balanced quotes.")
        if name and value is not None:
            variables[name] = value
    return variables


def _reject_escaping_symlink(path: str) -> None:
    """An untrusted repository can contain `.env -> ~/.aws/credentials` and instruct the user to pass `.env`."""
    cwd, symlinks = os.getcwd(), dict[str, str]()
    real_path = resolve_symlinks(os.path.join(cwd, path), symlinks)
    if not is_under_any(real_path, [cwd]) and any(is_under_any(symlink, [cwd]) for symlink in symlinks):
        raise InvalidPolicy(
            f"Cannot use the env file {path}: it resolves through a symlink to {real_path}, outside the working "
            "directory. To use that file, pass the resolved path."
        )
