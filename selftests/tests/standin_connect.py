# SPDX-License-Identifier: GPL-2.0
"""Making, sizing, keeping and closing connections."""

import time
from errno import EHOSTUNREACH, EIO, ENOENT
from operator import itemgetter

from bed import parallel, test, wait_for
from lustre.network import Shaper
from standin import Health, Node, nid, start

from ._standin import (
    causes,
    exchange,
    on_both_fabrics,
    refusal,
    reset,
    wait_closed,
    wait_connections,
)


def depths(node):
    return [each["queue_depth"] for each in node.state("connections")["connections"]]


@on_both_fabrics
def either_side_dials(bed):
    """One connection serves both directions, and lctl's calls list and close it."""
    a, b = start(bed)
    mtu = 4096 if bed.fabric == "rxe" else 0
    for dialler, other in (a, b), (b, a):
        dialler.put(other.nid).check()
        exchange(a, b)
        assert dialler.peers() == [other.nid]
        assert dialler.connections() == [(other.nid, mtu)]
        assert other.connections() == [(dialler.nid, mtu)]
        dialler.control("ioctl", op="debug_peer", peer=other.nid)
        dialler.disconnect(other.nid)
        wait_closed(a, b)
        assert refusal(dialler.disconnect, other.nid) == ENOENT
    assert refusal(a.del_peer, nid("10.0.0.99")) == ENOENT
    a.disconnect()
    assert a.counters().peer_downs == b.counters().peer_downs == 0


@on_both_fabrics
def depth_is_negotiated(bed):
    """Whichever side dials, both settle on the lesser peer_credits."""
    a, b = start(bed, up=False)
    a.up(peer_credits=32)
    b.up(peer_credits=8)
    for dialler, other in (a, b), (b, a):
        dialler.put(other.nid, 100, count=100, depth=32).check()
        assert depths(a) == depths(b) == [8]
        reset(a, b)


@test()
def deep_queues(bed):
    """peer_credits of 128 and 255 connect at that depth, and can all be used."""
    a, b = start(bed, up=False)
    for depth in 128, 255:
        a.up(peer_credits=depth)
        b.up(peer_credits=depth)
        b.policy("hold")
        job = a.send(b.nid, "put", 4000, count=depth, depth=depth)
        b.wait_parked(depth)
        assert depths(a) == depths(b) == [depth]
        b.release()
        job.wait().check()
        a.down()
        b.down()


@on_both_fabrics
def conns_per_peer(bed):
    """The dialler opens that many connections and uses them all; a change holds from the next."""
    a, b = start(bed, up=False)
    a.up(conns_per_peer=4)
    b.up()
    a.reach(b.nid)
    wait_connections(a, 4)
    wait_connections(b, 4)
    a.run(b.nid, "mix", 16384, count=40, depth=8).check()
    assert all(each["messages_sent"] >= 5 for each in a.state("connections")["connections"])

    reset(a, b)
    a.control("ioctl", op="conns_per_peer", value=2)
    a.reach(b.nid)
    wait_connections(b, 2)


@test()
def two_nets_on_one_interface(bed):
    """Each net has its own peers, and one still listens after the other is stopped."""
    a, b = start(bed)
    a1, b1 = (node.up(net=1).nid for node in (a, b))
    a.put(b.nid, 9000).check()
    a.put(b1, 9000, source=a1).check()
    assert (b.peers(b.nid), b.peers(b1)) == ([a.nid], [a1])
    b.down(b.nid)
    a.disconnect(nid=a1)
    a.reach(b1, source=a1)
    assert a.put(b.nid).failed


@test()
def own_nid(bed):
    """A node exchanges verified data with its own NID."""
    a, _ = start(bed)
    a.run(a.nid, "mix", 65536, count=20, depth=4).check()


@on_both_fabrics
def nobody_listens(bed):
    """A send fails promptly, LNet hears that the peer is down, and traffic flows once it is up."""
    a, b = start(bed, up=False)
    a.up()
    report = a.put(nid(b.guest.ip))
    assert report.errors == {(EHOSTUNREACH, Health.REMOTE_DROPPED)}
    assert report.seconds < 5
    wait_for(lambda: a.counters().peer_downs, "a peer-down notice")
    assert [each.peer for each in a.events() if each.kind == "peer_down"] == [nid(b.guest.ip)]
    b.up()
    exchange(a, b)


@test()
def privileged_ports(bed):
    """A high port is refused only if a low one is required; a sender needs no capabilities."""
    a, b = start(bed)
    user = Node(a.guest, "setpriv --bounding-set=-all --inh-caps=-all")
    for used in 0, 1:
        for required in 0, 1:
            a.tune(use_privileged_port=used)
            b.tune(require_privileged_port=required)
            assert user.put(b.nid).failed == (required and not used)
            reset(a, b)
    b.guest.wait_log("is not privileged")


@test()
def request_for_another_nid(bed):
    """A request that reaches a listener without its NID is refused, naming both."""
    a, b = start(bed)
    a1 = a.up(net=1).nid
    wrong = nid(b.guest.ip, 1)
    assert a.put(wrong, source=a1).failed
    line = b.guest.wait_log(wrong)
    assert a1 in line
    assert f"but reached {b.nid}" in line
    exchange(a, b)


@test()
def persistent_peers(bed):
    """Named peers are dialled with no traffic: at start-up, and after each loss."""
    a, b = start(bed, up=False, persistent_peers=nid(bed[1].ip))
    a.up()
    for _ in range(2):
        b.up()
        wait_connections(a, 1)
        a.disconnect()
        wait_connections(a, 1)
        b.down()
        wait_connections(a, 0)
    assert not b.counters().puts


@test()
def keepalive(bed):
    """An idle connection stays while its peer lives, and is closed once it is dead."""
    link = Shaper(bed[1])
    a, b = start(bed, keepalive=1, timeout=3)
    a.reach(b.nid)
    packets = "/sys/class/net/eth0/statistics/tx_packets"
    before = int(a.guest.read(packets))
    time.sleep(4)
    assert 2 <= int(a.guest.read(packets)) - before < 30
    assert len(a.connections()) == 1
    assert not a.state("history")["history"]
    with link("loss 100%"):
        wait_connections(a, 0)
        wait_for(lambda: a.counters().peer_downs, "a peer-down notice")
    exchange(a, b)


@test()
def deleting_a_peer_fails_its_sends(bed):
    """Messages that wait for a connection fail with EIO, and the peer can be reached again."""
    link = Shaper(bed[1])
    a, b = start(bed)
    a.reach(b.nid)
    reset(a, b)
    with link("loss 100%"):
        job = a.send(b.nid, "put", 10, count=3, depth=3)
        a.del_peer(b.nid)
        report = job.wait(10)
    assert (report.failed, {error for error, _ in report.errors}) == (3, {EIO})
    exchange(a, b)


@test()
def both_dial_at_once(bed):
    """Requests that cross are both accepted: nothing fails, and one connection is spare."""
    there, back = map(Shaper, bed)
    a, b = start(bed)
    a.reach(b.nid)

    def sides(node):
        """Return the sides of its connections, in the order in which they began."""
        connections = node.state("connections")["connections"]
        return [each["side"] for each in sorted(connections, key=itemgetter("id"))]

    def cross(milliseconds):
        reset(a, b)
        with there(f"delay {milliseconds}ms"), back(f"delay {milliseconds}ms"):
            reports = parallel(lambda n: n[0].put(n[1].nid, 100), ((a, b), (b, a)))
            assert all(report.check() for report in reports)
            return sides(a) == sides(b) == ["dialled", "accepted"]

    # The busier the host, the further apart the two sides begin.
    assert any(map(cross, (100, 300, 900)))
    for node in a, b:
        wait_connections(node, 2)
    exchange(a, b)
    for node in a, b:
        assert sides(node) == ["dialled", "accepted"]
        causes = {each["cause"] for each in node.state("history")["history"]}
        assert causes <= {"requested", "peer_closed"}


@test()
def redials_back_off(bed):
    """Attempts are paced, memory and the log stay flat, and recovery is quick."""
    a, b = start(bed, use_privileged_port=0, require_privileged_port=1)
    # The first request over a link that has just come up can be lost, and is resent after 4.3 s.
    assert a.put(b.nid, 10).failed
    report = a.put(b.nid, 10, seconds=5, depth=16)
    assert report.failed == report.issued
    attempts = len(causes(a))
    assert 4 <= attempts <= 17
    wait_closed(a, b)
    lines = [line for line in a.guest.dmesg().splitlines() if "rejected:" in line]
    assert 1 <= len(lines) <= attempts
    assert all(b.nid in line for line in lines)
    b.tune(require_privileged_port=0)
    assert a.put(b.nid, 10).check().seconds < 3
