"""Runs a shell command in an emulated arm64 machine that has Debian's kernel, Python 3.15 and this checkout.

python scripts/run_on_arm64.py --mirror URL DIRECTORY 'python -m pytest -n0 tests/sandbox'

The machine has no network. Its root file system is built once in DIRECTORY, and each run reinstalls toolrun there.
Run this as root, with uv, micromamba, and Debian's cpio, e2fsprogs, kmod, mmdebstrap and qemu-system-arm.
"""

import argparse
import lzma
import re
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT_DIRECTORY = Path(__file__).resolve().parent.parent
PYTHON_VERSION = "3.15"
DEBIAN_PACKAGES = (
    "base-files,base-passwd,bash,busybox-static,ca-certificates,coreutils,curl,dash,findutils,gcc,git,grep,iproute2,jq,"
    "kmod,libc-bin,libc6-dev,linux-image-cloud-arm64,make,mawk,mount,netbase,nodejs,openssl,procps,sed,tar,tzdata,"
    "util-linux"
)
EXIT_CODE_PREFIX = "exit code of the command: "

INITRAMFS_SCRIPT = """#!/busybox sh
/busybox mkdir -p /dev /new
/busybox mount -t devtmpfs dev /dev
/busybox insmod /virtio_blk.ko
/busybox mount -t ext4 /dev/vda /new
exec /busybox switch_root /new /init
"""

INIT_SCRIPT = f"""#!/bin/bash
export PATH=/opt/venv/bin:/usr/sbin:/usr/bin HOME=/root LANG=C.UTF-8
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
mkdir /dev/pts /dev/shm; mount -t devpts pts /dev/pts; mount -t tmpfs shm /dev/shm
ln -s /proc/self/fd /dev/fd; ln -s fd/0 /dev/stdin; ln -s fd/1 /dev/stdout; ln -s fd/2 /dev/stderr
ip link set lo up; ldconfig; uname -rm
cd /checkout; bash /command 2>&1 </dev/null | cat
echo "{EXIT_CODE_PREFIX}${{PIPESTATUS[0]}}"
busybox poweroff -f
"""


def run_checked(*argv, **options):
    return subprocess.run(list(map(str, argv)), check=True, **options)


def write_executable(path, text):
    path.write_text(text)
    path.chmod(0o755)


def build_root(root, mirror):
    """Unpack Debian and Python. No arm64 program can run yet, so this does the work of their installation scripts."""
    debian_options = ["--variant=extract", "--architectures=arm64", "--skip=check/qemu", f"--include={DEBIAN_PACKAGES}"]
    run_checked("mmdebstrap", *debian_options, "trixie", root, mirror)
    conda_options = ["--platform", "linux-aarch64", "--relocate-prefix", "/opt/python", "--channel", "conda-forge"]
    run_checked("micromamba", "create", "-qy", "-p", root / "opt/python", *conda_options, f"python={PYTHON_VERSION}")
    for name in ("passwd", "group"):
        shutil.copy(root / f"usr/share/base-passwd/{name}.master", root / "etc" / name)
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n::1 localhost\n")
    certificates = b"".join(path.read_bytes() for path in (root / "usr/share/ca-certificates").rglob("*.crt"))
    (root / "etc/ssl/certs/ca-certificates.crt").write_bytes(certificates)
    (root / "usr/bin/cc").symlink_to("gcc")
    (root / "usr/bin/awk").symlink_to("mawk")
    run_checked("depmod", "--basedir", root, next((root / "usr/lib/modules").iterdir()).name)
    # Bytecode does not depend on the architecture, and the emulator is slow to compile it.
    stdlib_directory = root / f"opt/python/lib/python{PYTHON_VERSION}"
    compile_command = ["python", "-m", "compileall", "-q", "-x", "/test/", stdlib_directory]
    run_checked("uv", "run", "--no-project", "--python", PYTHON_VERSION, *compile_command, cwd="/")


def install_checkout(root):
    shutil.rmtree(root / "checkout", ignore_errors=True)
    for name in ("scripts", "tests"):
        shutil.copytree(CHECKOUT_DIRECTORY / name, root / "checkout" / name)
    shutil.copy(CHECKOUT_DIRECTORY / "pyproject.toml", root / "checkout")
    venv = root / "opt/venv"
    target_options = ["--prefix", venv, "--python", PYTHON_VERSION, "--python-platform", "aarch64-manylinux_2_39"]
    packages = [".", "--group", "dev", "--reinstall-package", "toolrun"]
    run_checked("uv", "pip", "install", "-q", "--compile-bytecode", *target_options, *packages, cwd=CHECKOUT_DIRECTORY)
    (venv / "pyvenv.cfg").write_text("home = /opt/python/bin\ninclude-system-site-packages = false\n")
    (venv / "bin/python").unlink(missing_ok=True)
    (venv / "bin/python").symlink_to(f"/opt/python/bin/python{PYTHON_VERSION}")


def build_initramfs(root, directory):
    """Return the path of an initramfs that loads the disk driver, which Debian builds as a module."""
    content_directory = directory / "initramfs"
    content_directory.mkdir(exist_ok=True)
    shutil.copy(root / "usr/bin/busybox", content_directory)
    driver_path = next((root / "usr/lib/modules").rglob("virtio_blk.ko.xz"))
    (content_directory / "virtio_blk.ko").write_bytes(lzma.decompress(driver_path.read_bytes()))
    write_executable(content_directory / "init", INITRAMFS_SCRIPT)
    archive_path = directory / "initramfs.cpio"
    file_names = b"busybox\nvirtio_blk.ko\ninit\n"
    run_checked("cpio", "--quiet", "-o", "-H", "newc", "-O", archive_path, input=file_names, cwd=content_directory)
    return archive_path


def run_machine(root, directory, command):
    """Boot the machine, print its console, and return the exit code of `command`."""
    write_executable(root / "init", INIT_SCRIPT)
    (root / "command").write_text(command)
    image_path = directory / "disk.img"
    image_path.unlink(missing_ok=True)
    run_checked("mke2fs", "-q", "-t", "ext4", "-d", root, image_path, "16G")
    argv = [
        *("qemu-system-aarch64", "-machine", "virt", "-cpu", "neoverse-n1", "-smp", "2", "-m", "6G"),
        *("-nographic", "-nic", "none", "-no-reboot", "-append", "console=ttyAMA0 quiet panic=-1"),
        *("-kernel", next((root / "boot").glob("vmlinuz-*")), "-initrd", build_initramfs(root, directory)),
        *("-drive", f"file={image_path},format=raw,if=virtio,cache=unsafe"),
    ]
    exit_code = 1
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, errors="replace") as emulator:
        for line in emulator.stdout:
            print(line, end="", flush=True)
            # The kernel's last message can continue this line.
            if match := re.match(EXIT_CODE_PREFIX + r"(\d+)", line):
                exit_code = int(match[1])
    return exit_code


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mirror", required=True, help="the URL of a Debian mirror")
    parser.add_argument("directory", type=Path)
    parser.add_argument("command")
    arguments = parser.parse_args()
    directory = arguments.directory.resolve()
    root = directory / "root"
    if not root.exists():
        partial_root = directory / "partial-root"
        shutil.rmtree(partial_root, ignore_errors=True)
        directory.mkdir(parents=True, exist_ok=True)
        build_root(partial_root, arguments.mirror)
        partial_root.rename(root)
    install_checkout(root)
    return run_machine(root, directory, arguments.command)


if __name__ == "__main__":
    sys.exit(main())
