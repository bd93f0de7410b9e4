# What `__init__.py` exports lazily. A test keeps the two in step.
from toolrun.discovery.resolver import ToolResolver as ToolResolver
from toolrun.errors import InvalidArguments as InvalidArguments
from toolrun.errors import InvalidPolicy as InvalidPolicy
from toolrun.errors import LimitExceeded as LimitExceeded
from toolrun.errors import SandboxUnavailable as SandboxUnavailable
from toolrun.errors import SetupError as SetupError
from toolrun.errors import ToolError as ToolError
from toolrun.errors import ToolNotFound as ToolNotFound
from toolrun.errors import ToolrunError as ToolrunError
from toolrun.errors import WorkerCrashed as WorkerCrashed
from toolrun.executor import Executor as Executor
from toolrun.policy import Policy as Policy
from toolrun.results import Result as Result
from toolrun.results import ToolInfo as ToolInfo
from toolrun.results import ToolSpec as ToolSpec
