# SPDX-License-Identifier: GPL-2.0
"""A guest set up as a site's node, on which LNet loads whichever driver is installed."""

from lustre import Node, verify

SITE = {"lustre": True, "kernel": "plain", "spoils": True, "timeout": 900}
SLOW = SITE | {"on_request": True, "timeout": 7200}
MODULES = "/lib/modules/$(uname -r)"


def lustre_site(guest):
    """Install LNet where its Debian package does, which depmod prefers by default."""
    node = Node(guest, "c")
    del guest.env["LUSTRE"]  # It is meant for Lustre's test scripts, and make would take it.
    node.install_shipped_configuration()
    node.options(lnet="networks=o2ib(eth0)")
    guest.sh(f"cd {MODULES} && mv extra updates && depmod", timeout=600)
    return node


def serves(node, driver, peer, more=None):
    """Start LNet as a boot does; it must load `driver` by itself, and carry traffic."""
    node.guest.sh("modprobe lnet && [ ! -d /sys/module/ko2iblnd ] && lnetctl lnet configure --all")
    node.driver = driver
    node.prove_driver()
    peer.wait_reachable(node.nid)
    assert verify(node, peer) > 1 << 20
    if driver == "rust":
        node.guest.sh("ls /sys/kernel/debug/ko2iblnd")
    if more:
        more(node, peer)
    node.guest.sh(f"bash {node.guest.lustre}/lustre/scripts/lustre_rmmod", timeout=300)
    assert "lnet" not in node.guest.read("/proc/modules")
