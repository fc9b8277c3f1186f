# SPDX-License-Identifier: GPL-2.0
"""A node that runs Lustre's C driver gets ours, uses it, and goes back.

Installing, loading, traffic and removal always happen in the guest. Compiling there takes
many minutes when emulated, so only the cases named "compiled-in-guest" do that.
"""

import shutil
from contextlib import contextmanager

from bed import TOP, Skip, host, test
from install import (
    checkout,
    kmod_package,
    make,
    output,
    package,
    refusal,
    scratch,
)
from lustre import filesystem, start

from ._site import MODULES, SITE, SLOW, lustre_site, serves

COMPILING = SLOW | {"memory": 3072, "cases": {"compiled-in-guest": True}}
RULES = "/etc/depmod.d /lib/modprobe.d"
THEIRS = f"{MODULES}/updates/ko2iblnd.ko /etc/modprobe.d/ko2iblnd.conf /usr/sbin/ko2iblnd-probe"


@contextmanager
def migration(bed):
    """Yield a guest and a check that it runs ours; afterwards it must be as it was."""
    a, b = bed
    node = lustre_site(a)
    (peer,) = start([b], ["c"])
    state = f"sha256sum {THEIRS}; find {MODULES}/ {RULES} -name '*ko2iblnd*' | sort"
    before = a.sh(state)

    def runs_ours(more=None, giving_way=False):
        assert a.sh(f"sha256sum {THEIRS}") in before
        assert a.sh("modinfo -F implementation ko2iblnd") == "rust"
        serves(node, "c" if giving_way else "rust", peer, more)

    yield a, runs_ours
    assert a.sh(state) == before
    serves(node, "c", peer)


@test()
def real_stand_in_build_is_refused(bed):
    top, root = checkout(bed), scratch(bed)
    shutil.copy(bed[0].module("standin"), top)
    assert "test fixture" in refusal(make(top, "install", DESTDIR=root))
    assert not list(root.iterdir())


@test(**SITE, cases={"prebuilt": False})
@test(**COMPILING)
def from_clone(bed, compile_there):
    if not (TOP / ".git").exists():
        raise Skip("this is not a git checkout")
    with migration(bed) as (guest, runs_ours):
        git = ("git", "-c", "safe.directory=*", "clone", "--quiet", "--depth=1")
        host(*git, "--bare", f"file://{TOP}", guest.share / "origin.git")
        guest.sh("git config --global safe.directory '*'")
        guest.sh("git clone --quiet file:///share/origin.git /root/clone", timeout=300)
        if compile_there:
            guest.sh(f"make -C /root/clone LUSTRE={guest.lustre}", timeout=6000)
        else:
            guest.sh(f"cp {guest.module('rust-faults')} /root/clone")
            assert "fault hooks" in guest.run("make -C /root/clone install", check=False).err
            guest.sh(f"cp {guest.module('rust')} /root/clone")
        guest.sh("make -C /root/clone install", timeout=300)
        runs_ours()
        guest.sh("make -C /root/clone uninstall", timeout=300)


def dkms_settings(guest, module=None):
    """Point DKMS at the Lustre tree; with `module`, have its make copy that instead."""
    settings = f"LUSTRE={guest.lustre}\n"
    if module:
        guest.write("/root/copy.mk", f"all:\n\tcp {module} ko2iblnd.ko\n\techo >>/root/builds\n")
        settings += "MAKE_ARGS='-f /root/copy.mk'\n"
    guest.write("/etc/default/ko2iblnd-rust", settings)


@test(**SITE, cases={"compiled-on-host": False})
@test(**COMPILING)
def from_deb(bed, compile_there):
    with migration(bed) as (guest, runs_ours):
        deb = package("deb", guest.share)
        if compile_there:
            dkms_settings(guest)
        else:
            top = scratch(bed)
            host("dpkg-deb", "--extract", deb, top)
            (source,) = top.glob("usr/src/*")
            output(make(source, KDIR=guest.system.kernel.build, LUSTRE=guest.lustre))
            host("strip", "--strip-debug", "-o", guest.share / "built.ko", source / "ko2iblnd.ko")
            dkms_settings(guest, "/share/built.ko")
        guest.sh(f"dpkg --force-confold --install /share/{deb.name}", timeout=6000)
        runs_ours()
        guest.sh("dpkg --remove ko2iblnd-rust-dkms", timeout=600)


@test(**SLOW)
def deb_rebuilds_when_reconfigured(bed):
    with migration(bed) as (guest, runs_ours):
        deb = package("deb", guest.share)
        dkms_settings(guest, guest.module("rust"))
        guest.sh(f"dpkg --force-confold --install /share/{deb.name}", timeout=600)
        guest.sh("dpkg-reconfigure -f noninteractive ko2iblnd-rust-dkms", timeout=600)
        assert guest.read("/root/builds") == "\n" * 2
        runs_ours()
        guest.sh("dpkg --remove ko2iblnd-rust-dkms", timeout=600)


@test(**SLOW)
def from_rpm_before_lustre_is_named(bed):
    """Without a tree the package installs and says why it built nothing. Nothing is compiled."""
    with migration(bed) as (guest, runs_ours):
        rpm = package("rpm", guest.share)
        said = guest.sh(f"rpm --nodeps --install /share/{rpm.name} 2>&1", timeout=600)
        assert "not built for Linux" in said and "/etc/default/ko2iblnd-rust" in said
        assert not guest.sh("modinfo -F implementation ko2iblnd")
        dkms_settings(guest, guest.module("rust"))
        guest.sh("ko2iblnd-rebuild", timeout=600)
        runs_ours()
        guest.sh("rpm --erase ko2iblnd-rust-dkms", timeout=600)


KMOD = {
    "deb": ("dpkg --install", "dpkg --remove $(dpkg-deb --field {} Package)"),
    "rpm": ("rpm --nodeps --install", "rpm --erase $(rpm --query --package {})"),
}


@test(**SITE, cases={"deb": "deb", "rpm": "rpm"})
@test(**SLOW, foreign_peer=True, cases={"deb": "deb"}, suffix="other-release")
def from_binary_package(bed, kind):
    """On a node with no compiler. If the peer can serve a file system, it is used too."""
    with migration(bed) as (guest, runs_ours):
        guest.sh("rm /usr/bin/{rustc,cargo,bindgen,gcc,cc,make} /usr/sbin/dkms")
        file = f"/share/{kmod_package(kind, guest.share, guest.module('rust')).name}"
        install, remove = KMOD[kind]
        assert "will load this driver" in guest.sh(f"{install} {file}", timeout=600)
        runs_ours(filesystem.read_back if filesystem.can_serve(bed[1]) else None)
        guest.sh(remove.format(file), timeout=600)
        guest.sh("[ ! -e /usr/lib/ko2iblnd-rust ]")


@test(**SLOW)
def binary_package_yields_to_another_lustre(bed):
    """No package manager sees the update. Either driver gets Lustre's options for Omni-Path."""

    def tuned(node, _):
        assert (node.parameter("conns_per_peer"), node.parameter("credits")) == ("4", "1024")

    with migration(bed) as (guest, runs_ours):
        deb = f"/share/{kmod_package('deb', guest.share, guest.module('rust')).name}"
        guest.sh(f"dpkg --install {deb}", timeout=600)
        guest.sh("rdma dev set rxe0 name hfi1_0")
        runs_ours(tuned)
        assert "ko2iblnd-rust:" not in guest.dmesg()

        lnet = f"{MODULES}/updates/lnet.ko"
        checksum = guest.sh("modinfo -F srcversion lnet")
        guest.sh(f"sed --in-place=.old s/{checksum}/{'9' * len(checksum)}/ {lnet}")
        runs_ours(tuned, giving_way=True)
        assert guest.dmesg().count("not the Rust driver: it was built for another LNet") == 1

        guest.sh(f"mv {lnet}.old {lnet} && rdma dev set hfi1_0 name rxe0")
        runs_ours()
        guest.sh(KMOD["deb"][1].format(deb), timeout=600)
