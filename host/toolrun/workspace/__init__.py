"""Workspaces: a sandbox that lasts, with a directory, a Python interpreter that keeps its variables, and a shell.

    workspace        `Workspace`, the public class. It is the same for a local and a remote sandbox.
    inputs           validates its arguments, and reads the files to copy in
    model_interface  exposes a workspace to a model as `run_python` and `run_shell`
    interfaces       `WorkspaceSandbox` and `SandboxProvider`, which this package and `toolrun.ray` both implement
    provider         `LocalSandboxProvider`: creates the sandboxes of an executor, and prestarts the next one
    sandbox          `LocalSandbox`: a pool with one worker, and its directories
    preloading       `PreloadingHandle`: keeps preloaded imports only if the first call starts with them
    runner           `InterpreterRunner`: one call, with its interruption and its changed files
    commands         `CommandRunner`: one command, which overlaps with all other calls
    storage          the private directories, which are deleted even if the host is killed
    files            reads, writes and lists files in a directory that untrusted code controls
    protection       applies `deny` and the read-only `.git` to those file operations
    changes          finds the files that a call has changed
    inotify          the inotify instance that all workspaces share

A call takes the path of every other call: a `ToolHandle`, a `CallRunner` and a `WorkerPool`.
"""
