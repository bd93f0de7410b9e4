"""The syscall number tables, compared with the kernel headers."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from toolrun_worker.sandbox.syscalls import get_syscall_numbers


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_syscall_numbers_match_kernel_headers(architecture):
    include_directories = [f"/usr/{architecture}-linux-gnu/include", f"/usr/include/{architecture}-linux-gnu"]
    include_directories = [directory for directory in include_directories if Path(directory, "asm/unistd.h").exists()]
    if not include_directories or not shutil.which("cpp"):
        pytest.skip(f"no kernel headers for {architecture}")
    actual_numbers = get_syscall_numbers(architecture)
    source = "#include <asm/unistd.h>\n" + "".join(f'"{name}" __NR_{name}\n' for name in actual_numbers)
    argv = ["cpp", "-P", "-nostdinc", "-I", include_directories[0], "-I", "/usr/include"]
    preprocessed = subprocess.run(argv, input=source, capture_output=True, text=True, check=True).stdout
    expected_numbers = {
        name: int(value) if value.isdigit() else None for name, value in re.findall(r'"(\w+)" (\w+)', preprocessed)
    }
    # Headers before Linux 6.6 lack it. A syscall added since Linux 5.1 has the same number on all architectures.
    expected_numbers["fchmodat2"] = expected_numbers["fchmodat2"] or 452
    assert actual_numbers == expected_numbers
