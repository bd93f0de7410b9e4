"""Workspaces: code, commands, background jobs and files, in one workspace per caller and in one that all share."""

from contextlib import ExitStack
from typing import Any, ClassVar

from toolrun import Executor, ToolrunError, Workspace

from .caller import Caller, FaultTracker, build_fault_steps
from .commands import COMMAND_FAULTS, build_script_argv, verify_script_outcome

_ECHO_CODE = "import faults; print(token); faults.inject_fault(fault); token"
_COUNT_CODE = "count = globals().get('count', 0) + 1; count"
# A job that answers each line in a FIFO with a line in another.
_START_JOB_SCRIPT = """
rm -f ~/requests ~/replies; mkfifo ~/requests ~/replies
while read line; do echo "$line" > ~/replies; done 0<> ~/requests &
"""
# The faults that restart the interpreter, and end all commands and jobs.
_FATAL_FAULTS = {
    *("exit", "segfault", "sigkill", "corrupt_frame", "ignore_interrupt", "threads"),
    *("memory", "processes", "disk", "kill_worker"),
}


class WorkspaceCaller(Caller):
    """Predicts the variables and the background job of its own workspace, so that an unreported loss is an error."""

    FEATURE = "workspaces"
    OPERATION_WEIGHTS: ClassVar = {
        "code": 10,
        "count": 10,
        "command": 5,
        "job": 3,
        "files": 3,
        "shared_code": 10,
        "shared_command": 5,
        "replace": 0.3,
    }
    FAULT_STEPS = build_fault_steps(
        code="raise exit segfault sigkill hang ignore_interrupt cancel corrupt_frame memory threads",
        command=COMMAND_FAULTS,
        shared_code="raise exit hang cancel memory",
        shared_command="hang cancel flood kill_worker",
        replace="restart garbage_collection",
    )

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._workspace = self._create_workspace(self.executor)
        self._expected_count, self._has_job = 0, False
        self.cleanup.callback(lambda: self._workspace.close())

    @classmethod
    def create_shared_state(cls, executor: Executor, cleanup: ExitStack) -> tuple[Workspace, FaultTracker]:
        return cleanup.enter_context(cls._create_workspace(executor)), FaultTracker()

    @staticmethod
    def _create_workspace(executor: Executor) -> Workspace:
        return executor.create_workspace(files=["faults.py"])

    async def run_step(self, operation: str, fault: str) -> None:
        if operation == "count":
            await self._verify_count()
        elif operation == "job":
            await self._query_job()
        elif operation == "files":
            await self._copy_file()
        elif operation == "replace":
            self._replace_workspace(fault)
        else:
            await self._run_echo(operation, fault)

    async def _run_echo(self, operation: str, fault: str) -> None:
        is_fatal, is_code = fault in _FATAL_FAULTS, operation.endswith("code")
        if is_code:
            arguments, options = ("run_code", _ECHO_CODE, {"token": self.token, "fault": fault}), {"fault": fault}
        else:
            arguments = "run_command", build_script_argv(self.token, fault)
            options = {"stdin": self.token, "fault": fault}
        if operation.startswith("shared"):
            workspace, tracker = self.shared_state
            outcome = await self.call_shared_method(tracker, workspace, *arguments, is_fatal=is_fatal, **options)
            if outcome is None:
                return
        else:
            outcome = await self.call_method(self._workspace, *arguments, **options)
            if is_fatal:
                self._expected_count, self._has_job = 0, False
        if not is_code:
            verify_script_outcome(self, outcome, fault)
        elif not self.verify_error(outcome, fault):
            self.verify_outcome(outcome, (outcome.value, outcome.stdout) == (self.token, f"{self.token}\n"))
        if isinstance(outcome, ToolrunError):
            self.verify_outcome(outcome, outcome.state_lost == is_fatal)

    async def _verify_count(self) -> None:
        self._expected_count += 1
        outcome = await self.call_method(self._workspace, "run_code", _COUNT_CODE)
        self.verify_outcome(outcome, getattr(outcome, "value", None) == self._expected_count)

    async def _query_job(self) -> None:
        script = f"{'' if self._has_job else _START_JOB_SCRIPT}echo {self.token} > ~/requests; cat ~/replies"
        outcome = await self.call_method(self._workspace, "run_command", script, text=True)
        self.verify_error(outcome, "")
        self.verify_outcome(outcome, outcome.stdout == f"{self.token}\n")
        self._has_job = True

    async def _copy_file(self) -> None:
        self._workspace.write_file("input", self.token)
        outcome = await self.call_method(self._workspace, "run_code", "import shutil; shutil.copy('input', 'output')")
        self.verify_error(outcome, "")
        content = self._workspace.read_file("output")
        self.verify_outcome((outcome, content), (outcome.files, content) == (("output",), self.token.encode()))

    def _replace_workspace(self, fault: str) -> None:
        self._expected_count, self._has_job = 0, False
        if fault == "restart":
            self._workspace.restart_interpreter()
            return
        if fault != "garbage_collection":
            self._workspace.close()
        self._workspace = self._create_workspace(self.executor)
