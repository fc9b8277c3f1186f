# SPDX-License-Identifier: GPL-2.0
"""One node's life: install, then an update of Lustre, of the kernel and of the RDMA stack.

After each step LNet loads the driver that install.md names, and carries traffic to a C peer.
The node begins with PEER_KERNEL and PEER_LUSTRE, and ends with KERNEL and OFED. LUSTRE names a
tree for each kernel; the second has Lustre's driver for both RDMA stacks.

The updates are debs that dpkg installs in the guest. DKMS runs there too, and its make finds
Lustre and the stack, but then takes a module that the host has compiled.
"""

import re
import shutil
from dataclasses import replace

from bed import Skip, builds, host, kernels, test
from install import kmod_package, package, put, scratch
from lustre import Node, start

from ._site import SLOW, serves

# All that the packages change. The guest's root does not outlast a boot.
DISK = (
    "/etc/default /etc/depmod.d /etc/modprobe.d /usr/lib/modules /usr/lib/modprobe.d "
    "/usr/lib/ko2iblnd-* /usr/sbin/ko2iblnd-* /usr/src/{ko2iblnd-*,lustre-built} "
    "/var/lib/dkms /var/lib/dpkg/{status,triggers,info/{ko2iblnd,site}-*}"
)
MAKEFILE = """\
all:
\tscripts/check-inputs --settings $(KDIR) >>/share/found
\tcp /share/built.ko ko2iblnd.ko
"""


class Site:
    """The node, and the packages of its kernel, its Lustre and its RDMA stack."""

    def __init__(self, bed):
        self.bed, self.guest = bed, bed[1]
        self.packages = 0
        (self.peer,) = start([bed[0]], ["c"])
        self.guest.sh("rm -r /lib/modules/*")

    def deb(self, name, system, lay_out):
        """Return a later version of a package, whose modules and sources `lay_out` makes."""
        self.packages += 1
        top, release = scratch(self.bed), system.kernel.release
        modules, sources = top / "usr/lib/modules" / release, top / "usr/src"
        (modules / "updates").mkdir(parents=True)
        sources.mkdir()
        lay_out(modules, sources)
        fields = f"Package: site-{name}-{release}\nVersion: {self.packages}\nArchitecture: all\n"
        put(top / "DEBIAN/control", f"{fields}Maintainer: -\nDescription: -\n")
        put(top / "DEBIAN/postinst", f"#!/bin/sh\ndepmod {release}\n")
        for path in top, top / "DEBIAN/postinst":
            path.chmod(0o755)
        file = self.guest.share / f"{name}-{self.packages}.deb"
        host("dpkg-deb", "-Znone", "--build", top, file)
        return file

    def kernel(self, system):
        def lay_out(modules, _):
            shutil.copytree(
                system.kernel.modules,
                modules,
                ignore=shutil.ignore_patterns(*UNUSED),
                dirs_exist_ok=True,
            )
            (modules / "build").symlink_to(system.kernel.build)

        return self.deb("kernel", system, lay_out)

    def lustre(self, system):
        def lay_out(modules, sources):
            extra = builds.modules_directory(system, "c") / "extra"
            for name in ("libcfs", "lnet", "lnet_selftest", "ko2iblnd"):
                shutil.copy(extra / f"{name}.ko", modules / "updates")
            (sources / "lustre-built").mkdir()
            (sources / "lustre-built" / system.kernel.release).symlink_to(system.lustre)

        return self.deb("lustre", system, lay_out)

    def stack(self, system):
        def lay_out(modules, sources):
            updates = builds.modules_directory(system, None) / "updates"
            shutil.copytree(updates, modules / "updates", dirs_exist_ok=True)
            (sources / "ofa_kernel/x86_64").mkdir(parents=True)
            (sources / "ofa_kernel/x86_64" / system.kernel.release).symlink_to(system.kernel.stack)

        return self.deb("ofed", system, lay_out)

    def install(self, *files):
        names = " ".join(f"/share/{file.name}" for file in files)
        self.guest.sh(f"dpkg --force-confold --install {names}", timeout=1800)
        assert not self.guest.sh("dpkg --audit")

    def boot(self, system):
        """Start `system`'s kernel, with only the modules that the packages have installed."""
        guest = self.guest
        guest.sh(f"tar -c --ignore-failed-read -f /share/disk.tar {DISK} /usr/src/ofa_*", 600)
        guest.kill()
        guest.system = system
        guest.power_on()
        guest.sh("rm -r /lib/modules/* && tar -x -C / -f /share/disk.tar", 600)
        guest.configure("rxe", 1)

    def runs(self, system, driver, why=""):
        """LNet must load `driver`; if that is Lustre's and ours is installed, the log says why."""
        self.guest.system = system
        mark = self.guest.mark()
        node = Node(self.guest, driver, installed=True)
        del self.guest.env["LUSTRE"]
        node.options(lnet="networks=o2ib(eth0)")
        serves(node, driver, self.peer)
        lines = [each for each in self.guest.dmesg(mark).splitlines() if "ko2iblnd-rust:" in each]
        assert [why in line for line in lines] == [True] * bool(why), lines
        is_vendors = re.search(r"^rdma_cm .*\(O", self.guest.read("/proc/modules"), re.M)
        assert bool(is_vendors) == bool(system.kernel.stack)
        stack = "the vendor's" if is_vendors else "its own"
        release = self.guest.sh("uname -r")
        self.bed.note(f"Linux {release}, {stack} stack, Lustre {system.lustre_version}: {driver}")


# Without these, depmod is quick.
UNUSED = ("build", "source", "sound", "netfilter", "wireless", "bluetooth")


def life(bed):
    """Return a node without this driver, its system, and each update with the loader's reason."""
    first, last = bed[1].system, bed[0].system
    if not last.kernel.stack or first.kernel.name not in kernels.lustre_trees():
        raise Skip("needs a vendor's RDMA stack (OFED=), and LUSTRE= for both kernels")
    new_lustre = replace(first, lustre=kernels.lustre_trees()[first.kernel.name])
    new_kernel = replace(last, kernel=replace(last.kernel, stack=None))
    site = Site(bed)
    site.install(site.kernel(first), site.lustre(first))
    site.runs(first, "c")
    updates = [
        (new_lustre, [site.lustre], "built for another LNet"),
        (new_kernel, [site.kernel, site.lustre], "no build for Linux"),
        (last, [site.stack, site.lustre], "built for another RDMA stack"),
    ]
    return site, first, updates


def update(site, system, packages):
    site.install(*(make(system) for make in packages))
    if system.kernel != site.guest.system.kernel:
        site.boot(system)


@test(**SLOW, foreign_peer=True)
def binary_package(bed):
    """Each update leaves Lustre's driver, until the package is built again."""
    site, first, updates = life(bed)

    def install_ours(system):
        site.install(kmod_package("deb", site.guest.share, builds.module(system, "rust")))
        site.runs(system, "rust")

    install_ours(first)
    for system, packages, why in updates:
        update(site, system, packages)
        site.runs(system, "c", why)
        install_ours(system)


@test(**SLOW, foreign_peer=True)
def dkms_package(bed):
    """Each update rebuilds this driver, once, for what it has installed."""
    site, first, updates = life(bed)
    share = site.guest.share
    put(share / "copy.mk", MAKEFILE)
    site.guest.write("/etc/default/ko2iblnd-rust", "MAKE_ARGS='-f /share/copy.mk'\n")

    for system, packages, _ in [(first, [lambda _: package("deb", share)], ""), *updates]:
        shutil.copy(builds.module(system, "rust"), share / "built.ko")
        put(share / "found", "")
        update(site, system, packages)
        found = (share / "found").read_text().split()
        assert found.count(f"LUSTRE_VERSION={system.lustre_version}") == 1, found
        stack = f"OFED=/usr/src/ofa_kernel/x86_64/{system.kernel.release}"
        assert (stack in found) == bool(system.kernel.stack), found
        site.runs(system, "rust")
