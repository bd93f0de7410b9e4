"""`SecretMasker`: puts placeholders in a worker's start request, wherever it would carry the value of a secret.

Every grant reaches a worker through that request, so this covers each other route by which the same name or value is
granted: `Policy.env`, an env file, a stored grant, a package's record, a runtime's variables and pickled functions.
"""

import os
import pickle
import pickletools
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import asdict, replace

from toolrun.network.worker_secret import WorkerSecret
from toolrun.permissions.credentials import MIN_CREDENTIAL_LENGTH, PLACEHOLDER_PREFIX, resolve_secret_values
from toolrun.policy import Policy
from toolrun_worker.protocol.load_specs import ModulesSpec
from toolrun_worker.protocol.messages import StartRequest

_MIN_PLACEHOLDER_LENGTH = 24


def create_placeholder(value: str) -> str:
    """Return a random string that needs no quoting in a shell or a URL. Unless `value` is short, it is as long."""
    length = max(len(value.encode()), _MIN_PLACEHOLDER_LENGTH)
    return f"{PLACEHOLDER_PREFIX}{os.urandom(length).hex()}"[:length]


class SecretMasker:
    """The placeholders of one worker. The constructor raises `InvalidPolicy` if a secret has no valid value.

    Attributes:
        worker_secrets: The secrets of the policy, for the worker's egress proxy.
    """

    def __init__(self, policy: Policy, tool_name: str) -> None:
        values = resolve_secret_values(policy, tool_name)
        self._placeholders_by_name = {name: create_placeholder(value) for name, value in values.items()}
        # A URL contains the value percent-encoded. The longest form is first, because it may contain another value.
        forms = {form: name for name, value in values.items() for form in (value, quote(value), quote(value, safe=""))}
        self._placeholders_by_form = {
            form: self._placeholders_by_name[forms[form]] for form in sorted(forms, key=len, reverse=True)
        }
        self.worker_secrets = [
            WorkerSecret(
                name=name,
                placeholder=self._placeholders_by_name[name],
                value=values[name],
                hosts=tuple(secret.hosts),
                headers=tuple(secret.headers),
                query=tuple(secret.query),
            )
            for name, secret in policy.secrets.items()
        ]

    def mask_start_request(self, request: StartRequest) -> StartRequest:
        """Return a copy of `request` in which each secret's variable is its placeholder, and which has no value."""
        env = {name: self._mask_value(value) for name, value in request.env.items()}
        env |= {name.encode(): placeholder.encode() for name, placeholder in self._placeholders_by_name.items()}
        load_spec = request.load_spec
        if isinstance(load_spec, ModulesSpec):
            # Its other fields describe files that the worker can read.
            load_spec = replace(load_spec, pickled_functions=self._mask_pickle(load_spec.pickled_functions))
        else:
            load_spec = self._mask_value(load_spec)
        return replace(request, env=env, load_spec=load_spec)

    def _mask_value(self, value: Any) -> Any:
        match value:
            case str():
                return self._mask_text(value)
            case bytes():
                return self._mask_text(value.decode(errors="surrogateescape")).encode(errors="surrogateescape")
            case list() | tuple():
                return (list if isinstance(value, list) else tuple)(map(self._mask_value, value))
            case dict():
                return {key: self._mask_member(key, member) for key, member in value.items()}
            case Struct():
                return replace(value, **{name: self._mask_value(member) for name, member in asdict(value).items()})
        return value

    def _mask_member(self, key: object, member: Any) -> Any:
        if isinstance(key, str) and key in self._placeholders_by_name and isinstance(member, str):
            return self._placeholders_by_name[key]
        return self._mask_value(member)

    def _mask_text(self, text: str) -> str:
        for form, placeholder in self._placeholders_by_form.items():
            # A short value would match inside unrelated words.
            if len(form) >= MIN_CREDENTIAL_LENGTH or text.strip() == form:
                text = text.replace(form, placeholder)
        return text

    def _mask_pickle(self, data: bytes) -> bytes:
        """A registered function is pickled with its globals, such as `API_KEY = os.environ["API_KEY"]`."""
        if not any(form.encode() in data for form in self._placeholders_by_form):
            return data
        return b"".join(self._iterate_masked_opcodes(data))

    def _iterate_masked_opcodes(self, data: bytes) -> Iterator[bytes]:
        operations = list(pickletools.genops(data))
        end_offsets = [*(offset for _, _, offset in operations[1:]), len(data)]
        for (opcode, argument, offset), end_offset in zip(operations, end_offsets, strict=True):
            if isinstance(argument, str | bytes) and (masked_argument := self._mask_value(argument)) != argument:
                is_text = isinstance(argument, str)
                content = masked_argument.encode(errors="surrogatepass") if is_text else masked_argument
                yield (pickle.BINUNICODE8 if is_text else pickle.BINBYTES8) + len(content).to_bytes(8, "little")
                yield content
            # Frames are optional, and their lengths may have changed.
            elif opcode.name != "FRAME":
                yield data[offset:end_offset]
