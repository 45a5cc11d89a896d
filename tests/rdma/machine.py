"""Runs a command in a virtual machine that has Soft-RoCE, and exits with its status.

    python tests/rdma/machine.py ibv_devinfo

The guest sees this machine's files, read-only, so the same Python and build run there. It has no
outside network. `rxe0` lies on the dummy `d0`. Needs Debian 12 on x86-64, with the packages that
.ci/run lists; the kernel is fetched into build/rdma, and is not installed.
"""

import lzma
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

CACHE = Path(__file__).resolve().parents[2] / "build" / "rdma"
# On Debian 12's own 6.1, a missing fence and a full send queue never show.
KERNEL = "linux-image-6.12-amd64"
MODULES = ["virtio_pci", "9pnet_virtio", "9p", "dummy", "crc32_generic", "ib_uverbs", "rdma_rxe"]
MODULES += ["veth"]
# Where those and their dependencies lie. Indexing all modules would take longer than a boot.
FOLDERS = ["drivers/infiniband/core", "drivers/infiniband/sw", "drivers/virtio", "net/9p", "fs/9p"]
FOLDERS += ["fs/netfs", "drivers/net/dummy*", "crypto/crc32*", "net/ipv?/*udp_tunnel*"]
FOLDERS += ["drivers/net/veth*"]
TOOLS = ["qemu-system-x86_64", "busybox", "cpio", "depmod", "rdma", "ibv_devinfo", "apt-get"]
CORES, LIMIT = 2, 900
PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])

INIT = """#!/busybox sh
for module in /modules/*; do /busybox insmod $module; done
/busybox mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
/busybox mount -t proc proc /host/proc
/busybox mount -t sysfs sysfs /host/sys
/busybox mount -t devtmpfs devtmpfs /host/dev
/busybox mkdir /host/dev/shm
/busybox mount -t tmpfs tmpfs /host/dev/shm
/busybox chroot /host /bin/sh -ec {script}
echo $? > /host/dev/ttyS1
/busybox reboot -f
"""
SCRIPT = """export PATH={path} HOME=/dev/shm TMPDIR=/dev/shm LANG=C.UTF-8 _COTERIE_GUEST=1
ln -s /proc/self/fd /dev/fd
ip link set lo up
ip link add d0 up mtu 4200 type dummy
ip address add 10.88.0.1/24 dev d0
rdma link add rxe0 type rxe netdev d0
ulimit -l unlimited
cd {directory}
exec {command}
"""


def run(*command, **options):
    options = {"check": True, "stdout": subprocess.PIPE, "text": True} | options
    return subprocess.run(command, env=os.environ | {"PATH": PATH}, **options).stdout


def fetch_kernel(into):
    """Leaves `vmlinuz`, and `modules/` with names that sort in the order in which they load."""
    found = re.search(
        r"Depends: (linux-image-\S+)", run("apt-cache", "depends", KERNEL, check=False)
    )
    if not found:
        sys.exit(f"apt doesn't know {KERNEL}: run apt-get update, on Debian 12")
    package = found[1]
    version = package.removeprefix("linux-image-")
    with tempfile.TemporaryDirectory(dir=into.parent) as name:
        work = Path(name)
        run("apt-get", "download", "-qq", "-o", "APT::Sandbox::User=root", package, cwd=work)
        wanted = ["./boot/vmlinuz*", "*/modules.builtin*", "*/modules.order"]
        wanted += [f"*/kernel/{folder}" for folder in FOLDERS]
        unpack = f"dpkg-deb --fsys-tarfile *.deb | tar -x --wildcards {shlex.join(wanted)}"
        run("sh", "-c", unpack, cwd=work)
        root = work / "usr" if (work / "usr").exists() else work
        run("depmod", "-b", root, version)
        order = run("modprobe", "-d", root, "-S", version, "--show-depends", "-a", *MODULES)
        (work / "ready/modules").mkdir(parents=True)
        for number, path in enumerate(dict.fromkeys(re.findall(r"insmod (\S+)", order))):
            module = work / f"ready/modules/{number:02}-{Path(path).stem}"
            module.write_bytes(lzma.decompress(Path(path).read_bytes()))
        (work / f"boot/vmlinuz-{version}").rename(work / "ready/vmlinuz")
        (work / "ready").rename(into)


def pack_initramfs(work, kernel, command):
    root = work / "root"
    shutil.copytree(kernel / "modules", root / "modules")
    shutil.copy(shutil.which("busybox", path=PATH), root)
    (root / "host").mkdir()
    script = SCRIPT.format(
        path=shlex.quote(PATH),
        directory=shlex.quote(os.getcwd()),
        command=shlex.join(command),
    )
    (root / "init").write_text(INIT.format(script=shlex.quote(script)))
    (root / "init").chmod(0o755)
    run("sh", "-c", "find . | cpio --quiet -o -H newc > ../initramfs", cwd=root)
    return work / "initramfs"


def boot(command):
    if missing := [tool for tool in TOOLS if not shutil.which(tool, path=PATH)]:
        return f"{', '.join(missing)} not found: install the packages that .ci/run lists"
    CACHE.mkdir(parents=True, exist_ok=True)
    if not (kernel := CACHE / f"{KERNEL}-{zlib.crc32(repr(MODULES).encode()):x}").exists():
        fetch_kernel(kernel)
    with tempfile.TemporaryDirectory() as name:
        status = Path(name) / "status"
        share = "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"
        run(
            *("qemu-system-x86_64", "-accel", "tcg,thread=multi", "-smp", str(CORES), "-m", "2G"),
            # Emulated AVX is slower than none.
            *("-cpu", "Nehalem", "-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"),
            *("-kernel", kernel / "vmlinuz", "-virtfs", share),
            *("-initrd", pack_initramfs(Path(name), kernel, command)),
            # With fixed addresses, code is translated once and not for every process.
            *("-append", "console=ttyS0 loglevel=3 panic=-1 mitigations=off norandmaps nokaslr"),
            *("-serial", "stdio", "-serial", f"file:{status}"),
            stdin=subprocess.DEVNULL,
            stdout=None,
            timeout=LIMIT,
        )
        text = status.read_text().strip()
    return int(text) if text.isdecimal() else "the guest ended without running the command"


if __name__ == "__main__":
    sys.exit(boot(sys.argv[1:] or ["ibv_devinfo"]))
