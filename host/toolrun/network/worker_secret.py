"""`WorkerSecret`: a secret as the egress proxy of one worker receives it."""

from msgspec import Struct


class WorkerSecret(Struct, frozen=True, kw_only=True):
    """A secret's value, the placeholder that one worker has instead, and where the proxy may substitute it.

    Attributes:
        name: The name of the environment variable.
        placeholder: Random ASCII that needs no escaping in a URL. If it has as many bytes as `value`, a response can
            keep its `Content-Length`.
        value: The real value. It is not empty and has no control characters.
        hosts: Host patterns and HTTP rules that `parse_secret_host` accepts.
        headers: The names of the request headers in which the placeholder is replaced, in any case.
        query: The names of the query parameters in which the placeholder is replaced.
    """

    name: str
    placeholder: str
    value: str
    hosts: tuple[str, ...]
    headers: tuple[str, ...]
    query: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"WorkerSecret(name={self.name!r}, hosts={self.hosts!r})"

    def __rich_repr__(self) -> list[tuple[str, object]]:
        # The inherited method would show `value` in the tracebacks that rich prints.
        return [("name", self.name), ("hosts", self.hosts)]
