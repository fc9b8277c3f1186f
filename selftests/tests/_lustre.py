# SPDX-License-Identifier: GPL-2.0
"""What the lustre_* tests share."""

from bed import Skip
from lustre import Node

PROMPT_ROUTER = (
    "tiny_router_buffers=512 small_router_buffers=4096 large_router_buffers=256 "
    "alive_router_check_interval=3 router_ping_timeout=20"
)
"""LNet's options for the fewest buffers. A router starts to forward after the sum of the times."""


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
