# SPDX-License-Identifier: GPL-2.0
"""Changing the driver under a mounted, busy file system, as Documentation/switch.md says."""

from bed import TOP, Bed, Guest, test
from lustre import Node, filesystem
from lustre.switch import Files, Switch

TUNED = "--peer-credits 32 --credits 1024 --conns-per-peer 2"


def installed(guest: Guest) -> Node:
    """Return a node that runs the C driver, and on which ours has just been installed."""
    node = Node(guest, "c")
    node.load()
    node.add_net(arguments=TUNED)
    node.lnetctl("route add --net o2ib7 --gateway 10.0.9.9@o2ib --hop-count 2")
    guest.sh(f"{TOP}/scripts/install-module install {guest.module('rust')}", 300)
    return node


@test(lustre=True, kernel="plain", timeout=1500, spoils=True)
@test(foreign_peer=True, timeout=1500, spoils=True, suffix="other-release")
def while_mounted(bed: Bed) -> None:
    """Each node goes from C to ours and back. No call fails, and nobody is evicted."""
    client, server = bed.each(installed)
    filesystem.serve(server)
    work = Files(client, server)
    switches = {"client": Switch(client, installed=True), "server": Switch(server, installed=True)}
    for role, switch in [*switches.items()] * 2:
        bed.note(f"{role} {switch.under(work)}")

    # The working directory, the program, its PATH and both modules are on Lustre.
    switch, there = Switch(client), f"{filesystem.MOUNT}/tools"
    client.guest.sh(f"mkdir {there} && cp $(which o2ibctl lnetctl insmod rmmod) {there}", 600)
    for driver, path in switch.modules.items():
        client.guest.sh(f"cp {path} {there}/{driver}.ko", 600)
        switch.modules[driver] = f"{driver}.ko"
    filesystem.drop_caches(client)
    bed.note(f"client, from Lustre, {switch.under(work, f'cd {there} && PATH={there}:$PATH ')}")
    work.stop()
