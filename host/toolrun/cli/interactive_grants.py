"""`toolrun run --ask`: offers the grant for each request and each denial, and repeats the call if the user agrees."""

import argparse
import os
from collections.abc import Callable

from toolrun.cli.options import create_executor, parse_permission_options
from toolrun.cli.output import print_error, print_stderr
from toolrun.cli.prompts import confirm_action, confirm_permission, confirm_whole_file, has_terminal
from toolrun.errors import InvalidArguments, InvalidPolicy, ToolrunError
from toolrun.permissions.approval import GrantStatus, require_grantable
from toolrun.permissions.permission import ALL_NETWORK_TARGET, Permission, add_permissions
from toolrun.permissions.protected_paths import find_denied_paths
from toolrun.permissions.secret_suggestions import suggest_secret_hosts
from toolrun.policy import Policy
from toolrun.results import Denial
from toolrun_runtimes.formatting import quote_shell_argument
from toolrun_worker.paths import is_under_any


def run_with_prompts(options: argparse.Namespace, call_tool: Callable[[], tuple[Denial, ...]]) -> int:
    """Return the exit code of the last call.

    `call_tool` calls the tool with `options`, prints its result and returns its denials. Each approved permission is
    added to `options`.
    """
    if not has_terminal():
        raise InvalidArguments("`--ask` needs a terminal on stdin and stderr. Pass the `--allow-*` flags instead.")
    with create_executor(options) as executor:
        # This hashes the code before it runs, so a stored grant is for the version that the user has tried.
        status = GrantStatus(executor.resolver.find_tool(options.tool))
        prompter = _GrantPrompter(options, status, executor.policies.get(status.tool_name, executor.policy))
    prompter.offer_permissions(prompter.status.pending)
    while True:
        try:
            exit_code, denials = 0, call_tool()
        except ToolrunError as error:
            print_error(error)
            exit_code, denials = error.exit_code, error.denied
        permissions = [
            Permission(denial.kind, denial.grant)
            for denial in denials
            if denial.kind != "deny" and denial.grant and not denial.missing
        ]
        if not (
            prompter.offer_permissions(permissions)
            and confirm_action("Run the tool again? It will repeat anything that it has already done.")
        ):
            break
    prompter.offer_to_store()
    return exit_code


class _GrantPrompter:
    """Asks once about each permission that the flags do not contain."""

    def __init__(self, options: argparse.Namespace, status: GrantStatus, policy: Policy) -> None:
        self.status = status
        self._policy = policy
        self._denied_paths = find_denied_paths(policy, os.getcwd(), [])
        self._options = options
        self._approved: list[Permission] = []
        self._offered = set(status.resolve_permission_paths(parse_permission_options(options)))

    def offer_permissions(self, permissions: list[Permission]) -> bool:
        """Add each permission that the user approves to the options. Return whether there was any.

        A credential is first offered as a secret, for each host of the tool until the user approves one.
        """
        previous_count = len(self._approved)
        for permission in permissions:
            secret_permissions = self._suggest_secrets(permission, permissions)
            any(map(self._offer_permission, [*secret_permissions, permission]))
        return len(self._approved) > previous_count

    def _suggest_secrets(self, permission: Permission, requested: list[Permission]) -> list[Permission]:
        if permission.kind != "env":
            return []
        hosts = [
            item.target.partition("@")[2] if item.kind == "secrets" else item.target
            for item in (*requested, *self._approved, *self.status.granted)
            if item.kind in ("network", "secrets")
        ]
        suggested_hosts = suggest_secret_hosts(permission.target, self._policy, hosts)
        return [
            Permission("secrets", f"{permission.target}@{host}")
            for host in suggested_hosts
            if ALL_NETWORK_TARGET not in hosts
        ]

    def _offer_permission(self, permission: Permission) -> bool:
        (resolved,) = self.status.resolve_permission_paths([permission])
        is_new = resolved not in self._offered
        self._offered.add(resolved)
        if is_new and resolved.is_path and is_under_any(os.path.normpath(resolved.target), self._denied_paths):
            print_stderr(f"Not offering `{resolved}`: `deny` protects that path.")
            return False
        if not is_new or not confirm_permission(resolved):
            return False
        try:
            require_grantable([resolved])
            add_permissions(self._policy, [*self._approved, resolved])
        except InvalidPolicy as error:
            print_error(error)
            return False
        self._approved.append(resolved)
        self._options.approved_permissions += (*self.status.pin_permission(resolved),)
        return True

    def offer_to_store(self) -> None:
        """Ask whether to store the approved permissions, if there are any."""
        tool_name = quote_shell_argument(self.status.tool_name)
        if self._approved and confirm_action(f"Store these grants for {tool_name}, until its code changes?"):
            self.status.approve_permissions(self._approved, confirm_whole_file(self.status))
            print_stderr("\n".join(self.status.format_lines()))
