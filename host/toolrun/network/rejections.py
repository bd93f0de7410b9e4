"""How the proxy reports what it has rejected.

A report is one string, which becomes the target of a `DeniedAccess`. It has one of three forms:

- `HOST[:PORT]`: a destination that no grant allows.
- `METHOD HOST[:PORT]/PATH`: the HTTP rule that would allow a request.
- `HOST:PORT`, a tab and an explanation: a rejection that no entry of `Policy.network` would prevent.

A report never quotes a server's response or a request after substitution, because those can contain a secret.
"""

REASON_SEPARATOR = "\t"


class RejectionError(Exception):
    """The proxy does not forward a request or a response. The tool receives `status_code` and `reason` instead.

    `missing_rule` is the entry of `Policy.network` that would allow the request, if there is one.
    """

    def __init__(self, status_code: int, reason: str, missing_rule: str | None = None) -> None:
        super().__init__(reason)
        self.status_code = status_code
        self.reason = reason
        self.missing_rule = missing_rule


def format_report(endpoint: str, reason: str | None) -> str:
    """Return the report for `endpoint`, with the explanation `reason` if there is one."""
    return f"{endpoint}{REASON_SEPARATOR}{reason}" if reason else endpoint
