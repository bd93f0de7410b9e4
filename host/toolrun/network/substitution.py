"""Replaces placeholders with the values of secrets in the head of a request. This module does no I/O."""

import base64
import binascii
from collections.abc import Sequence
from urllib.parse import quote, unquote_plus

from toolrun.network.echo_filter import build_replacements
from toolrun.network.response_filter import HeaderList
from toolrun.network.rules import NetworkRule
from toolrun.network.worker_secret import WorkerSecret

_MAX_BASIC_LENGTH = 8192
# Bounds the growth of a request that repeats a short placeholder of a long value.
_MAX_SUBSTITUTIONS_PER_FIELD = 4


class PreparedSecret:
    """A `WorkerSecret` in the forms that each request needs."""

    def __init__(self, secret: WorkerSecret) -> None:
        self.name = secret.name
        self.placeholder = secret.placeholder.encode()
        # The host's environment can hold bytes that are not UTF-8.
        self.value = secret.value.encode(errors="surrogateescape")
        self.rules = [NetworkRule.from_string(host) for host in secret.hosts]
        self.header_names = {name.lower().encode() for name in secret.headers}
        self.parameter_names = set(secret.query)
        self.echo_replacements = build_replacements(self.value, self.placeholder)


def substitute_headers(headers: HeaderList, secrets: Sequence[PreparedSecret]) -> tuple[HeaderList, dict[bytes, bytes]]:
    """Return `headers` with the values of `secrets`, and a map from each new Basic credential to the tool's."""
    substituted_headers = []
    basic_credentials: dict[bytes, bytes] = {}
    for name, value in headers:
        if header_secrets := [secret for secret in secrets if name.lower() in secret.header_names]:
            credentials = _decode_basic_credentials(value)
            if (new_credentials := _substitute_values(credentials, header_secrets)) != credentials:
                encoded_credentials = base64.b64encode(new_credentials)
                # A second header would only be a way to make the filter of the response larger.
                basic_credentials = basic_credentials or {encoded_credentials: base64.b64encode(credentials)}
                value = b"Basic " + encoded_credentials
            else:
                value = _substitute_values(value, header_secrets)
        substituted_headers.append((name, value))
    return substituted_headers, basic_credentials


def substitute_query(target: bytes, secrets: Sequence[PreparedSecret]) -> bytes:
    """Return the request target with the values of `secrets` in the query parameters that they name."""
    path, separator, query = target.partition(b"?")
    for secret in secrets:
        if secret.parameter_names and secret.placeholder in query:
            parameters = query.split(b"&")
            for index, parameter in enumerate(parameters):
                name, _, value = parameter.partition(b"=")
                # Some servers also split a query at `;`, which would put the value in another parameter.
                if value and b";" not in value and unquote_plus(name.decode("latin-1")) in secret.parameter_names:
                    value = value.replace(secret.placeholder, quote(secret.value, "").encode(), 1)
                    parameters[index] = name + b"=" + value
            query = b"&".join(parameters)
    return path + separator + query


def has_placeholder(target: bytes, headers: HeaderList, secret: PreparedSecret) -> bool:
    """Return whether the head of a request contains the placeholder of `secret`."""
    return secret.placeholder in target or any(
        secret.placeholder in value or secret.placeholder in _decode_basic_credentials(value) for _, value in headers
    )


def _substitute_values(text: bytes, secrets: Sequence[PreparedSecret]) -> bytes:
    for secret in secrets:
        text = text.replace(secret.placeholder, secret.value, _MAX_SUBSTITUTIONS_PER_FIELD)
    return text


def _decode_basic_credentials(header_value: bytes) -> bytes:
    """Return the `user:password` of Basic authentication, or no bytes for any other `header_value`."""
    if header_value[:6].lower() != b"basic " or len(header_value) > _MAX_BASIC_LENGTH:
        return b""
    try:
        return base64.b64decode(header_value[6:].strip(), validate=True)
    except binascii.Error:
        return b""
