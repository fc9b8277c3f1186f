# SPDX-License-Identifier: GPL-2.0
"""Which driver `modprobe ko2iblnd` loads, with what options, and what it logs.

LNet and both drivers are mocks here, on Debian's kernel, which checks symbol versions and can
check signatures. install_site has the real ones.
"""

import re
from functools import cache
from pathlib import Path

from bed import TOP, Bed, Guest, Topology, builds, host, test
from bed.kernels import Kernel
from install import kmod_package, put

LOADER = {"topology": Topology(((0,),), links=0), "kernel": "stock", "spoils": True}
MODULES = "/lib/modules/$(uname -r)"
LNET = """
int lnet_register_lnd(void) { return 0; }
EXPORT_SYMBOL(lnet_register_lnd);
MODULE_VERSION("0.7.0");
"""
DRIVER = """
static char *credits = "", *who = WHO;
module_param(credits, charp, 0444);
module_param(who, charp, 0444);
static int __init start(void) { return lnet_register_lnd(); }
static void __exit stop(void) { }
module_init(start);
module_exit(stop);
"""
OUR_FIELDS = """
MODULE_INFO(implementation, "rust");
MODULE_INFO(lnet_core, "lustre");
MODULE_INFO(lustre_version, "2.16.0");
MODULE_INFO(lnet_version, "0.7.0");
MODULE_INFO(rdma_stack, "kernel");
"""


@cache
def mocks(kernel: Kernel) -> Path:
    """Build lnet.ko and Lustre's ko2iblnd.ko in c/, and ours in rust/."""

    def build(top: Path, sources: dict[str, str], *variables: str) -> None:
        head = "#include <linux/module.h>\nint lnet_register_lnd(void);\n"
        for name, text in sources.items():
            put(top / f"{name}.c", f'{head}#define WHO "{top.name}"{text}MODULE_LICENSE("GPL");\n')
        put(top / "Kbuild", "".join(f"obj-m += {name}.o\n" for name in sources))
        builds.kbuild(kernel, top, *variables)
        host("strip", "--strip-debug", *top.glob("*.ko"))

    def make(out: Path) -> None:
        build(out / "c", {"lnet": LNET, "ko2iblnd": DRIVER})
        checksum = host("modinfo", "-F", "srcversion", out / "c/lnet.ko").strip()
        ours = f'{DRIVER}{OUR_FIELDS}MODULE_INFO(lnet_srcversion, "{checksum}");\n'
        build(out / "rust", {"ko2iblnd": ours}, f"KBUILD_EXTRA_SYMBOLS={out}/c/Module.symvers")

    return builds.product("loader-mocks", (kernel, LNET, DRIVER, OUR_FIELDS), make)


def edited(guest: Guest, module: str, old: bytes, new: bytes) -> Path:
    """Return a copy of a mock with some bytes changed. The guest sees it as /share/edited.ko."""
    data = (mocks(guest.system.kernel) / module).read_bytes()
    assert old in data and len(old) == len(new)
    (guest.share / "edited.ko").write_bytes(data.replace(old, new))
    return guest.share / "edited.ko"


def lustre_node(bed: Bed) -> Guest:
    """Return a guest with only Lustre and the RDMA core in its index, which keeps depmod quick."""
    guest = bed[0]
    guest.sh(
        f"cd {MODULES} && mkdir core && cp -L kernel/drivers/infiniband/core/* core && "
        "cp -L $(modinfo -n dummy) /root/signed.ko.xz && rm -r kernel && "
        f"cp {mocks(guest.system.kernel)}/c/*.ko extra && depmod 2>/dev/null && "
        "mkdir -p /etc/modprobe.d && echo options ko2iblnd credits=site >/etc/modprobe.d/site.conf"
    )
    return guest


def install(guest: Guest) -> None:
    guest.sh(f"{TOP}/scripts/install-module install {mocks(guest.system.kernel)}/rust/ko2iblnd.ko")


def load(guest: Guest, words: str = "ko2iblnd") -> tuple[str, str, str]:
    """Run modprobe as the kernel does. Return the driver, its option, and the loader's line."""
    mark = guest.mark()
    guest.sh(f"env -i /sbin/modprobe -q -- {words}")
    who, credits = guest.sh("cd /sys/module/ko2iblnd/parameters && cat who credits").split()
    guest.sh("rmmod ko2iblnd lnet && echo loaded >/dev/kmsg")
    guest.wait_log("] loaded", since=mark)
    lines = re.findall("ko2iblnd-rust: (.*)", guest.dmesg(mark))
    assert len(lines) == (who == "c"), lines
    return who, credits, "".join(lines)


def update_lnet(guest: Guest) -> None:
    edited(guest, "c/lnet.ko", b"version=0.7.0", b"version=0.8.0")
    guest.sh(f"cp /share/edited.ko {MODULES}/extra/lnet.ko")


@test(**LOADER)
def either_driver_gets_the_same_options(bed: Bed) -> None:
    """With no other install command, with one that picks an alias, and with one that forbids."""
    guest = lustre_node(bed)
    install(guest)
    rules = "/etc/modprobe.d/tuning.conf"
    for driver in ("rust", "c"):
        guest.write(rules, "\n")
        assert load(guest)[:2] == (driver, "site")
        assert load(guest, "ko2iblnd 'credits=$(id);*'")[:2] == (driver, "$(id);*")
        guest.write(
            rules,
            "alias tuned ko2iblnd\noptions tuned credits=alias\n"
            "install ko2iblnd modprobe --ignore-install tuned\n",
        )
        assert load(guest)[:2] == (driver, "alias")
        guest.write(rules, "install ko2iblnd /bin/false\n")
        assert not guest.run("modprobe ko2iblnd", check=False).ok
        guest.sh("[ ! -e /sys/module/ko2iblnd ] && rmmod lnet")
        update_lnet(guest)


@test(**LOADER, on_request=True)
def each_misfit_is_named(bed: Bed) -> None:
    guest = lustre_node(bed)
    install(guest)
    own, fitting = f"{MODULES}/ko2iblnd-rust/ko2iblnd.ko", mocks(guest.system.kernel)

    edited(guest, "rust/ko2iblnd.ko", b"preempt", b"realtim")
    guest.sh(f"cp /share/edited.ko {own}")
    assert "it did not load (Exec format error); run 'make && make install'" in load(guest)[2]

    edited(guest, "rust/ko2iblnd.ko", b"stack=kernel", b"stack=vendor")
    guest.sh(f"cp /share/edited.ko {own}")
    assert "built for another RDMA stack" in load(guest)[2]
    guest.sh(
        "rmmod rdma_rxe rdma_ucm ib_uverbs rdma_cm iw_cm ib_cm ib_core && "
        f"cd {MODULES}/core && unxz ib_core.ko.xz && sed -i s/intree=Y/vendor=Y/ ib_core.ko && "
        "strip --strip-debug ib_core.ko && depmod 2>/dev/null"
    )
    assert load(guest)[0] == "rust"
    guest.sh(f"cp {fitting}/rust/ko2iblnd.ko {own}")
    assert "built for another RDMA stack" in load(guest)[2]

    update_lnet(guest)
    assert "built for another LNet, that of Lustre 2.16.0" in load(guest)[2]

    guest.sh(f"rm {MODULES}/extra/ko2iblnd.ko")
    done = guest.run("modprobe ko2iblnd", check=False)
    assert not done.ok
    assert "no o2ib driver: Lustre's own is not installed" in done.err


@test(**LOADER, on_request=True)
def unsigned_module_gives_way(bed: Bed) -> None:
    """A module that Debian has signed stands for Lustre's driver."""
    guest = lustre_node(bed)
    install(guest)
    guest.sh(
        f"cd {MODULES}/extra && rm ko2iblnd.ko && cp /root/signed.ko.xz ko2iblnd.ko.xz && "
        "modprobe lnet && echo 1 >/sys/module/module/parameters/sig_enforce"
    )
    guest.sh("modprobe ko2iblnd && [ -d /sys/module/dummy ] && [ ! -d /sys/module/ko2iblnd ]")
    guest.wait_log("using Lustre's C driver.*Key was rejected.*sign it")


@test(**LOADER)
def package_of_another_kernel(bed: Bed) -> None:
    """It loads if the symbol versions are right, though nothing has run since Lustre changed."""
    guest = lustre_node(bed)
    release = guest.system.kernel.release.encode()
    module = edited(guest, "rust/ko2iblnd.ko", release, b"5" + release[1:])
    deb = kmod_package("deb", guest.share, module)
    fitting = module.read_bytes()
    update_lnet(guest)
    guest.sh(f"dpkg --install /share/{deb.name}")
    assert "another LNet, that of Lustre 2.16.0; install a package" in load(guest)[2]
    guest.sh(f"cp {mocks(guest.system.kernel)}/c/lnet.ko {MODULES}/extra")
    assert load(guest)[:2] == ("rust", "site")

    checksum = fitting.index(b"module_layout\0") - 8
    module.write_bytes(fitting[:checksum] + bytes(4) + fitting[checksum + 4 :])
    guest.sh("cp /share/edited.ko /lib/modules/5*/ko2iblnd-rust/ko2iblnd.ko")
    assert "did not load (Invalid module format)" in load(guest)[2]

    # As in an initramfs that has the rule alone.
    guest.sh("rm /usr/lib/ko2iblnd-rust/load-module && modprobe ko2iblnd credits=given")
    assert guest.read("/sys/module/ko2iblnd/parameters/credits") == "given\n"
