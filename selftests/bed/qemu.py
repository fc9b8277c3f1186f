# SPDX-License-Identifier: GPL-2.0
"""QEMU processes: guests, the switches between them, and the choice of accelerator."""

import json
import os
import socket
import subprocess
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from . import builds
from .kernels import Kernel
from .util import CACHE, BedError, host, locked, setting

QEMU = ("qemu-system-x86_64", "-nodefaults", "-no-user-config", "-display", "none", "-no-reboot")
KVM = ("-accel", "kvm", "-cpu", "host")
TCG = ("-accel", "tcg,tb-size=256", "-cpu", "qemu64,+rdrand")
KVM_PROBE_SECONDS = 10
COUNTED_TSC_KHZ = 1_000_000

# The parent-death signal follows the thread that forked, so one lasting thread starts them all.
_launcher = ThreadPoolExecutor(1)


class Process:
    """One QEMU, with its monitor. It does not outlive us."""

    def __init__(self, arguments: Sequence[str], log: Path, fds: Sequence[int] = ()) -> None:
        ours, theirs = socket.socketpair()
        monitor = ("-chardev", f"socket,id=qmp,fd={theirs.fileno()}", "-mon", "qmp,mode=control")
        with theirs, log.open("ab") as output:
            self._process = _launcher.submit(
                lambda: subprocess.Popen(
                    ("setpriv", "--pdeathsig", "KILL", *QEMU, *monitor, *arguments),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=(theirs.fileno(), *fds),
                    start_new_session=True,
                )
            ).result()
        ours.settimeout(60)
        self._log = log
        self._lock = threading.Lock()
        self._monitor = ours.makefile("rw")
        ours.close()
        self.command("qmp_capabilities")

    def command(self, name: str, /, **arguments: object) -> object:
        """Run a monitor (QMP) command."""
        with self._lock:
            try:
                print(json.dumps({"execute": name, "arguments": arguments}), file=self._monitor)
                self._monitor.flush()
                for line in self._monitor:
                    answer = json.loads(line)
                    if "error" in answer:
                        raise BedError(f"QEMU refused {name}: {answer['error']['desc']}")
                    if "return" in answer:
                        return answer["return"]
            except OSError:
                pass
        raise BedError(f"QEMU does not answer:\n{self._log.read_text()[-2000:]}")

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


def cable(name: str, path: Path, *, server: bool) -> list[str]:
    """Return the arguments for one end of a cable, which is a Unix socket."""
    role = "server=on" if server else "server=off,reconnect-ms=100"
    return ["-netdev", f"stream,id={name},{role},addr.type=unix,addr.path={path}"]


def switch(cables: Sequence[Path], log: Path) -> Process:
    """Join more than two ports, in a process that outlives any one guest."""
    arguments = ["-machine", "none"]
    for index, path in enumerate(cables):
        arguments += cable(f"cable{index}", path, server=True)
        arguments += ["-netdev", f"hubport,id=port{index},hubid=0,netdev=cable{index}"]
    return Process(arguments, log)


def _kvm_boots(kernel: Kernel) -> bool:
    """Boot without a root: a working KVM reaches the panic within a few seconds."""
    boot = ("-m", "1024", "-serial", "stdio", "-kernel", str(kernel.image))
    command = (*QEMU, *KVM, *boot, "-append", "console=ttyS0 quiet panic=-1")
    try:
        done = subprocess.run(
            command, input=b"", capture_output=True, timeout=KVM_PROBE_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return False
    return b"Unable to mount root" in done.stdout


@cache
def accelerator(kernel: Kernel) -> str:
    """Return "kvm" or "tcg". /dev/kvm can open and yet not work, as when nested."""
    if (choice := setting("ACCEL", "auto", ("auto", "kvm", "tcg"))) != "auto":
        return choice
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return "tcg"
    verdict = CACHE / f"accelerator-{os.uname().release}"
    with locked("accelerator"):
        if not verdict.exists():
            verdict.write_text("kvm" if _kvm_boots(kernel) else "tcg")
        return verdict.read_text()


@cache
def _tsc_khz() -> int:
    return int(host(builds.program("tsc_khz")))


def boot_arguments(
    kernel: Kernel,
    cpus: int,
    memory: int,
    options: str,
    *,
    counted: bool = False,
    emulated: bool = False,
) -> list[str]:
    """Return the arguments that boot `kernel` into our init."""
    line = (
        "console=ttyS0 loglevel=5 printk.time=1 printk.devkmsg=on log_buf_len=1M "
        "panic=-1 oops=panic unknown_nmi_panic nokaslr norandmaps net.ifnames=0 "
        "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin HOME=/root "
        # RHEL 9's kernel can crash while it gathers entropy by itself.
        f"random.trust_cpu=on PYTHONDONTWRITEBYTECODE=1 {options}"
    )
    emulated = emulated or counted or accelerator(kernel) == "tcg"
    if emulated:
        khz = COUNTED_TSC_KHZ if counted else _tsc_khz()
        line += f" clocksource=tsc tsc=reliable tsc_early_khz={khz} no_timer_check"
        line += " mitigations=off"
    return [
        *(TCG if emulated else KVM),
        *(("-icount", "shift=auto") if counted else ()),
        *("-smp", str(cpus), "-m", str(memory), "-kernel", str(kernel.image)),
        *("-initrd", str(builds.initramfs(kernel)), "-append", line),
    ]
