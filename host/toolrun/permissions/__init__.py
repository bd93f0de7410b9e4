"""Computes a worker's effective policy from flags, configuration files and stored grants. Starts no worker.

Only the caller grants access. A tool's own files can only request it.

permission          `Permission`: one grant, and how it is added to a `Policy`
path_grants         resolves and validates the paths of a policy
protected_paths     resolves the paths of `deny` and a workspace's `.git`, and the mounts that protect them
hard_links          finds the other names of protected files
git_directories     finds the git directory of a worktree or a submodule
protected_denials   the denial for an access to a protected path
placeholders        the empty file that is created for a write grant on a nonexistent file
sqlite_journals     the journal files that a write grant on a SQLite database includes
denials             maps a denied access to the grant that would allow it
command_denials     derives the denials of a command from its arguments and its stderr
command_paths       the paths that the arguments of a command may name
workspace_programs  the programs on the caller's `PATH` that a workspace can run
credentials         which granted values are credentials, and the values of secrets
secret_files        denies the configuration files that contain the value of a secret
secret_suggestions  the hosts for which a denied credential could be a secret
redaction           `Redactor`: removes credentials from text and values
stream_redaction    `StreamRedactor`: the same for text that arrives in chunks
risk_warnings       the `DANGER` warning for a requested permission
config_files        reads a policy file or an env file
policy_file         parses `--policy`
env_file            parses `--env-file`
grant_store         reads and writes the stored grants file
stored_grants       adds stored grants to a policy when a worker starts
approval            the requested, granted and outdated permissions of one tool
unsandboxed_opt_in  the opt-in that `isolate=False` requires for tools in the working directory
"""
