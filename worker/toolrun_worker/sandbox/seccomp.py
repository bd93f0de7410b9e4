"""Compiles a list of system call rules to a classic BPF program, and installs it as a seccomp filter."""

from __future__ import annotations

import ctypes
import errno
import struct
from collections.abc import Iterable
from contextlib import suppress

from msgspec import Struct

from toolrun_worker.sandbox.syscalls import AUDIT_ARCH, SYSCALL_NUMBERS, syscall

# Filter actions (SECCOMP_RET_*).
ALLOW = 0x7FFF0000
USER_NOTIFY = 0x7FC00000
_KILL_PROCESS = 0x80000000

FLAG_NEW_LISTENER = 8
# After the broker has received a notification, only a fatal signal interrupts the waiting system call.
_FLAG_WAIT_KILLABLE_RECV = 32
_SET_MODE_FILTER = 1
_X32_SYSCALL_BIT = 0x40000000

_BPF_LOAD, _BPF_AND, _BPF_RETURN, _BPF_JEQ, _BPF_JGE = 0x20, 0x54, 0x06, 0x15, 0x35
# Offsets in `struct seccomp_data`.
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16


class ArgumentCondition(Struct, frozen=True):
    """Matches if `arguments[index] & mask` is one of `values`.

    Only the low 32 bits are compared, so use it only for arguments whose high bits the kernel ignores.
    """

    index: int
    values: tuple[int, ...]
    mask: int = 0xFFFFFFFF


class SyscallRule(Struct, frozen=True):
    """Applies `action` to the whitespace-separated `syscall_names` if all `conditions` match."""

    syscall_names: str
    action: int
    conditions: tuple[ArgumentCondition, ...] = ()


def build_errno_action(error_code: int) -> int:
    """Return the action that skips the system call and fails it with `error_code`. With 0, the call returns success."""
    return 0x00050000 | error_code


def compile_filter(rules: Iterable[SyscallRule], default_action: int) -> bytes:
    """Return a BPF program that applies the first matching rule, or `default_action` if no rule matches."""
    rules_by_number: dict[int, list[SyscallRule]] = {}
    for rule in rules:
        for name in rule.syscall_names.split():
            if (syscall_number := SYSCALL_NUMBERS[name]) is not None:
                rules_by_number.setdefault(syscall_number, []).append(rule)

    # Consecutive numbers with the same instructions share one range check, because a shorter filter installs faster.
    # Each entry is the first number of a range and its instructions. The last range is unbounded and has the default.
    ranges: list[tuple[int, list[bytes]]] = []
    for syscall_number in range(max(rules_by_number) + 2):
        block: list[bytes] = []
        for rule in [*rules_by_number.get(syscall_number, ()), SyscallRule("", default_action)]:
            block += _compile_rule(rule)
            if not rule.conditions:
                break
        if not ranges or ranges[-1][1] != block:
            ranges.append((syscall_number, block))

    # Other architectures and the x32 ABI use different system call numbers, which would bypass the rules.
    instructions = [
        _encode_instruction(_BPF_LOAD, _ARCHITECTURE_OFFSET),
        _encode_instruction(_BPF_JEQ, AUDIT_ARCH, 1),
        _encode_instruction(_BPF_RETURN, _KILL_PROCESS),
    ]
    instructions += [
        _encode_instruction(_BPF_LOAD, _NUMBER_OFFSET),
        _encode_instruction(_BPF_JGE, _X32_SYSCALL_BIT, 0, 1),
        _encode_instruction(_BPF_RETURN, build_errno_action(errno.ENOSYS)),
    ]
    for (_, block), (next_range_start, _) in zip(ranges, ranges[1:], strict=False):  # noqa: RUF007
        instructions += [_encode_instruction(_BPF_JGE, next_range_start, len(block)), *block]
    return b"".join(instructions + ranges[-1][1])


def install_filter(program: bytes, flags: int = 0) -> int:
    """Install `program` for the calling thread and its future descendants, and return the result of `seccomp`."""
    address = ctypes.cast(program, ctypes.c_void_p).value  # type: ignore[arg-type]
    return syscall("seccomp", _SET_MODE_FILTER, flags, struct.pack("HP", len(program) // 8, address))


def install_filter_with_listener(program: bytes) -> int | None:
    """Install `program` and return its notification listener. If that fails, install nothing and return None.

    A process can have only one filter with a listener, and WSL2 may already have installed one.
    """
    # `_FLAG_WAIT_KILLABLE_RECV` requires Linux 5.19.
    for flags in (FLAG_NEW_LISTENER | _FLAG_WAIT_KILLABLE_RECV, FLAG_NEW_LISTENER):
        with suppress(OSError):
            return install_filter(program, flags)
    return None


def _encode_instruction(opcode: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", opcode, skip_if_true, skip_if_false, operand)


def _compile_rule(rule: SyscallRule) -> list[bytes]:
    """Return instructions that return the rule's action if it matches, and otherwise fall through to the next rule."""
    instructions = [_encode_instruction(_BPF_RETURN, rule.action)]
    for condition in reversed(rule.conditions):
        check = [
            _encode_instruction(_BPF_LOAD, _ARGUMENTS_OFFSET + 8 * condition.index),
            _encode_instruction(_BPF_AND, condition.mask),
        ]
        # A match skips the remaining comparisons. A mismatch in the last comparison skips the rest of the rule.
        for remaining_count, value in zip(range(len(condition.values) - 1, -1, -1), condition.values, strict=True):
            check.append(
                _encode_instruction(_BPF_JEQ, value, remaining_count, 0 if remaining_count else len(instructions))
            )
        instructions = check + instructions
    return instructions
