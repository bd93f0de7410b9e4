"""The sequence of steps that sets up the sandbox. If a step fails, the worker exits and no tool code runs.

    Process       Step                   Work
    fork server   LinuxSandbox()         Resolve the paths and compile the filters shared by one `SandboxMode`.
    worker        enter_namespaces       Set up the ID maps, the network, and the root that all tools get.
    worker        prepare_restrictions   Set `no_new_privs`, add the shared Landlock rules, install the broker filter.
    worker        apply_config           Add this worker's paths and rlimits. Then drop capabilities, enforce the
                                         Landlock ruleset and install the seccomp allow list.

Only `apply_config` depends on the tool, so a preforked worker completes the other steps before it is needed.
"""

from __future__ import annotations

import os
import socket

from toolrun_worker import paths
from toolrun_worker.protocol.commands import COMMAND_TMP_PATH
from toolrun_worker.protocol.control import SandboxConfig, SandboxMode
from toolrun_worker.sandbox import landlock, namespaces, privileges, protected_mounts, seccomp
from toolrun_worker.sandbox.syscall_policy import build_allow_list_filter, build_broker_filter
from toolrun_worker.sandbox.syscalls import PR_SET_NO_NEW_PRIVS, prctl

SCRATCH_SUBDIRECTORIES = ("tmp", "shm", "home")


class LinuxSandbox:
    """The sandbox for one `SandboxMode`. The fork server creates it, and each worker applies its inherited copy.

    The system paths and `runtime_paths` are readable, except for `hidden_paths`. A runtime path that is below a hidden
    path stays readable, and is listed in `unhidden_paths`.
    """

    def __init__(self, mode: SandboxMode, runtime_paths: list[str], hidden_paths: list[str]) -> None:
        self.mode = mode
        self._uid_and_gid = os.geteuid(), os.getegid()
        self.landlock_abi = min(landlock.get_abi_version(), mode.max_landlock_abi) if mode.is_isolated else 0
        if mode.uses_namespaces and self.landlock_abi < landlock.ABI_REFER:
            # ABI 1 denies every rename between directories, and the new root isolates files without Landlock.
            self.landlock_abi = 0
        self._symlinks: dict[str, str] = {}
        resolver_paths = paths.RESOLVER_PATHS if mode.network == "all" else ()
        self.readable_paths = paths.resolve_existing_paths(
            [*paths.SYSTEM_PATHS, *resolver_paths, *runtime_paths], self._symlinks
        )
        self.hidden_paths = [
            path
            for path in paths.resolve_existing_paths(hidden_paths, {})
            if paths.is_under_any(path, self.readable_paths)
        ]
        # toolrun and msgspec may be installed in the base interpreter's `site-packages`, which is hidden.
        real_runtime_paths = {
            paths.resolve_symlinks(path, {}) for path in runtime_paths if os.path.exists(path)
        }.difference(self.hidden_paths)
        self.unhidden_paths = paths.remove_nested_paths(
            path for path in real_runtime_paths if paths.is_under_any(path, self.hidden_paths)
        )
        self.has_broker = False
        # Receives the DNS queries of commands that have no network grant.
        self.dns_socket: socket.socket | None = None
        # If /tmp is private, the paths in it that are not. Otherwise None.
        self.shared_tmp_paths: list[str] | None = None
        self._can_trace_descendants = privileges.can_trace_descendants(mode.uses_namespaces)
        if mode.is_isolated:
            # These functions cache their results, so every worker inherits the most common filters already compiled.
            build_broker_filter(mode, self.landlock_abi)
            build_allow_list_filter(
                mode, self.landlock_abi, True, self.can_use_unix_sockets(has_directory_grants=False)
            )

    def can_use_unix_sockets(self, has_directory_grants: bool) -> bool:
        """Return true if no Unix socket outside the sandbox is reachable, either by path or by abstract name."""
        are_paths_isolated = self.landlock_abi >= landlock.ABI_SOCKET_PATHS or not has_directory_grants
        # Abstract names belong to the network namespace, and only the mode "all" shares the host's.
        are_abstract_names_isolated = self.landlock_abi >= landlock.ABI_SCOPES or self.mode.network != "all"
        return self.mode.uses_namespaces and are_paths_isolated and are_abstract_names_isolated

    def enter_namespaces(self) -> None:
        """Configure the namespaces that the reaper was cloned into, and switch to the new root."""
        namespaces.configure_identity(*self._uid_and_gid)
        namespaces.create_root(self.readable_paths, self._symlinks, has_landlock=bool(self.landlock_abi))
        if self.mode.network != "all":
            namespaces.enable_loopback()
            namespaces.write_hosts_file()
        self._mask_fds = namespaces.hide_paths(self.hidden_paths, self.unhidden_paths)

    def prepare_restrictions(self) -> int | None:
        """Run the steps that need no `SandboxConfig`. Return the broker's seccomp listener, or None without one."""
        if not self.mode.is_isolated:
            return None
        if not self.mode.uses_namespaces and not self.landlock_abi:
            raise OSError("this kernel does not support Landlock")
        # Landlock and seccomp require this of an unprivileged process. It also stops exec from granting privileges.
        prctl(PR_SET_NO_NEW_PRIVS, 1)
        if self.landlock_abi:
            self._ruleset = landlock.Ruleset(self.landlock_abi)
            # With namespaces, mounts already mask the hidden paths, which is faster than excluding them with rules.
            self._ruleset.allow_reading_except(
                self.readable_paths, [] if self.mode.uses_namespaces else self.hidden_paths
            )
            self._ruleset.allow_paths([*self.unhidden_paths, *self._get_generated_paths()], landlock.READ_RIGHTS)
            self._ruleset.allow_paths(paths.DEVICE_PATHS, landlock.WRITE_RIGHTS)
            self._ruleset.allow_paths([paths.ZERO_DEVICE_PATH], landlock.READ_RIGHTS)
        # Without a broker, the allow list denies the system calls that would be unsafe without the broker's check.
        listener_fd = (
            seccomp.install_filter_with_listener(build_broker_filter(self.mode, self.landlock_abi))
            if self._can_trace_descendants
            else None
        )
        self.has_broker = listener_fd is not None
        return listener_fd

    def apply_config(self, config: SandboxConfig, has_command_server: bool = False) -> None:
        """Add the paths and rlimits of `config`, and enforce all restrictions. Tool code may run afterwards."""
        if self.mode.uses_namespaces:
            namespaces.mount_scratch(config)
        for name in SCRATCH_SUBDIRECTORIES:
            os.mkdir(f"{config.scratch_directory}/{name}", 0o700)
        scratch_paths = [config.scratch_directory]
        privileges.set_rlimits(config, has_user_namespace=self.mode.uses_namespaces)
        if self.mode.uses_namespaces:
            namespaces.mount_granted_paths(config)
            if config.protection:
                protected_mounts.mount_protected_paths(config.protection, config.writable_paths)
            if config.runs_commands:
                namespaces.hide_own_memory()
            if self.mode.network == "none" and (config.runs_commands or has_command_server):
                self.dns_socket = namespaces.bind_dns_socket()
            if config.private_tmp_directory == COMMAND_TMP_PATH:
                os.mkdir(COMMAND_TMP_PATH, 0o700)
                # A lookup through /tmp does not pass the scratch directory, so it needs a rule of its own.
                scratch_paths.append(COMMAND_TMP_PATH)
        if self.landlock_abi:
            self._ruleset.allow_paths(config.readable_paths, landlock.READ_RIGHTS)
            self._ruleset.allow_paths(config.writable_paths, landlock.WRITE_RIGHTS)
            self._ruleset.allow_paths(scratch_paths, landlock.SCRATCH_RIGHTS)
            namespaces.relocate_mounts(
                [path for path in config.relocated_paths if not paths.is_under_any(path, self.readable_paths)],
                config.writable_paths,
            )
        if self.mode.uses_namespaces:
            # /proc/self/exe refers to the interpreter on the host's writable mount, outside the new root. Only the
            # broker stops a tool from changing the mode of that file, so /proc is unmounted if there is no broker.
            namespaces.finalize_root(self._mask_fds, keep_proc=self.has_broker)
            if config.private_tmp_directory:
                self.shared_tmp_paths = namespaces.mount_private_tmp(config.private_tmp_directory)
        os.chdir(config.cwd)
        if self.mode.is_isolated:
            privileges.drop_capabilities()
            if self.landlock_abi:
                self._ruleset.restrict_self()
            allow_unix_sockets = self.can_use_unix_sockets(config.has_directory_grants)
            seccomp.install_filter(
                build_allow_list_filter(self.mode, self.landlock_abi, self.has_broker, allow_unix_sockets)
            )

    def _get_generated_paths(self) -> list[str]:
        """Return the readable paths whose content depends on the worker."""
        if self.mode.uses_namespaces:
            return ["/proc"] if self.mode.network == "all" else ["/proc", paths.HOSTS_FILE]
        # A Landlock rule applies to an inode, and procfs creates a new inode if the directory is evicted from the
        # kernel's cache. This descriptor is never closed, which prevents that.
        os.open("/proc/self", os.O_PATH)
        return [os.path.realpath("/proc/self"), *filter(os.path.exists, paths.PROC_INFO_PATHS)]
