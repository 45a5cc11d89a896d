"""Real hosts for tests: network namespaces, joined by veth to a bridge in a namespace of its own.

    with netns.Network(2) as network:
        near, far = network.hosts
        subprocess.run([*far.prefix, "hostname"])

No namespace has a name or a route to the outside. Each is held by a process that ends when this
one does, however that happens, so none is left behind. As on Debian, a host's own name resolves to
127.0.1.1 there and to its address on the others. Its name server is 127.0.0.1, where none listens.
"""

import contextlib
import ctypes
import dataclasses
import fcntl
import functools
import os
import pathlib
import shutil
import socket
import struct
import subprocess
import tempfile

import pytest

ETHERNET_MTU = 1500

_NEW_NETWORK = 0x40000000  # CLONE_NEWNET
_SET_FLAGS, _SET_MTU, _UP = 0x8914, 0x8922, 1  # SIOCSIFFLAGS, SIOCSIFMTU and IFF_UP
_KINDS = {"net": "--net", "uts": "--uts", "mnt": "--mount"}
_UNSHARE = ["unshare", *_KINDS.values()]
_PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
_PROBE = (
    "ip link add bridge0 type bridge && ip link add eth0 type veth peer name eth1 && "
    "mount --bind /etc/hosts /etc/hosts && nsenter --version"
)


@dataclasses.dataclass(frozen=True)
class Host:
    """Its interfaces are eth0, eth1 and so on, each on a separate bridge. It can be pickled."""

    number: int
    holder: int
    switch: int

    @property
    def name(self):
        return f"node{self.number}"

    def ipv4(self, interface=0):
        return f"10.77.{interface}.{self.number + 1}"

    def ipv6(self, interface=0):
        return f"fd77:{interface + 1}::{self.number + 1}"

    @property
    def prefix(self):
        """Put before a command, to run it on this host in the present directory."""
        return ["nsenter", f"--target={self.holder}", *_KINDS.values(), f"--wd={os.getcwd()}"]

    def enter(self):
        """Move the calling process here. It must have only one thread."""
        libc, directory = ctypes.CDLL(None, use_errno=True), os.getcwd()
        for kind in _KINDS:
            with open(f"/proc/{self.holder}/ns/{kind}") as namespace:
                if libc.setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"can't enter {self.name}'s {kind} namespace")
        os.chdir(directory)

    def shell(self, script):
        return _shell(self.holder, script)

    def cut(self, interface=0):
        """Lose its packets at the switch. The host's own interface stays up, and sees no error."""
        _shell(self.switch, f"ip link set port{self.number}x{interface} nomaster")

    def mend(self, interface=0):
        _shell(self.switch, f"ip link set port{self.number}x{interface} master bridge{interface}")

    def bytes_sent(self, interface=0):
        table = pathlib.Path(f"/proc/{self.holder}/net/dev").read_text()
        return int(table.partition(f"eth{interface}:")[2].split()[8])


class Network(contextlib.ExitStack):
    """Skips the test where it can't be made. `families` has "ipv4", "ipv6" or both."""

    def __init__(self, size, *, interfaces=1, families=("ipv4",)):
        super().__init__()
        if reason := _obstacle():
            pytest.skip(f"network namespaces can't be made here: {reason}")
        if "ipv6" in families and not os.path.exists("/proc/net/if_inet6"):
            pytest.skip("this kernel has no IPv6")
        self._interfaces, self._families = range(interfaces), families
        try:
            self._files = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
            self._switch = self._hold()
            self.hosts = [Host(number, self._hold(), self._switch) for number in range(size)]
            self._wire()
            for host in self.hosts:
                self._configure(host)
        except BaseException:
            self.close()
            raise

    def _hold(self):
        command = [*_UNSHARE, "sh", "-c", "echo; exec cat"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.enter_context(holder)
        self.callback(holder.kill)  # A fork of this process may keep the pipe open.
        # Until it prints, it may still be in this process's namespaces.
        if not holder.stdout.readline():
            raise RuntimeError("unshare failed")
        return holder.pid

    def _wire(self):
        commands = []
        for i in self._interfaces:
            commands.append(f"link add bridge{i} up type bridge mcast_snooping 0")
            for host in self.hosts:
                port = f"port{host.number}x{i}"
                commands.append(f"link add {port} type veth peer name eth{i} netns {host.holder}")
                commands.append(f"link set {port} master bridge{i} up")
        _shell(self._switch, _ip(commands))

    def _configure(self, host):
        commands = ["link set lo up"]
        names = ["127.0.0.1 localhost", f"127.0.1.1 {host.name}"]
        for family in self._families:
            suffix = "/24" if family == "ipv4" else "/64 nodad"
            for i in self._interfaces:
                commands.append(f"address add {getattr(host, family)(i)}{suffix} dev eth{i}")
            names += [f"{getattr(far, family)()} {far.name}" for far in self.hosts if far != host]
        commands += [f"link set eth{i} up" for i in self._interfaces]
        script = [f"printf {host.name} > /proc/sys/kernel/hostname"]
        for name, lines in {"hosts": names, "resolv.conf": ["nameserver 127.0.0.1"]}.items():
            file = self._files / f"{host.name}.{name}"
            file.write_text("\n".join([*lines, ""]))
            if os.path.exists(f"/etc/{name}"):
                script.append(f"mount --bind '{file}' /etc/{name}")
        host.shell("\n".join([*script, _ip(commands)]))


@functools.cache
def loopback():
    """The path of a namespace whose only interface is a loopback with Ethernet's MTU, or None.

    The usual MTU of 65536 makes socket buffers so large that they hide what a real network shows.
    The namespace lasts as long as this process.
    """
    with open("/proc/thread-self/ns/net") as home:
        if ctypes.CDLL(None).unshare(_NEW_NETWORK):
            return None
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, _SET_MTU, struct.pack("16si20x", b"lo", ETHERNET_MTU))
                fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sh22x", b"lo", _UP))
            return f"/proc/{os.getpid()}/fd/{os.open('/proc/thread-self/ns/net', os.O_RDONLY)}"
        finally:
            _set_network(home)


def join(path):
    """Move this thread, and so those that it starts, to a network namespace. None stays here."""
    if path is not None:
        with open(path) as namespace:
            _set_network(namespace)


@contextlib.contextmanager
def visit(path):
    """As `join`, for a while. Sockets stay in the namespace in which they were made."""
    with open("/proc/thread-self/ns/net") as home:
        join(path)
        try:
            yield
        finally:
            if path is not None:
                _set_network(home)


def _set_network(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _NEW_NETWORK):
        raise OSError(ctypes.get_errno(), "can't enter a network namespace")


def _ip(commands):
    return "\n".join(["ip -batch - <<END", *commands, "END"])


def _shell(holder, script):
    command = ["nsenter", f"--target={holder}", *_KINDS.values(), "sh", "-ec", script]
    done = subprocess.run(command, capture_output=True, text=True, env={"PATH": _PATH})
    if done.returncode:
        raise RuntimeError(f"{script}\nfailed: {done.stderr}")
    return done.stdout


@functools.cache
def _obstacle():
    if not shutil.which("unshare"):
        return "unshare is not installed"
    command = [*_UNSHARE, "sh", "-c", _PROBE]
    done = subprocess.run(command, capture_output=True, text=True, env={"PATH": _PATH})
    return (done.stderr.strip() or "unshare failed") if done.returncode else None
