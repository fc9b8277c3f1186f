# SPDX-License-Identifier: GPL-2.0
"""From the packages of commit 693f883 to these, to a rebuild of these, and back."""

import shutil
import time
from pathlib import Path

from bed import NO_GUESTS, TOP, Bed, host, release, test
from install import fake_module, mocks, scratch
from install.sandbox import Apt, Dnf, Sandbox, Zypper

UPGRADE = {"topology": NO_GUESTS, "timeout": 900}
MANAGERS = {"apt": Apt, "dnf": Dnf, "zypper": Zypper}


def released(bed: Bed) -> Path:
    """Return the sources of the release."""
    top = scratch(bed)
    release.unpack(top)
    return top


def build(node: Sandbox, script: Path, *arguments: Path, days_later: int = 0) -> None:
    when = f"SOURCE_DATE_EPOCH={int(time.time()) + days_later * 86400}"
    host("env", when, script, node.kind, node.share, *arguments)


def upgrades(node: Sandbox, name: str) -> None:
    before = node.version(name)
    node.upgrade()
    assert node.version(name) != before


@test(**UPGRADE, cases={"apt": Apt})
@test(**UPGRADE, cases={"dnf": Dnf, "zypper": Zypper}, on_request=True)
def binary_package(bed: Bed, manager: type[Sandbox]) -> None:
    """The rebuild is for an earlier Lustre, and still sorts later."""
    node = manager(bed)
    name = "ko2iblnd-rust-modules-6.1" if node.kind == "deb" else "kmod-ko2iblnd-rust-6.1"
    node.install(mocks.kernel(node, "6.1"))
    node.install(mocks.lustre(node, "2.16.0"))

    def publish(top: Path, label: str, lustre: str = "2.16.0", days_later: int = 0) -> None:
        module = node.top / "ko2iblnd.ko"
        fields = {"lustre_version": lustre, "lnet_version": "2.16.0", "rdma_stack": "kernel"}
        fake_module(module, "6.1", None, **mocks.OURS | fields, label=label)
        build(node, top / "packaging/build-kmod", module, days_later=days_later)

    def indexed() -> str:
        return node.sh("modinfo -k 6.1 -F label ko2iblnd")

    publish(released(bed), "released")
    node.install(name)
    first = node.version(name)
    assert indexed() == "released"

    publish(TOP, "new")
    upgrades(node, name)
    assert indexed() == "new"
    publish(TOP, "rebuilt", "2.15.8", days_later=1)
    upgrades(node, name)
    assert indexed() == "rebuilt"
    node.sh("test -x /usr/lib/ko2iblnd-rust/load-module")

    node.install(node.pin(name, first))
    assert (node.version(name), indexed()) == (first, "released")
    assert "load-module" not in node.sh("modprobe -S 6.1 --showconfig")

    upgrades(node, name)
    node.remove(name)
    assert mocks.driver(node, "6.1") == "c"
    assert not (left := mocks.leftovers(node)), left


@test(**UPGRADE, cases=MANAGERS, on_request=True)
def dkms_package(bed: Bed, manager: type[Sandbox]) -> None:
    node, name = manager(bed), "ko2iblnd-rust-dkms"
    # The released rpm builds for the running kernel only.
    running = host("uname", "-r").strip()
    node.install(mocks.kernel(node, running))
    node.install(mocks.lustre(node, "2.16.0"))

    def in_use() -> str:
        (line,) = node.sh("dkms status -m ko2iblnd-rust").splitlines()
        assert line.endswith(": installed")
        assert mocks.driver(node, running) == "rust"
        return line.split(",")[0].removeprefix("ko2iblnd-rust/")

    build(node, released(bed) / "packaging/build")
    mocks.compiler(node)
    node.install(name)
    first = node.version(name)
    assert in_use() == "0.1.0"

    for days_later in (0, 1):
        build(node, TOP / "packaging/build", days_later=days_later)
        upgrades(node, name)
        assert in_use() == node.version(name).split("-")[0]

    node.install(node.pin(name, first))
    assert in_use() == "0.1.0"
    assert "load-module" not in node.sh("modprobe --showconfig")


@test(topology=NO_GUESTS)
def later_commit_sorts_later(bed: Bed) -> None:
    """Even if the earlier one is built last."""
    top = scratch(bed)
    for name in ("packaging", "scripts"):
        shutil.copytree(TOP / name, top / name)
    for name in ("Cargo.toml", "COPYING"):
        shutil.copy(TOP / name, top)
    fake_module(top / "ko2iblnd.ko", "6.1", None, **mocks.OURS)
    host("git", "init", top)

    def version(committed: int, built: int) -> str:
        times = ("env", f"GIT_COMMITTER_DATE={committed}-01-01T00:00", f"SOURCE_DATE_EPOCH={built}")
        git = ("git", "-c", "user.name=Site", "-c", "user.email=site@localhost")
        host(*times, *git, "commit", "--allow-empty", "-m", "change", cwd=top)
        deb = host(*times, top / "packaging/build-kmod", "deb", top, top / "ko2iblnd.ko").strip()
        return host("dpkg-deb", "--field", deb, "Version").strip()

    host("dpkg", "--compare-versions", version(2030, 2 << 30), "lt", version(2031, 1 << 30))
