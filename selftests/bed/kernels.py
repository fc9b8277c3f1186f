# SPDX-License-Identifier: GPL-2.0
"""Guest kernels, and the RDMA stack and Lustre trees that fit them."""

import os
import re
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .util import CACHE, TOP, BedError, Skip, host

FLAVOURS = ("debug", "plain")
STOCK = CACHE / "stock-trixie/current"
CORE = "drivers/infiniband/core/ib_core.ko"


@dataclass(frozen=True)
class Kernel:
    """A bootable kernel with its modules and, to build against, its headers."""

    name: str
    image: Path
    build: Path
    modules: Path
    stack: Path | None = None
    """The vendor's RDMA stack that replaces the kernel's own."""

    @property
    def release(self) -> str:
        return self.modules.name

    @property
    def has_user_access(self) -> bool:
        """Whether programs, such as the scripted peer, can use RDMA."""
        return not self.stack or (self.stack / CORE).with_name("ib_uverbs.ko").exists()

    def has_rdma_driver(self, module: str) -> bool:
        top = self.stack or self.modules / "kernel"
        return any(top.glob(f"drivers/infiniband/sw/*/{module}.ko*"))


@dataclass(frozen=True)
class System:
    """What one guest runs."""

    kernel: Kernel
    lustre: Path | None = None
    variables: tuple[str, ...] = ()
    """More arguments for the make that builds our module."""

    @property
    def lustre_version(self) -> str:
        config = (self.lustre / "config.h").read_text() if self.lustre else ""
        return "".join(re.findall(r'#define LUSTRE_VERSION_STRING "(.*)"', config))


@cache
def kernel(name: str) -> Kernel:
    """Return one of our flavours, building it if need be, or a foreign kernel.

    A foreign kernel is a directory with `vmlinuz`, `lib/modules/<release>` and,
    if the driver is to be built for it, `build`. Any of them may be a link.
    "stock" is Debian 13's own, which selftests/run downloads.
    """
    if name in FLAVOURS:
        command = [str(TOP / "scripts/guest-kernel"), name]
        done = subprocess.run(command, text=True, stdout=subprocess.PIPE, check=False)
        if done.returncode:
            raise BedError(f"cannot build the {name} kernel")
        build = Path(done.stdout.strip())
        release = (build / "include/config/kernel.release").read_text().strip()
        modules = build / "install/lib/modules" / release
        return Kernel(name, build / "arch/x86/boot/bzImage", build, modules)
    top = STOCK.resolve() if name == "stock" else Path(name).absolute()
    releases = list(top.glob("lib/modules/*"))
    if len(releases) != 1 or not (top / "vmlinuz").exists():
        raise BedError(
            f"kernel '{name}' is not plain, debug, stock, "
            "or a directory with vmlinuz and one lib/modules/<release>"
        )
    stack = _stack()
    if stack and _built_for(stack / CORE) != releases[0].name:
        stack = None
    return Kernel(top.name, top / "vmlinuz", (top / "build").resolve(), releases[0], stack)


def chosen(default: str = "debug") -> str:
    """Return the name of the kernel that the user asked for."""
    return os.environ.get("KERNEL") or default


@cache
def _built_for(module: Path) -> str:
    return host("modinfo", "-F", "vermagic", module).split()[0]


@cache
def _stack() -> Path | None:
    if not (tree := os.environ.get("OFED")):
        return None
    if not Path(tree, CORE).exists():
        raise BedError(f"{tree} is not a built RDMA stack: it has no {CORE}")
    return Path(tree).resolve()


def lustre_release(tree: Path) -> str:
    """Return the release of the kernel that a Lustre tree was built for."""
    module = tree / "lnet/lnet/lnet.ko"
    if not module.exists():
        raise BedError(f"{tree} is not a built Lustre tree: it has no lnet/lnet/lnet.ko")
    return _built_for(module)


def _release(name: str) -> str:
    """Return a kernel's release without building it; nothing fits an unbuilt one."""
    if name not in FLAVOURS:
        return kernel(name).release
    file = CACHE / f"kernel-{name}/include/config/kernel.release"
    return file.read_text().strip() if file.exists() else "not built"


@cache
def lustre_trees() -> dict[str, Path]:
    """Map kernel names to the first tree, given or else found, that fits each."""
    trees = [Path(word) for word in os.environ.get("LUSTRE", "").split(":") if word]
    trees = trees or [path for name in FLAVOURS if (path := CACHE / f"lustre-{name}").exists()]
    releases = {_release(name): name for name in (chosen(), *FLAVOURS)}
    if STOCK.exists():
        releases.setdefault(_release("stock"), "stock")
    fitting: dict[str, Path] = {}
    for tree in trees:
        release = lustre_release(tree.resolve())
        if release not in releases:
            ours = ", ".join(f"{name}: {_release(name)}" for name in FLAVOURS)
            raise BedError(
                f"{tree} was built for Linux {release}, which is no guest kernel ({ours}); "
                "build it against the directory that scripts/guest-kernel prints"
            )
        fitting.setdefault(releases[release], tree.resolve())
    return fitting


def system(*, lustre: bool, only: str | None = None, prefer: str | None = None) -> System:
    """Choose a kernel, and with `lustre` a tree for it; raise Skip if there is none."""
    prefer = prefer or chosen()
    if (stack := _stack()) and (prefer in FLAVOURS or not kernel(prefer).stack):
        release = _built_for(stack / CORE)
        raise BedError(f"{stack} was built for Linux {release}; set KERNEL= to that kernel")
    if only == "plain" and prefer != "debug":
        only = prefer  # Any kernel without the slow checks will do.
    if not lustre:
        # A second kernel would double the time of a cold run.
        if only in FLAVOURS and only != prefer and not (CACHE / f"kernel-{only}/.built").exists():
            raise Skip(f"needs the {only} kernel; build it with `scripts/guest-kernel {only}`")
        return System(kernel(only or prefer))
    trees = lustre_trees()
    for name in (only,) if only else (prefer, *trees):
        if name in trees:
            return System(kernel(name), trees[name])
    kind = f" for the {only} kernel" if only else ""
    raise Skip(f"needs a Lustre tree built{kind} (LUSTRE=)")


def best_system(prefer: str, only: str | None = None) -> System:
    """Choose a kernel with a Lustre tree if there is one, else without."""
    try:
        return system(lustre=True, only=only, prefer=prefer)
    except Skip:
        if os.environ.get("LUSTRE"):
            raise BedError(f"no tree in LUSTRE was built for the {only} kernel") from None
        return system(lustre=False, only=only, prefer=prefer)


def for_a_first_try() -> System:
    """Choose the stock kernel, which needs no building, unless something needs another."""
    needs_ours = lustre_trees() or os.environ.get("ADAPTER", "") not in ("", "none")
    return best_system(chosen("plain" if needs_ours else "stock"))


def foreign_peer() -> System:
    """Return the kernel and Lustre of a C peer that differs from the node under test."""
    tree = os.environ.get("PEER_LUSTRE")
    if not tree:
        raise Skip("needs a second Lustre (PEER_LUSTRE=, PEER_KERNEL=)")
    peer = System(kernel(os.environ.get("PEER_KERNEL") or "plain"), Path(tree).resolve())
    release = lustre_release(Path(tree).resolve())
    if release != peer.kernel.release:
        raise BedError(f"{tree} was built for {release}; PEER_KERNEL is {peer.kernel.release}")
    return peer
