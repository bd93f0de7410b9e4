"""Selects the hosts for which a credential that a tool lacks could be granted as a secret."""

import os
import re
from collections.abc import Iterable

from toolrun.network.rules import format_endpoint, parse_secret_host
from toolrun.permissions.credentials import is_credential_variable
from toolrun.policy import Policy

_MAX_SUGGESTED_HOSTS = 3
# AWS clients sign requests with the key, so a placeholder cannot stand for it.
_SIGNING_KEY_PATTERN = r"AWS_.*|.*(PRIVATE|SIGNING)_?KEY"


def suggest_secret_hosts(variable_name: str, policy: Policy, requested_hosts: Iterable[str]) -> tuple[str, ...]:
    """Return the hosts to offer for `variable_name`, most likely first. The result is empty if it is no credential.

    The candidates are those of `policy`, and the `requested_hosts` that the tool has asked for or tried to reach.
    """
    if (
        policy.network is True
        or not policy.isolate
        or not variable_name.isascii()
        or not variable_name.isidentifier()
        or not is_credential_variable(variable_name, os.environ.get(variable_name, ""))
        or re.fullmatch(_SIGNING_KEY_PATTERN, variable_name)
    ):
        return ()
    entries = (*requested_hosts, *policy.get_host_patterns(), *policy.get_secret_hosts())
    hosts = dict.fromkeys(filter(None, map(_get_secret_host, entries)))
    # OPENAI_API_KEY more likely belongs to api.openai.com than to api.example.com.
    name_words = set(variable_name.lower().split("_")) - {"api"}
    ranked_hosts = sorted(hosts, key=lambda host: name_words.isdisjoint(re.split(r"\W", host)))
    return tuple(ranked_hosts[:_MAX_SUGGESTED_HOSTS])


def _get_secret_host(network_entry: str) -> str | None:
    """Return the host pattern of `network_entry`, or None if a secret cannot have it."""
    try:
        pattern = parse_secret_host(network_entry).host_pattern
    except ValueError:
        return None
    return None if pattern.host == "all" else "*." * pattern.is_wildcard + format_endpoint(pattern.host, pattern.port)
