"""Commands of the executor, and the shell scripts that workspaces run too."""

import signal
from typing import Any, ClassVar

from .caller import Caller, build_fault_steps

# The shell code that runs after a script has copied its token from stdin to stdout, and from `$0` to stderr.
_SCRIPTS_BY_FAULT = {
    "": "",
    "exit_code": "exit 3",
    "signal": "kill -KILL $$",
    "junk_bytes": r"printf '\377\000\033[2J' >&2",
    "orphan": "sleep 100 & setsid sleep 100 &",
    "hang": "sleep 100 | cat",
    "cancel": "sleep 100 | cat",
    "flood": "yes",
    "memory": "head -c 100000000 /dev/zero | (tail -c 100000000; echo) | sleep 100",
    "processes": "for index in $(seq 80); do sleep 100 & done; wait",
    "disk": 'head -c 20000000 /dev/zero > "$TMPDIR/large"; sleep 100',
    "kill_worker": "kill -KILL $PPID; sleep 100",
}
_EXIT_CODES_BY_FAULT = {"exit_code": 3, "signal": -signal.SIGKILL}
COMMAND_FAULTS = " ".join(_SCRIPTS_BY_FAULT)


def build_script_argv(token: str, fault: str) -> list[str]:
    """Return the arguments of a command that expects `token` on stdin."""
    return ["sh", "-c", f'cat; echo "$0" >&2; {_SCRIPTS_BY_FAULT[fault]}', token]


def verify_script_outcome(caller: Caller, outcome: Any, fault: str) -> None:
    if not caller.verify_error(outcome, fault):
        token = caller.token.encode()
        expected = _EXIT_CODES_BY_FAULT.get(fault, 0), token, token
        caller.verify_outcome(outcome, (outcome.exit_code, outcome.stdout, outcome.stderr.split()[0]) == expected)


class CommandCaller(Caller):
    FEATURE = "commands"
    OPERATION_WEIGHTS: ClassVar = {"script": 10, "large_input": 1, "scratch_file": 2}
    FAULT_STEPS = build_fault_steps(script=COMMAND_FAULTS)

    async def run_step(self, operation: str, fault: str) -> None:
        stdin = self.token
        if operation == "script":
            argv = build_script_argv(self.token, fault)
        elif operation == "large_input":
            argv, stdin = ["cat"], f"{self.token}\n" * 5000
        else:
            # The output has another token if `HOME` or `TMPDIR` persists from an earlier command.
            argv = ["sh", "-c", 'cat >> "$HOME/token"; cat "$HOME/token" >> "$TMPDIR/token"; cat "$TMPDIR/token"']
        outcome = await self.call_method(self.executor, "run_command", argv, stdin=stdin, fault=fault)
        if operation == "script":
            verify_script_outcome(self, outcome, fault)
        elif not self.verify_error(outcome, fault):
            self.verify_outcome(outcome, outcome.stdout == stdin.encode())
