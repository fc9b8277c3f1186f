# SPDX-License-Identifier: GPL-2.0
"""What the lustre_* tests share."""

from bed import Skip, parallel, release
from lustre import Node
from lustre.routing import PROMPT_ROUTER, join


def on_rhel_8(guest):
    return guest.system.kernel.release.startswith("4.18")


def c_survives_losses(guest):
    """Whether the C driver can be unloaded after it has lost a connection under load.

    That of Lustre 2.15 keeps such a connection for ever, even between two C nodes. It also crashes
    if a peer's neighbour entry changes. On RHEL 8's soft-RoCE, that of 2.16 keeps a bulk transfer.
    """
    return Node(guest, "c").since("2.16") and not on_rhel_8(guest)


def peer_for_losses(guest):
    """Return the driver for a peer that will lose a connection: C if that survives it."""
    return "c" if c_survives_losses(guest) else "rust"


def skip_fragile_control(bed, driver):
    if driver == "c" and not c_survives_losses(bed[0]):
        raise Skip("the C driver of this Lustre does not survive it")


def load(guest, kind, options=""):
    """Start LNet with the driver "c", "release" or "rust". Only the last gets `options`."""
    node = Node(guest, "c" if kind == "c" else "rust")
    if kind == "release":
        if not guest.system.lustre_version.startswith("2.17.0"):
            raise Skip(f"{release.NAME} is tested with Lustre 2.17.0 only")
        module = release.module(guest.system.kernel, guest.lustre)
        node.options(lnet=PROMPT_ROUTER)
        guest.sh(f"modprobe -a lnet rdma_cm && insmod {module}")
    node.load(options if kind == "rust" else "", lnet=PROMPT_ROUTER)
    return node


def routed(bed, kinds, options=""):
    """Return a node on o2ib, a router, and a node on o2ib1, once the ends reach each other."""
    nodes = parallel(lambda n: load(*n, options), zip(bed, kinds, strict=True))
    join(*nodes)
    return nodes
