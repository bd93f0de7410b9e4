"""Defines which granted values are credentials, and finds the values of secrets.

A credential is the password of a URL, or a value of at least `MIN_CREDENTIAL_LENGTH` characters that is not a path and
whose name has a word such as KEY, TOKEN, SECRET, PASSWORD or CREDENTIAL. The definition does not depend on the file
system, so it gives the same result on every machine.
"""

import os
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from toolrun.errors import InvalidPolicy
from toolrun.policy import Policy
from toolrun.secret import parse_secret_value
from toolrun_worker.protocol.load_specs import CREDENTIALS_FIELD, SETTINGS_FIELDS

MIN_CREDENTIAL_LENGTH = 8
# Followed by random hexadecimal digits, this is the placeholder of a secret, which is not a credential.
PLACEHOLDER_PREFIX = "toolrun_"

# KEY and PASS also end unrelated words, such as MONKEY and BYPASS, so they match only after a known prefix.
_CREDENTIAL_WORD_PATTERN = (
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL"
    r"|(?<![A-Z])(API|APP|ACCESS|AUTH|SECRET|PRIVATE|MASTER|DB)?(KEY|PASS|PWD|PAT))S?(?![A-Z])"
)
_PATH_PATTERN = r"(~|\.\.?)?/.*|[\w./-]+\.(json|pem|key|crt|p8|p12|pfx|txt|toml|ya?ml|ini|env)"
# One base64 key in 64 starts with a slash.
_BASE64_PATTERN = r"(?=.*[A-Z])(?=.*[0-9+=])[A-Za-z0-9+/]{20,}=*"
# The second alternative accepts a password with an unescaped slash, as database drivers do.
_URL_PASSWORD_PATTERN = r"://[^\s/:]*:(?:([^\s/]+)@|(?!\d+[/?#,])([^\s@]+)@)|[?&;](?i:password)=([^\s&;]+)"


class ConfiguredValue(str):
    """The value of a variable from a flag, a policy file, an env file or a stored grant, as opposed to from code."""

    __slots__ = ()


class EnvFileValue(ConfiguredValue):
    """The value of a variable from the env file at the real path `path`."""

    path: str


class SecretFilePath(str):
    """A real path that toolrun has added to `Policy.deny`, because the file contains the value of a secret."""

    __slots__ = ()


class UnreadableCredential(str):
    """A credential that a worker may be unable to read, such as a secret. It is redacted only where it is complete.

    If a truncated value were redacted too, code that sees its own redacted output could guess it piece by piece.
    """

    __slots__ = ()


def find_credentials(variables: Mapping[str, str]) -> frozenset[str]:
    """Return the credentials in `variables`, which maps names to granted values."""
    return frozenset(
        credential
        for name, value in variables.items()
        for credential in _iterate_credentials(name, value)
        if not re.fullmatch(f"{PLACEHOLDER_PREFIX}[0-9a-f]{{16,}}", credential)
    )


def find_policy_credentials(policy: Policy) -> frozenset[str]:
    """Return the credentials that `policy` grants. A variable without a value has the host's current value."""
    variables = {
        name: os.environ.get(name, "") if value is None else value for name, value in policy.get_env_variables().items()
    }
    secret_values = find_secret_values(policy)
    if secret_values:
        # Imported here for start-up time.
        from urllib.parse import unquote

        # The tool receives a placeholder wherever a variable contains the value of a secret.
        variables = {
            name: text
            for name, text in variables.items()
            if not any(value in text or value in unquote(text) for value in secret_values)
        }
    return find_credentials(variables).union(map(UnreadableCredential, secret_values))


def find_code_credentials(policy: Policy) -> frozenset[str]:
    """Return the credentials whose values a program passed to `policy`. They identify a tenant."""
    return find_credentials(
        {
            name: value
            for name, value in policy.get_env_variables().items()
            if value is not None and not isinstance(value, ConfiguredValue)
        }
    ).union(filter(None, map(partial(_find_code_secret_value, policy), policy.secrets)))


def find_package_credentials(record: Mapping[str, Any]) -> frozenset[str]:
    """Return the credentials in the credentials field and the settings of a package's `record`, at any depth."""
    credentials: set[str] = set()
    stack = [(name, record.get(name)) for name in (CREDENTIALS_FIELD, *SETTINGS_FIELDS)]
    while stack:
        name, value = stack.pop()
        if isinstance(value, str):
            credentials.update(_iterate_credentials(name, value))
        elif isinstance(value, Mapping):
            stack += ((f"{name}.{key}", member) for key, member in value.items())
        elif isinstance(value, list | tuple):
            stack += ((name, member) for member in value)
    return frozenset(credentials)


def resolve_secret_values(policy: Policy, tool_name: str | None = None) -> dict[str, str]:
    """Return the value of each secret of `policy`, by name. Raise `InvalidPolicy` if one is missing or invalid."""
    values = {}
    for name in policy.secrets:
        if (value := _find_secret_value(policy, name)) is None:
            raise InvalidPolicy(
                f"The secret `{name}` has no value. Set the variable {name}, or pass `--env-file` or "
                "`Secret(value=...)`.",
                tool=tool_name,
            )
        try:
            values[name] = parse_secret_value(value, f"The value of the secret `{name}`")
        except InvalidPolicy as error:
            raise InvalidPolicy(str(error), tool=tool_name) from None
    return values


def find_secret_values(policy: Policy) -> set[str]:
    """Return the unvalidated values of those secrets of `policy` that have one."""
    return {(_find_secret_value(policy, name) or "").strip() for name in policy.secrets} - {""}


def is_credential_variable(name: str, value: str) -> bool:
    """Return whether `name` is that of a credential, and `value`, which may be empty, is not a path."""
    return _has_credential_word(name) and not _is_path(name, value)


def _find_secret_value(policy: Policy, name: str) -> str | None:
    """Return the unvalidated value of the secret `name`: its own, or that in `policy.env`, or the host's variable.

    An env file supplies its values through `policy.env`.
    """
    candidates = policy.secrets[name].value, policy.get_env_variables().get(name), os.environ.get(name)
    return next((value for value in candidates if value is not None), None)


def _find_code_secret_value(policy: Policy, name: str) -> str | None:
    value = policy.secrets[name].value or policy.get_env_variables().get(name)
    return None if value is None or isinstance(value, ConfiguredValue) else value.strip()


def _iterate_credentials(name: str, value: str) -> Iterator[str]:
    value = value.strip()
    if "://" in value:
        # Imported here for start-up time.
        from urllib.parse import unquote

        for password in map("".join, re.findall(_URL_PASSWORD_PATTERN, value)):
            yield from (password, unquote(password))
    if len(value) >= MIN_CREDENTIAL_LENGTH and is_credential_variable(name, value):
        yield value


def _has_credential_word(name: str) -> bool:
    snake_case_name = name if name.isupper() else re.sub("(?<=[a-z])(?=[A-Z])", "_", name)
    return re.search(_CREDENTIAL_WORD_PATTERN, snake_case_name.upper()) is not None


def _is_path(name: str, value: str) -> bool:
    if name.upper().endswith(("_FILE", "_PATH", "_DIR")):
        return True
    return re.fullmatch(_PATH_PATTERN, value) is not None and not re.fullmatch(_BASE64_PATTERN, value)
