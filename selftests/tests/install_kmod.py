# SPDX-License-Identifier: GPL-2.0
"""What the binary packages do to a node's files. install_loader has what is then loaded."""

from bed import NO_GUESTS, TOP, Bed, test
from install import fake_module, kmod_package, mocks
from install.sandbox import Apt, Sandbox


def site(bed: Bed) -> Sandbox:
    """Return a node with two kernels, and our package for each in its repository."""
    node = Apt(bed)
    node.install(mocks.kernel(node, "6.1"), mocks.kernel(node, "6.2"))
    for release in ("6.2", "6.1"):
        fake_module(node.share / "ko2iblnd.ko", release, None, **mocks.OURS)
        kmod_package("deb", node.share, node.share / "ko2iblnd.ko")
    return node


@test(topology=NO_GUESTS)
def packages_of_two_kernels_outlast_lustres_dkms(bed: Bed) -> None:
    """DKMS moves away other files called ko2iblnd.ko. The loader goes with the last package."""
    node = site(bed)
    node.install("ko2iblnd-rust-modules-6.1", "ko2iblnd-rust-modules-6.2")
    node.install(mocks.lustre(node, "2.16.0"))
    assert mocks.driver(node, "6.1") == mocks.driver(node, "6.2") == "rust"
    node.remove("ko2iblnd-rust-modules-6.2")
    assert (mocks.driver(node, "6.1"), mocks.driver(node, "6.2")) == ("rust", "c")
    node.sh("test -x /usr/lib/ko2iblnd-rust/load-module")
    node.remove("ko2iblnd-rust-modules-6.1")
    assert not (left := mocks.leftovers(node)), left


@test(topology=NO_GUESTS)
def module_installed_by_hand_stays(bed: Bed) -> None:
    node = site(bed)
    (node.share / "scripts").mkdir()
    for name in ("install-module", "load-module", "modprobe.conf", "site.sh"):
        (node.share / "scripts" / name).write_bytes((TOP / "scripts" / name).read_bytes())
    script, chosen = "bash /mnt/scripts/install-module", "realpath $(modinfo -k 6.1 -n ko2iblnd)"
    node.sh(f"{script} install /mnt/ko2iblnd.ko")
    assert "keeps the module from 'make install'" in node.install("ko2iblnd-rust-modules-6.1")
    assert node.sh(chosen).endswith("-local.ko")
    node.sh(f"{script} uninstall")
    assert node.sh(chosen).endswith("-packaged.ko")
    assert "a binary package manages" in node.run(f"{script} install /mnt/ko2iblnd.ko").stdout
