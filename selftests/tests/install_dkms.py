# SPDX-License-Identifier: GPL-2.0
"""The DKMS package through a node's updates, with the real DKMS and package managers."""

from bed import NO_GUESTS, Bed, test
from install import mocks, package
from install.sandbox import Apt, Dnf, Sandbox

NAME = "ko2iblnd-rust-dkms"


def site(bed: Bed, manager: type[Sandbox]) -> Sandbox:
    node = manager(bed)
    package(node.kind, node.share)
    node.install(mocks.kernel(node, "6.1"))
    mocks.compiler(node)
    return node


def new_builds(node: Sandbox) -> list[str]:
    """Return the kernel, Lustre and RDMA stack of each build since the last call."""
    return node.sh("touch /builds; cat /builds; rm /builds").splitlines()


@test(topology=NO_GUESTS, cases={"apt": Apt})
@test(topology=NO_GUESTS, cases={"dnf": Dnf}, on_request=True)
def follows_each_update(bed: Bed, manager: type[Sandbox]) -> None:
    """It is built once for each change, after what it depends on, and never fails an update."""
    node = site(bed, manager)
    node.install(NAME, mocks.lustre(node, "2.16.0"))
    assert new_builds(node) == ["6.1 2.16.0 0"]

    node.install(mocks.kernel(node, "6.2"))
    assert new_builds(node) == ["6.2 2.16.0 0"]

    node.install(mocks.rdma_stack(node, "25.10"))
    assert new_builds(node) == ["6.1 2.16.0 25.10", "6.2 2.16.0 25.10"]

    mocks.lustre(node, "2.17.0")
    node.upgrade()
    assert new_builds(node) == ["6.1 2.17.0 25.10", "6.2 2.17.0 25.10"]
    assert mocks.driver(node, "6.1") == mocks.driver(node, "6.2") == "rust"

    node.sh("touch /broken")
    said = node.install(mocks.kernel(node, "6.3"))
    assert "not built for Linux 6.3: the compiler is broken" in said
    assert (mocks.driver(node, "6.2"), mocks.driver(node, "6.3")) == ("rust", "c")
    assert node.run("ko2iblnd-rebuild").returncode == 1
    node.sh("rm /broken; ko2iblnd-rebuild")
    assert new_builds(node) == ["6.3 2.17.0 25.10"]

    node.remove(NAME)
    assert not (left := mocks.leftovers(node)), left
    assert {mocks.driver(node, release) for release in ("6.1", "6.2", "6.3")} == {"c"}


@test(topology=NO_GUESTS, on_request=True)
def wrong_input_is_named_and_the_package_installs(bed: Bed) -> None:
    """The real Makefile refuses the mock kernel. At boot, the service makes up for it."""
    node = site(bed, Apt)
    node.sh("mv /etc/default/ko2iblnd-rust /root")
    said = node.install(NAME, mocks.lustre(node, "2.16.0"))
    assert "not built for Linux 6.1: the kernel in /lib/modules/6.1/build has no RDMA" in said
    assert mocks.driver(node, "6.1") == "c"
    node.sh("test -x /usr/lib/ko2iblnd-rust/load-module; mv /root/ko2iblnd-rust /etc/default")

    unit = "/usr/lib/systemd/system/multi-user.target.wants/ko2iblnd-rebuild.service"
    assert not node.sh(f"systemd-analyze verify {unit}")
    command = node.sh(f"sed -n 's/^ExecStart=//p' {unit}").replace("%v", "6.1")
    node.sh(f"touch /etc/dkms/no-autoinstall; {command}")
    assert not new_builds(node)
    node.sh(f"rm /etc/dkms/no-autoinstall; {command}; {command}")
    assert new_builds(node) == ["6.1 2.16.0 0"]
