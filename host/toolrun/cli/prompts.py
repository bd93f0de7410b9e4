"""Questions to the user on a terminal."""

import sys

from toolrun.cli.output import print_stderr
from toolrun.errors import InvalidArguments
from toolrun.permissions.approval import GrantStatus, format_permission_with_warning
from toolrun.permissions.permission import Permission
from toolrun.permissions.risk_warnings import get_risk_warning


def has_terminal() -> bool:
    """Return whether a prompt can be shown and answered. Piped input never answers one."""
    return bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())


def confirm_permission(permission: Permission) -> bool:
    """Ask whether to grant `permission`, whose path must be resolved."""
    question = f"Grant {format_permission_with_warning(permission)}?"
    return confirm_action(question, is_dangerous=bool(get_risk_warning(permission)))


def confirm_whole_file(status: GrantStatus) -> bool:
    """Ask whether a grant should also cover the other tools of the file, if it has any."""
    if not status.other_groups:
        return False
    print_stderr(f"Other tools in its file: {', '.join(status.other_tool_names)}")
    return confirm_action("Grant the same to them, so that they keep sharing its worker?")


def confirm_action(question: str, is_dangerous: bool = False) -> bool:
    """Ask `question`, whose default answer is no. A dangerous action needs the full answer `yes`."""
    print(f"{question} {'[type yes/N]' if is_dangerous else '[y/N]'} ", end="", file=sys.stderr, flush=True)
    if not (answer := sys.stdin.buffer.readline()):
        raise InvalidArguments("Nothing was stored: stdin was closed before all prompts were answered.")
    return answer.strip().lower() in ([b"yes"] if is_dangerous else [b"y", b"yes"])
