"""The immutable records that `Executor` returns and passes to hooks."""

from typing import Any, Literal

from msgspec import Struct

from toolrun_runtimes.formatting import escape_control_characters, quote_shell_argument

# The `Policy` fields that grant access. Limits and `isolate` are excluded, so a stored grant cannot change them.
PermissionKind = Literal["read", "write", "network", "env", "secrets"]
PERMISSION_FLAGS: dict[PermissionKind, str] = {
    "read": "--allow-read",
    "write": "--allow-write",
    "network": "--allow-net",
    "env": "--allow-env",
    "secrets": "--allow-secret",
}


def format_secret_suggestion(name: str, hosts: tuple[str, ...]) -> str:
    """Return the sentences that offer the variable `name` as a secret for the first of `hosts`."""
    host, *other_hosts = hosts
    alternatives = f", and it also uses {', '.join(other_hosts)}" if other_hosts else ""
    return (
        f"Let it use the value without reading it, with `--allow-secret {quote_shell_argument(f'{name}@{host}')}`, or "
        f"`Policy(secrets={{{name!r}: Secret(hosts=[{host!r}])}})` (DANGER: the tool chose the host{alternatives}. "
        "Check that the credential belongs to it)."
    )


class Denial(Struct, frozen=True):
    """An access that the sandbox blocked. `str(denial)` describes it and names the grant that would allow it.

    The tool's process reports the access, so a malicious tool can suggest any grant.

    Attributes:
        tool: The name of the tool.
        kind: The `Policy` field that would allow the access, or `"deny"` if `Policy.deny` forbids it.
        target: The path, network endpoint or environment variable that the tool tried to access.
        grant: The narrowest value to add to that field. It is empty for `"deny"`, because no grant overrides that.
        missing: Whether the tool tried to read a path that does not exist on the host either.
        secret_hosts: For a variable that is a credential, the hosts for which it could be granted as a `Secret`
            instead, most likely first.
        reason: Why the egress proxy refused or could not complete a request, or why no grant would help. If it is
            set, `grant` is empty.
    """

    tool: str
    kind: PermissionKind | Literal["deny"]
    target: str
    grant: str
    missing: bool = False
    secret_hosts: tuple[str, ...] = ()
    reason: str = ""

    def __str__(self) -> str:
        target = self.target if self.target.isprintable() else ascii(self.target)
        # A full stop follows it in the message.
        target += "/" * (target in (".", ".."))
        if self.kind == "deny":
            cause = self.reason or "No grant overrides `--deny` or `Policy(deny=...)`."
            return escape_control_characters(f"`{self.tool}` tried to access {target}, which `deny` protects. {cause}")
        grant = quote_shell_argument(self.grant)
        action = {"network": "reach", "env": "read the variable"}.get(self.kind, self.kind)
        flag = f"{PERMISSION_FLAGS[self.kind]}{'=' if grant.startswith('-') else ' '}{grant}"
        suggestion = f"Allow it with `{flag}`, or `Policy({self.kind}=[{self.grant!r}])`."
        if self.reason:
            suggestion = self.reason
        elif self.kind == "read" and self.grant.endswith(".env"):
            suggestion = f"Pass that file's variables with `--env-file {grant}`, or `Policy(env={{...}})`."
        elif self.secret_hosts:
            secret_suggestion = format_secret_suggestion(self.grant, self.secret_hosts)
            suggestion = f"{secret_suggestion} To let it read the value, use `{flag}`."
        elif self.missing:
            suggestion = (
                f"It does not exist. Once it does, allow it with `{flag}`. If the tool creates it, use `--allow-write`."
            )
        return escape_control_characters(f"`{self.tool}` tried to {action} {target}. {suggestion}")


class Result(Struct, frozen=True):
    """The outcome of a successful call.

    Attributes:
        value: The tool's return value. Unlike in the other attributes, credentials in it are not redacted.
        stdout: The standard output captured during the call.
        stderr: The standard error captured during the call.
        seconds: The duration of the call.
        denied: The accesses that the sandbox blocked during the call.
        images: The images that the call displayed or returned, each as the content of a file such as a PNG.
        files: In a workspace, the relative paths of the files that the call created or changed.
    """

    value: Any
    stdout: str
    stderr: str
    seconds: float
    denied: tuple[Denial, ...] = ()
    images: tuple[bytes, ...] = ()
    files: tuple[str, ...] = ()


class CommandResult[OutputT: (bytes, str)](Struct, frozen=True):
    """The outcome of a command that has exited. The output is bytes, or a string with `text=True`.

    Attributes:
        exit_code: The exit code, or the negated number of the signal that killed the command.
        stdout: The complete standard output. As in `Result.value`, credentials in it are not redacted.
        stderr: The complete standard error, with credentials redacted.
        denied: The hosts that the sandbox blocked, and the paths in the arguments that have no grant.
    """

    exit_code: int
    stdout: OutputT
    stderr: OutputT
    denied: tuple[Denial, ...] = ()


class ToolInfo(Struct, frozen=True):
    """One entry of `Executor.list`, obtained without running the tool's code.

    Attributes:
        name: The name by which the tool is called.
        description: The tool's description.
        source: The category of its source: `"local"`, `"registered"`, `"builtin"` or `"external"`.
    """

    name: str
    description: str
    source: str


class ToolSpec(Struct, frozen=True):
    """The interface of a tool, as `Executor.describe` returns it.

    Attributes:
        name: The name by which the tool is called.
        description: The tool's description.
        input_schema: The JSON Schema of its arguments.
    """

    name: str
    description: str
    input_schema: dict[str, Any]


class ToolStats(Struct, frozen=True):
    """The counters and current resource usage of one tool, as `Executor.stats` returns them.

    Attributes:
        calls: The number of calls.
        failures: The number of calls that raised an error.
        restarts: The number of workers that crashed or were killed, and therefore need a replacement.
        workers: The number of running workers.
        memory: The physical memory of all processes of those workers, in bytes.
    """

    calls: int
    failures: int
    restarts: int
    workers: int
    memory: int


class CallRecord(Struct, frozen=True):
    """A finished call, as the `after_call` hook receives it.

    Attributes:
        tool: The name of the tool.
        content_hash: The hash of the tool's code.
        arguments: The arguments of the call.
        time: The start of the call, as a Unix timestamp.
        seconds: The duration of the call.
        error: The exception that the call raised, or None if it succeeded.
        denied: The accesses that the sandbox blocked during the call.
    """

    tool: str
    content_hash: str
    arguments: dict[str, Any]
    time: float
    seconds: float
    error: BaseException | None
    denied: tuple[Denial, ...]
