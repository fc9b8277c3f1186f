# SPDX-License-Identifier: GPL-2.0
"""A node that runs Lustre's C driver gets ours, uses it, and goes back.

Installing, loading, traffic and removal always happen in the guest. Compiling there takes
many minutes when emulated, so only the cases named "compiled-in-guest" do that.
"""

import json
import shutil
import signal
import time
from contextlib import contextmanager

import monitoring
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
from lustre import Node, filesystem, start, verify

SITE = {"lustre": True, "kernel": "plain", "spoils": True, "timeout": 900}
SLOW = SITE | {"on_request": True, "timeout": 7200}
COMPILING = SLOW | {"memory": 3072, "cases": {"compiled-in-guest": True}}
MODULES = "/lib/modules/$(uname -r)"
RULES = "/etc/depmod.d /lib/modprobe.d"
THEIRS = f"{MODULES}/updates/ko2iblnd.ko /etc/modprobe.d/ko2iblnd.conf /usr/sbin/ko2iblnd-probe"


def lustre_site(guest):
    """Install LNet where its Debian package does, which depmod prefers by default."""
    node = Node(guest, "c")
    del guest.env["LUSTRE"]  # It is meant for Lustre's test scripts, and make would take it.
    node.install_shipped_configuration()
    node.options(lnet="networks=o2ib(eth0)")
    guest.sh(f"cd {MODULES} && mv extra updates && depmod", timeout=600)
    return node


def serves(node, driver, peer, more=None, indexed=None):
    """Start LNet as a boot does; it must load `driver` by itself, and carry traffic."""
    node.guest.sh("modprobe lnet && [ ! -d /sys/module/ko2iblnd ] && lnetctl lnet configure --all")
    node.driver = driver
    node.prove_driver()
    assert (node.guest.sh("modinfo -F implementation ko2iblnd") or "c") == (indexed or driver)
    peer.wait_reachable(node.nid)
    assert verify(node, peer) > 1 << 20
    if driver == "rust":
        node.guest.sh("ls /sys/kernel/debug/ko2iblnd")
    if more:
        more(node, peer)
    node.guest.sh(f"bash {node.guest.lustre}/lustre/scripts/lustre_rmmod", timeout=300)
    assert "lnet" not in node.guest.read("/proc/modules")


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
        serves(node, "c" if giving_way else "rust", peer, more, indexed="rust")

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
        said = guest.sh(f"rpm --nodeps --install /share/{rpm.name}", timeout=600)
        assert "set LUSTRE in /etc/default/ko2iblnd-rust" in said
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


CHECK = "/usr/local/bin/o2ibctl check"


def check_site(bed):
    """Install Lustre's tools and both drivers, let the first guest log in to the second, and
    return the command that checks them."""
    a, b = bed
    monitoring.Tool(a)
    for guest in bed:
        lustre_site(guest)
        tools = "{lnet/utils/.libs/{lnetctl,lst},lustre/utils/.libs/lctl}"
        guest.sh(
            f"cd {guest.lustre} && cp {tools} /usr/sbin && "
            "cp -a {lnet/utils/lnetconfig,lustre/utils}/.libs/lib*.so* /usr/lib && "
            f"{TOP}/scripts/install-module install {guest.module('rust')}",
            timeout=300,
        )
    public = a.sh("dropbearkey -t ed25519 -f /root/key | grep ^ssh-")
    b.sh(f"mkdir -p /root/.ssh && echo '{public}' >/root/.ssh/authorized_keys")
    b.spawn(f"dropbearkey -t ed25519 -f /root/key && dropbear -F -s -r /root/key -p {b.ip}:22")
    ssh = "dbclient -y -y -i /root/key"
    a.sh(f"until {ssh} {b.ip} true; do sleep 1; done")
    return f"cd /share && exec {CHECK} eth0 {b.ip} --ssh '{ssh}'"


def check_report(bed, name="o2ibctl-check.json"):
    """Return the report of a check, which must have left LNet unloaded."""
    assert not any("lnet" in guest.read("/proc/modules") for guest in bed)
    return json.loads((bed[0].share / name).read_text())


@test(lustre=True, kernel="plain", timeout=900)
def hardware_check_leaves_a_running_lnet_alone(bed):
    a, b = start(bed, ["c", "c"])
    monitoring.Tool(a.guest)
    done = a.guest.run(f"{CHECK} eth0 {b.guest.ip}", check=False)
    assert done.status == 3
    assert "LNet is loaded; stop it first" in done.err
    a.ping(b.nid)


@test(**SLOW)
def hardware_check(bed):
    """Every part passes, and every pairing is measured."""
    done = bed[0].run(f"{check_site(bed)} --rounds 1 --json report.json", 6000, check=False)
    bed.note(done.out + done.err)
    assert done.ok
    report = check_report(bed, "report.json")
    results = report["results"]
    assert results["c to rust: write 1M x8"] == "ok"
    assert results["rust to c: read unaligned and scattered"] == "ok"
    assert results["256 connections: a burst at this node"] == "ok"
    assert results["256 connections: the peer closes them while busy"] == "ok"
    timers = [result for name, result in results.items() if name.startswith("RNR timer")]
    assert len(timers) == 4
    assert all(each == "ok" or "no rnr_timer is shown" in each for each in timers)
    assert list(results.values()).count("ok") == len(results) - 4 + timers.count("ok")
    for table in "rates", "cpu_here", "cpu_peer":
        samples = [sample for row in report[table].values() for (sample,) in row.values()]
        assert len(samples) == 8 * 4
        assert min(samples) > 0


@test(**SLOW)
def hardware_check_by_default(bed):
    """It ends within five minutes, with a verdict and one file. What did not fit is skipped."""
    check = check_site(bed)
    before, began = set(bed[0].share.iterdir()), time.monotonic()
    done = bed[0].run(check, 900, check=False)
    took = time.monotonic() - began
    bed.note(done.out + done.err)
    assert done.ok
    assert took < 300
    assert {path.name for path in set(bed[0].share.iterdir()) - before} == {"o2ibctl-check.json"}
    report = check_report(bed)
    verdict = "passed" if set(report["results"].values()) == {"ok"} else "incomplete"
    assert report["verdict"] == verdict
    assert done.out.splitlines()[-1].startswith(verdict.upper())


@test(**SLOW)
def hardware_check_fails(bed):
    """Bad input, wrong data, a kernel warning and a signal are each named, and LNet is unloaded."""
    a, b = bed
    check = check_site(bed)
    for arguments, phrase in {
        "--peer-interface 'eth9; $(x)'": f"{b.ip}: there is no interface eth9; $(x)",
        f"--c {a.module('rust')}": "is not the c driver",
        "--json /nowhere/report": "cannot write /nowhere/report",
    }.items():
        refused = a.run(f"{check} {arguments}", 600, check=False)
        assert (refused.status, phrase in refused.err) == (3, True), refused

    refused = a.run(f"{check} --rounds 0 --options peer_credits=many", 600, check=False)
    assert refused.status == 1
    assert "FAIL  rust to c: start" in refused.out
    results = check_report(bed)["results"]
    assert results["rust to c: ping x8"] == 'skipped: "rust to c: start" failed'

    b.allow("WARNING: from the test")
    b.write("/etc/modprobe.d/errors.conf", "options lnet_selftest brw_inject_errors=1\n")
    job = a.spawn(f"{check} --rounds 0")
    while "rust to rust: write 1K" not in job.readline(600):
        pass
    b.write("/dev/kmsg", "WARNING: from the test\n")
    job.kill(signal.SIGINT)
    done = job.wait(600, check=False)
    bed.note(done.out + done.err)
    assert done.status == 130
    report = check_report(bed)
    results = report["results"]
    assert "1 brw errors" in results["rust to rust: read 1K x8"]
    assert results["rust to rust: write 1K x8"] == "ok"
    assert results["c to rust: ping x8"] == "skipped: interrupted"
    assert "from the test" in results[f"no kernel warning on {b.ip}"]
    assert any("Bad data in page" in line for line in report["kernel_logs"]["this node"])
