# SPDX-License-Identifier: GPL-2.0
"""One guest: its commands, files, kernel log, modules and links."""

import os
import re
import shlex
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from . import adapters, blocks, builds, qemu, reports, uefi
from .builds import Driver
from .channel import TIMEOUT, Channel, Job, Result
from .kernels import System
from .util import TOP, BedError, Skip, wait_for

BOOT_TIMEOUT = 600
MTU = 9000
RESET = f". {shlex.quote(str(TOP / 'selftests/bed/guest/reset.sh'))}"
FABRIC_MODULES = {"rxe": "rdma_rxe", "siw": "siw"}


@dataclass(frozen=True)
class Port:
    """A network card, and the cable in it."""

    segment: int
    cable: Path
    server: bool


@dataclass(frozen=True)
class Hardware:
    """What is fixed when a guest boots."""

    cpus: int = 1
    memory: int = 1024
    cmdline: str = ""
    counted: bool = False
    """Whether it is emulated such that `instructions` works. It needs one CPU."""
    profiled: bool = False
    """Whether it is emulated such that `block_counts` is kept. It needs one CPU."""
    secure_boot: Path | None = None
    """A DER certificate: boot under Secure Boot, with that as the machine owner's key."""


class Guest:
    """A QEMU guest whose root is a writable overlay of the build root."""

    def __init__(
        self, index: int, system: System, hardware: Hardware, ports: Sequence[Port], logs: Path
    ) -> None:
        self.index = index
        self.name = "abcdefgh"[index]
        self.system = system
        self.hardware = hardware
        self.ports = ports
        self.console = logs / f"{self.name}.console"
        self.console.touch()
        self.share = logs / "share"
        """A host directory that all guests can write to, as /share."""
        self.terminal = ports[0].cable.with_name(f"{self.name}.terminal")
        self.block_counts = ports[0].cable.with_name(f"{self.name}.blocks")
        """The file for `blocks.snapshot`."""
        self.env: dict[str, str] = {}
        """Variables exported to every command; emptied after each test."""
        self.driver: Driver | None = None
        self.adapter: str | None = None
        """The profile of the strict adapter, if that is loaded in soft-RoCE's place."""
        self._process: qemu.Process | None = None
        self._channel: Channel | None = None
        self._modules: Path | None = None
        self._network: tuple[str, int, str | None] = ("rxe", 1, None)
        self._network_state = ""
        self._unplugged: set[int] = set()
        self._log_start = 0
        self._allowed: list[str] = []

    def __repr__(self) -> str:
        return f"<guest {self.name}>"

    @property
    def lustre(self) -> Path:
        """The built Lustre tree that fits this guest's kernel."""
        if not self.system.lustre:
            raise BedError("the test was not declared with lustre=True")
        return self.system.lustre

    @property
    def debug(self) -> bool:
        """Whether the kernel has KASAN and lockdep."""
        return self.system.kernel.name == "debug"

    @property
    def alive(self) -> bool:
        return self._channel is not None and not self._channel.closed

    # Commands and files

    def _start(self, kind: str, argument: bytes, what: str) -> Job:
        if not self._channel:
            raise BedError(f"{self.name}: {what}: the guest is not running")
        return self._channel.start(kind, argument, what)

    def spawn(self, command: str) -> Job:
        """Start a bash command and return at once. It is killed when the test ends."""
        exports = "".join(f"export {k}={shlex.quote(v)}; " for k, v in self.env.items())
        return self._start("x", (exports + command).encode(), command)

    def run(
        self, command: str, timeout: float = TIMEOUT, *, check: bool = True, stdin: str | bytes = ""
    ) -> Result:
        """Run a bash command to its end."""
        job = self.spawn(command)
        job.send(stdin)
        job.close_stdin()
        return job.wait(timeout, check=check)

    def sh(self, command: str, timeout: float = TIMEOUT) -> str:
        """Run a bash command that must succeed, and return its output, stripped."""
        return self.run(command, timeout).out.strip()

    def _file(self, kind: str, path: str | Path, data: bytes, timeout: float) -> bytes:
        job = self._start(kind, f"{path}\0".encode() + data, f"access to {path}")
        if error := job.wait(timeout, check=False).status:
            raise OSError(error, os.strerror(error), f"{self.name}:{path}")
        return bytes(job.stdout)

    def read(self, path: str | Path, timeout: float = TIMEOUT) -> str:
        """Read a file, much faster than `cat`. Raises the guest's OSError."""
        return self._file("r", path, b"", timeout).decode(errors="replace")

    def write(self, path: str | Path, data: str | bytes, timeout: float = TIMEOUT) -> None:
        """Write a file with one system call. Raises the guest's OSError."""
        self._file("w", path, data.encode() if isinstance(data, str) else data, timeout)

    # The kernel log

    def _console_from(self, offset: int) -> str:
        with self.console.open("rb") as file:
            file.seek(offset)
            return file.read().decode(errors="replace").replace("\r", "")

    def mark(self) -> int:
        """Return the present position in the log, for `since`."""
        return self.console.stat().st_size

    def dmesg(self, since: int | None = None) -> str:
        """Return the kernel log since the test began, or since a mark."""
        return self._console_from(self._log_start if since is None else since)

    def wait_log(self, pattern: str, timeout: float = 60, since: int | None = None) -> str:
        """Wait for a whole log line that matches, and return it."""
        line = re.compile(f"^.*(?:{pattern}).*(?=\n)", re.MULTILINE)
        what = f"'{pattern}' in the log of {self.name}"
        return wait_for(lambda: line.search(self.dmesg(since)), what, timeout)[0]

    def allow(self, pattern: str) -> None:
        """Excuse, for this test, a kernel report that is not ours, by its first line."""
        self._allowed.append(pattern)

    def reports(self) -> list[str]:
        """Return the first line of each kernel report in this test that is not excused."""
        return reports.first_lines(self.dmesg(), self._allowed)

    def next_test(self) -> None:
        """Forget the log and the excuses of the test that has ended."""
        self._log_start = self.mark()
        self._allowed.clear()

    def dump_state(self) -> None:
        """Put what a stuck guest is doing on its console."""
        try:
            self.write("/proc/sysrq-trigger", "w", timeout=20)
        except (BedError, OSError):
            with suppress(BedError):
                self.monitor("inject-nmi")
                time.sleep(2)

    # Modules

    def module(self, driver: Driver = "standin") -> Path:
        """Return the path, here and in the guest, of a ko2iblnd.ko, building it if need be."""
        return builds.module(self.system, driver)

    def use(self, driver: Driver | None) -> None:
        """Make `modprobe ko2iblnd` load `driver`. Lustre's other modules come with it."""
        if self.adapter:
            # Lustre's C driver syncs no message buffer, and leaves keys live.
            c_runs = self.driver == "c" and "ko2iblnd " in self.read("/proc/modules")
            self.write("/sys/module/rdma_rxe/parameters/lenient", str(int(driver == "c" or c_runs)))
        self.driver = driver
        source = builds.modules_directory(self.system, driver)
        if source != self._modules:
            self._modules = None
            target = f"/lib/modules/{source.name}"
            copy = f"cp -rs {shlex.quote(str(source))} {target}"
            self.sh(f"rm -rf {target} && mkdir -p /lib/modules && {copy}")
            self._modules = source

    def load(self, driver: Driver = "standin", **parameters: object) -> None:
        """Load ko2iblnd with module parameters."""
        self.use(driver)
        self.sh(shlex.join(["modprobe", "ko2iblnd", *(f"{k}={v}" for k, v in parameters.items())]))

    def unload(self) -> None:
        """Unload the driver and all of Lustre."""
        self.sh(f"{RESET}; unload_modules")

    # Links

    def address(self, link: int = 0) -> str:
        """Return the address of eth<link>, in a /16."""
        return f"10.{self.ports[link].segment}.0.{self.index + 1}"

    @property
    def ip(self) -> str:
        return self.address()

    def carrier(self, link: int, *, up: bool) -> None:
        """Plug or unplug eth<link> at this guest's end."""
        self.monitor("set_link", name=f"eth{link}", up=up)
        (self._unplugged.discard if up else self._unplugged.add)(link)

    def add_rdma(self, link: int = 0, interface: str = "") -> None:
        """Put the test's kind of RDMA device, rxe<link> or siw<link>, on eth<link> by default."""
        fabric = self._network[0]
        self.sh(f"rdma link add {fabric}{link} type {fabric} netdev {interface or f'eth{link}'}")

    def revive_soft_roce(self, interface: str = "eth0", *, force: bool = False) -> bool:
        """Make the first RDMA device again if it has lost its management queue pair, or `force`.

        Soft-RoCE loses it for good when it cannot queue a packet: while the link is down, or
        while its queueing discipline is being replaced.
        """
        dead = force or "state ERR" in self.sh("rdma resource show qp lqpn 1")
        if dead:
            self.delete_rdma()
            self.add_rdma(interface=interface)
        return dead

    def delete_rdma(self, link: int = 0, timeout: float = TIMEOUT) -> None:
        self.sh(f"rdma link delete {self._network[0]}{link}", timeout)

    def _fit(self, adapter: str | None) -> str:
        """Return the commands that exchange soft-RoCE's module, if it is the wrong one."""
        if adapter == self.adapter:
            return ":"
        if not adapter:
            return "unload_soft_roce"
        return f"load_strict {shlex.quote(str(adapters.module(self.system.kernel)))} {adapter}"

    def allow_programs(self) -> None:
        """Let programs use RDMA in this test, or raise Skip. They need plain soft-RoCE."""
        if not self.system.kernel.has_user_access:
            raise Skip(f"{self.system.kernel.stack} was built without user access")
        self.use_soft_roce()

    def use_soft_roce(self) -> None:
        """Have plain soft-RoCE for this test, even if it is a strict one."""
        if self.adapter:
            self.configure(*self._network[:2])

    def configure(self, fabric: str, links: int, adapter: str | None = None) -> None:
        """Bring up the first `links` cards with RDMA on top, unless that is how they are."""
        if fabric != "rxe" or not adapters.fits(self.system.kernel):
            adapter = None
        wanted = (fabric, min(links, len(self.ports)), adapter)
        if self._network_state and wanted == self._network:
            return
        self._network = wanted
        steps = ["link set lo up"]
        for link in range(wanted[1]):
            steps += [f"address add {self.address(link)}/16 dev eth{link}"]
            steps += [f"link set eth{link} mtu {MTU} up"]
        user_access = "ib_uverbs rdma_ucm" if self.system.kernel.has_user_access else ""
        modules = f"{user_access} {FABRIC_MODULES[fabric]}"
        load = f"{self._fit(adapter)} && modprobe -a {modules}"
        self.run(f"{RESET}; clear_network; {load} && ip -batch -", stdin="\n".join(steps))
        self.adapter = adapter
        for link in range(wanted[1]):
            self.add_rdma(link)
        states = [f"/sys/class/net/eth{link}/operstate" for link in range(wanted[1])]
        wait_for(lambda: all(self.read(state) == "up\n" for state in states), "the links")
        self._network_state = self.sh(f"{RESET}; network_state")

    # Life cycle

    def monitor(self, command: str, /, **arguments: object) -> object:
        """Run a QMP command, such as "stop" or "cont"."""
        if not self._process:
            raise BedError(f"{self.name}: {command}: the guest is not running")
        return self._process.command(command, **arguments)

    def instructions(self) -> int:
        """Return how many instructions it has executed since it was powered on."""
        return int(cast("dict[str, int]", self.monitor("query-replay"))["icount"])

    def _devices(self, channel: int) -> list[str]:
        export = "local,security_model=none,multidevs=remap"
        devices = [
            *("-chardev", f"file,id=console,path={self.console},append=on"),
            *("-serial", "chardev:console"),
            *("-serial", f"unix:{self.terminal},server=on,wait=off"),
            *("-virtfs", f"{export},path=/,mount_tag=root,readonly=on"),
            *("-virtfs", f"{export},path={self.share},mount_tag=share"),
            *("-chardev", f"socket,id=channel,fd={channel}"),
            *("-device", "virtio-serial-pci,max_ports=2"),
            *("-device", "virtserialport,chardev=channel,nr=1"),
        ]
        for link, port in enumerate(self.ports):
            mac = f"52:54:00:00:{link:02x}:{self.index + 1:02x}"
            card = f"id=eth{link},netdev=cable{link},mac={mac},host_mtu={MTU},rx_queue_size=1024"
            devices += qemu.cable(f"cable{link}", port.cable, server=port.server)
            devices += ["-device", f"virtio-net-pci,{card},romfile="]
        return devices

    def power_on(self) -> None:
        """Boot, leaving the network down."""
        self.share.mkdir(parents=True, exist_ok=True)
        hardware = self.hardware
        boot = qemu.boot_arguments(
            self.system.kernel,
            hardware.cpus,
            hardware.memory,
            # On one CPU the kernel would otherwise remove its lock prefixes.
            f"{hardware.cmdline} noreplace-smp" if hardware.profiled else hardware.cmdline,
            counted=hardware.counted,
            emulated=hardware.profiled,
        )
        if hardware.profiled:
            boot += blocks.arguments(self.block_counts)
        if hardware.secure_boot:
            boot = uefi.secure_boot(boot, hardware.secure_boot, self.console.with_suffix(".uefi"))
        ours, theirs = socket.socketpair()
        with theirs:
            fd = theirs.fileno()
            log = self.console.with_suffix(".qemu")
            self._process = qemu.Process([*boot, *self._devices(fd)], log, [fd])
        self._channel = Channel(self.name, ours)
        if not self._channel.wait_ready(BOOT_TIMEOUT):
            raise BedError(f"{self.name} did not boot; see {self.console}")
        self.write("/proc/sys/kernel/printk", "8")
        self.write("/proc/sys/kernel/hostname", self.name)
        self.write("/etc/hosts", f"127.0.0.1 localhost\n{self.ip} {self.name}\n")
        self.use(None)

    def kill(self) -> None:
        """Cut the power."""
        if self._process:
            self._process.kill()
        self._process = self._channel = self._modules = self.adapter = None
        self._network_state = ""
        self._unplugged.clear()

    def reboot(self) -> None:
        """Cut the power if it is on, boot, and bring the network up as the test declared it."""
        self.kill()
        self.power_on()
        self.configure(*self._network)

    def clean(self) -> None:
        """Stop the test's commands, unload its modules and notice changes to the network."""
        if not self._channel:
            return
        self.monitor("cont")
        jobs = self._channel.jobs()
        for job in jobs:
            job.kill()
        for job in jobs:
            job.wait(check=False)
        for link in list(self._unplugged):
            self.carrier(link, up=True)
            self._network_state = ""
        state = self.sh(
            f"{RESET}; tell_strict calm; unload_modules >&2 || exit; reset_strict\n"
            "for f in /etc/modprobe.d/*; do [ ! -e $f ] || rm $f; done; network_state"
        )
        if state != self._network_state:
            self._network_state = ""
        self.env.clear()
