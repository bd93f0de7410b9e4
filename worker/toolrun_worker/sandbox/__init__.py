"""Linux isolation, with one module per kernel mechanism. Start with `setup`, which applies them in order.

- `setup`: `LinuxSandbox`, the sequence of all steps
- `namespaces`: namespaces, and the mounts of the new root
- `protected_mounts`: the mounts that enforce `Policy.deny` and a read-only `.git`
- `landlock`: Landlock rulesets
- `privileges`: capabilities and rlimits
- `syscall_policy`: the seccomp rules, each with its reason
- `seccomp`: compiles those rules to BPF and installs the filter
- `broker`: handles the system calls that a filter cannot decide
- `egress`: the part of the broker that redirects `connect` to the host's proxy
- `shared_mappings`: the part of the broker that charges anonymous shared mappings to the memory limit
- `seccomp_notify`: the kernel interface that the broker uses
- `syscalls`: system call numbers and a ctypes wrapper

The system paths that every tool may read are listed in `toolrun_worker.paths`, because the host also uses them.
"""
