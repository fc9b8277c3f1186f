# SPDX-License-Identifier: GPL-2.0
"""The ways in which sites arrange nets, rails, routers and CPUs."""

import re

from bed import BOND, RAILS, parallel, test, wait_for
from lustre import Flow, Node, Session, start, verify
from lustre.network import add_bond, add_dummy

from ._lustre import peer_for_losses

RUST_AND_C = ("rust", "c")
KIB = 1 << 10
MIB = 1 << 20
PRIVILEGED = range(1, 1024)


@test(lustre=True)
def conns_per_peer(bed):
    """The dialler's setting decides the number of connections, and can change while up."""
    a, b = start(bed, RUST_AND_C, {"rust": "conns_per_peer=4", "c": "conns_per_peer=2"})

    def wait_connections(count):
        ends = ((a, b), (b, a))
        wait_for(
            lambda: all([nid for nid, _ in x.conn_list()].count(y.nid) == count for x, y in ends),
            f"{count} connections",
        )

    for dialler, listener, count in ((a, b, 4), (b, a, 2)):
        dialler.ping(listener.nid)
        wait_connections(count)
        verify(b, a)
        a.disconnect(b)
    a.lnetctl("net set --all --conns-per-peer 3")
    a.ping(b.nid)
    wait_connections(3)


@test(lustre=True)
def two_nets_on_one_interface(bed):
    """Each net has its own peers, and one still listens after the other is deleted."""
    a, b = start(bed, RUST_AND_C, lnet="lnet_peer_discovery_disabled=1")
    second_a, second_b = a.add_net("o2ib1"), b.add_net("o2ib1")
    b.ping(a.nid)
    b.ping(second_a)
    assert (a.peer_list("o2ib"), a.peer_list("o2ib1")) == ([b.nid], [second_b])
    a.lnetctl("net del --net o2ib")
    a.lctl("--net o2ib1 disconnect")
    wait_for(lambda: not b.endpoints(), "the connections to go")
    b.ping(second_a)
    a.nid, b.nid = second_a, second_b
    verify(a, b)


@test(lustre=True)
def privileged_ports(bed):
    """Either driver refuses the other's high port if told to, and admits a low one."""
    a, b = start(bed, RUST_AND_C, "require_privileged_port=1")
    for dialler, listener in ((a, b), (b, a)):
        dialler.set_parameter("use_privileged_port", 0)
        assert not dialler.reaches(listener.nid)
        listener.set_parameter("require_privileged_port", 0)
        dialler.wait_reachable(listener.nid)
        assert dialler.dialled()[0].port not in PRIVILEGED
        dialler.disconnect(listener)

        listener.set_parameter("require_privileged_port", 1)
        dialler.set_parameter("use_privileged_port", 1)
        # The first send comes from a task that could not bind such a port itself.
        dialler.guest.sh(f"setpriv --bounding-set -net_bind_service lnetctl ping {listener.nid}")
        assert dialler.dialled()[0].port in PRIVILEGED
        dialler.disconnect(listener)


# Prints the IP header's service byte of the first reliable-connection packet that arrives.
SNIFFER = """
import socket
s = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(0x800))
print("ready", flush=True)
while (p := s.recv(64))[22:24] != (4791).to_bytes(2) or p[28] > 0x1f:
    pass
print(p[1])
"""


@test(lustre=True, kernel="plain")
def tos_is_on_the_wire(bed):
    """A net's tos is in the IP header of the packets that the peer receives."""
    a, b = Node(bed[0], "rust"), Node(bed[1], "c")
    # Before 2.16 only our module's parameter can set it.
    per_net = a.since("2.16")
    parallel(lambda node: node.load("" if per_net or node is b else "tos=104"), (a, b))
    a.add_net(arguments="--tos 104" if per_net else "")
    b.add_net()
    sniffer = b.guest.spawn(f"python3 -c '{SNIFFER}'")
    assert sniffer.readline() == "ready"
    a.ping(b.nid)
    assert sniffer.readline() == "104"


@test(lustre=True)
def persistent_peers(bed):
    """The connection is there before any request, and comes back after each loss."""
    a, b = Node(bed[0], "rust"), Node(bed[1], "c")
    parallel(lambda node: node.load(f"persistent_peers={b.nid}" if node is a else ""), (a, b))
    a.add_net()

    def connected():
        return a.conn_list() and b.conn_list()

    for _ in range(2):
        b.add_net()
        wait_for(connected, "a connection that nobody asked for", 120)
        assert a.counters().sent == b.counters().sent == 0
        b.lnetctl("net del --net o2ib")
    b.add_net()
    wait_for(connected, "a connection that nobody asked for", 120)
    first = a.dialled()
    a.ping(b.nid)
    assert a.dialled() == first


@test(lustre=True)
def network_namespace(bed):
    """Look-ups, the listener and link events keep to the namespace, whatever the names.

    Soft-RoCE carries no packets outside the first namespace, so nothing is sent.
    """
    a = Node(bed[0], "rust")
    a.load()
    add_dummy(a.guest, "ib0", "10.9.0.1", "rxe8")
    inside = "ip netns exec site"
    a.guest.sh(
        f"ip netns add site && {inside} sh -ec 'ip link add ib0 up type dummy; "
        "ip address add 10.9.1.1/24 dev ib0; rdma link add rxe9 type rxe netdev ib0; "
        "lnetctl net add --net o2ib1 --if ib0'"
    )
    a.lnetctl("net add --net o2ib --if ib0")
    outer, inner = "10.9.0.1@o2ib", "10.9.1.1@o2ib1"
    assert set(a.interfaces()) == {outer, inner}
    assert re.search(r"rxe9.*LISTEN.*10\.9\.1\.1:987", a.guest.sh("rdma resource show cm_id"))

    for prefix, down, other in (("", outer, inner), (inside, inner, outer)):
        a.guest.sh(f"{prefix} ip link set ib0 down")
        a.wait_status(down, "down")
        assert a.interfaces()[other]["status"] == "up"
        a.guest.sh(f"{prefix} ip link set ib0 up")
        a.wait_status(down, "up")
    a.guest.sh(f"{inside} lnetctl net del --net o2ib1")
    assert set(a.interfaces()) == {outer}


@test(lustre=True)
def device_removal(bed):
    """Removal under load does not wait for LNet to stop, and traffic resumes unaided."""
    a, b = start(bed, ("rust", peer_for_losses(bed[1])))
    a.options(lnet_selftest="rpc_timeout=15")
    with Session(a, b) as session:
        session.start([Flow(a, b, kind, 64 * KIB, 4) for kind in ("read", "write")])
        session.progress(a, MIB)
        a.guest.delete_rdma(timeout=10)
        a.wait_status(a.nid, "down")
        a.guest.add_rdma()
        a.wait_status(a.nid, "up")
        a.wait_reachable(b.nid)
        # lst gives up a flow at its first failed RPC.
        session.stop()
        assert not session.corruption()
    verify(a, b)


def sent_by(node, nid):
    return node.interfaces()[nid]["statistics"]["send_count"]


@test(lustre=True, topology=RAILS, timeout=600)
def one_of_two_rails_fails(bed):
    """Traffic uses both rails, and moves to the other when one is unplugged under load."""
    a, b = start(bed, ("rust", peer_for_losses(bed[1])))
    spare = a.add_net("o2ib1", 1)
    b.add_net("o2ib1", 1)
    a.options(lnet_selftest="rpc_timeout=20")
    a.lnetctl(f"discover {b.nid}")
    flows = [Flow(a, b, kind, size, 2, 4) for kind in ("read", "write") for size in (KIB, MIB // 4)]

    def rails_used():
        before = {nid: sent_by(a, nid) for nid in (a.nid, spare)}
        with Session(a, b) as session:
            session.run(flows)
        return {nid for nid, count in before.items() if sent_by(a, nid) - count > 4}

    assert rails_used() == {a.nid, spare}
    with Session(a, b) as session:
        session.start([Flow(a, b, kind, 64 * KIB, 4) for kind in ("read", "write")])
        session.progress(a, MIB)
        bed.each(lambda guest: guest.carrier(1, up=False))
        a.wait_status(spare, "down")
        session.stop()
        assert not session.corruption()
    assert rails_used() == {a.nid}

    bed.each(lambda guest: guest.carrier(1, up=True))
    a.wait_status(spare, "up")
    wait_for(lambda: rails_used() == {a.nid, spare}, "traffic to return to the rail", 240)


@test(lustre=True, kernel="plain", cpus=2)
def cpu_partitions(bed):
    """Threads are bound to their partitions, and a net keeps to those that it names."""
    a, b = nodes = [Node(*pair) for pair in zip(bed, RUST_AND_C, strict=True)]
    if a.since("2.16"):
        a.needs("2.17", "lnetctl that survives --cpt")
    parallel(lambda node: node.load(libcfs="cpu_npartitions=2"), nodes)

    def schedulers(node):
        listing = node.guest.sh("grep -h -E '^(Name|Cpus_allowed_list)' /proc/[0-9]*/status || :")
        return dict(re.findall(r"(kiblnd_sd_\w+)\n\w+:\s+(\S+)", listing))

    parallel(lambda node: node.add_net(arguments="--cpt [1]"), nodes)
    assert schedulers(a) == schedulers(b) == {"kiblnd_sd_01_00": "1"}
    assert a.interfaces()[a.nid]["CPT"] == "[1]"
    verify(a, b)

    a.nid, b.nid = parallel(lambda node: node.add_net("o2ib1"), nodes)
    assert schedulers(a) == {"kiblnd_sd_00_00": "0", "kiblnd_sd_01_00": "1"}
    a.guest.sh("rmmod lnet_selftest && lnetctl net del --net o2ib")
    b.guest.sh("rmmod lnet_selftest && lnetctl net del --net o2ib")
    verify(a, b)


def bonded_node(guest, devices):
    add_bond(guest, ("eth0", "eth1"), devices)
    node = Node(guest, "rust")
    node.load("dev_failover=1", lnet="networks=o2ib(bond0)")
    assert "kiblnd_failover" in node.threads()
    return node


def fail_active_member(guest):
    active = "/sys/class/net/bond0/bonding/active_slave"
    assert guest.read(active) == "eth0\n"
    guest.carrier(0, up=False)
    wait_for(lambda: guest.read(active) == "eth1\n", "the bond to switch")


@test(lustre=True, kernel="plain", topology=BOND)
def bond_on_one_device(bed):
    """The arrangement of a two-port adapter, which hides the switch from RDMA."""
    a = bonded_node(bed[0], {"rxe0": "bond0"})
    (b,) = start([bed[1]], [peer_for_losses(bed[1])])
    a.options(lnet_selftest="rpc_timeout=15")
    with Session(a, b) as session:
        session.start([Flow(a, b, kind, 64 * KIB, 2) for kind in ("read", "write")])
        session.progress(a, MIB)
        # Soft-RoCE fails the queue pairs that were open when the bond switched.
        fail_active_member(a.guest)
        if a.guest.revive_soft_roce("bond0"):
            bed.note("soft-RoCE had to be restarted")
        a.wait_reachable(b.nid)
        session.stop()
        assert not session.corruption()
    verify(a, b)


@test(lustre=True, kernel="plain", topology=BOND)
def bond_across_devices(bed):
    """The listener follows the address. Soft-RoCE on a bond's member receives nothing."""
    a = bonded_node(bed[0], {"rxe0": "eth0", "rxe1": "eth1"})

    def listening_on():
        return re.findall(r"link (\w+)/.*LISTEN", a.guest.sh("rdma resource show cm_id"))

    assert listening_on() == ["rxe0"]
    fail_active_member(a.guest)
    wait_for(lambda: listening_on() == ["rxe1"], "the listener to move")
    a.wait_status(a.nid, "up")
