"""Checks the platform and selects the `SandboxMode`. This module must be importable on every operating system."""

import os
import sys

from toolrun.errors import SandboxUnavailable
from toolrun.policy import Policy
from toolrun_worker.protocol.control import SandboxMode


def is_platform_supported() -> bool:
    """Return whether tools can run on this operating system and architecture."""
    return sys.platform == "linux" and os.uname().machine in ("x86_64", "aarch64")


def build_unsupported_platform_error() -> SandboxUnavailable:
    """Return the error for running a tool where `is_platform_supported` is false."""
    return SandboxUnavailable(
        "toolrun runs tools only on Linux, on x86-64 or arm64. Use a Linux container, a virtual machine or WSL2."
    )


class _PlatformCapabilities:
    """What worker starts have revealed about the kernel.

    Namespace support is detected by starting a worker, because some systems fail only at the UID map or at a mount.
    """

    # Why namespaces are unavailable. None until a worker has failed to create them.
    namespace_error: str | None = None

    def select_sandbox_mode(self, policy: Policy) -> SandboxMode:
        """Return the mode for `policy`, with namespaces unless they are known to be unavailable."""
        return SandboxMode(
            is_isolated=policy.isolate,
            uses_namespaces=policy.isolate and self.namespace_error is None,
            network="hosts" if policy.uses_egress_proxy else "all" if policy.network or not policy.isolate else "none",
            max_landlock_abi=int(os.environ.get("TOOLRUN_LANDLOCK_ABI", 1000)),
        )


platform_capabilities = _PlatformCapabilities()
