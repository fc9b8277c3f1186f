# SPDX-License-Identifier: GPL-2.0
"""Resuming over real LNet: Lustre notices no break, and a hold delays nothing that it must not."""

import time

from bed import RAILS, ROUTER, Topology, parallel, test, wait_for
from lustre import Node, routing, start
from lustre.exerciser import Exerciser
from lustre.mounted import Mounted
from lustre.network import Shaper, outage

from ._lustre import skip_fragile_control

KIB = 1 << 10
MIB = 1 << 20
ON, OFF = "resume_timeout=-1", "resume_timeout=0"
TWO_ROUTERS = Topology(((0,), (0, 1), (0, 1), (1,)), links=2)
FAILOVER_MS = 1500
"""The second that a hold may add, and half of one for emulated guests."""


def rides_out_breaks(bed):
    mounted = Mounted(bed, ["rust"] * len(bed.guests), "resume_timeout=12")
    mounted.start(("metadata", "reader", "writer"))
    for link, ends in enumerate(mounted.links):
        for near, far in (ends, ends[::-1]) * 2:
            before = near.node.total("breaks_resumed")
            near.node.cut(far.nid)
            wait_for(lambda n=near.node, was=before: n.total("breaks_resumed") > was, "the resume")
            mounted.load.progress()
        before = ends[0].node.total("breaks_resumed")
        back = mounted.silence(link, 7)
        bed.note(f"work went on {mounted.load.progress() - back:.2f} s after link {link}")
        assert ends[0].node.total("breaks_resumed") > before
    harm = mounted.harm()
    assert not harm
    assert not any(node.total("holds_expired") for node in mounted.nodes)
    mounted.stop()


@test(lustre=True, kernel="plain")
def file_system(bed):
    """Cuts and an outage cost a busy file system no error, timeout or reconnection."""
    rides_out_breaks(bed)


@test(lustre=True, kernel="plain", topology=ROUTER, timeout=600)
def lone_router(bed):
    """So it is on both sides of the only router, though that has a NID on each net."""
    rides_out_breaks(bed)


def with_and_without(bed, measure):
    """Return what `measure` finds with the feature off, and then on in fresh nodes."""
    off = measure(OFF)
    bed.clean()
    bed.start()
    on = measure(ON)
    bed.note(f"off: {off}; on: {on}")
    return off, on


@test(lustre=True, kernel="plain")
def c_peer(bed):
    """A connection to the C driver is never held: a break fails its messages, as it always has."""
    skip_fragile_control(bed, "c")

    def measure(options):
        links = bed.each(Shaper)
        a, b = nodes = start(bed, ("rust", "c"), {"rust": options})
        near, far = parallel(Exerciser, nodes)
        near.verify(far, 4)
        with outage(*links):
            near.start(b.nid, "put", (KIB, 64 * KIB), 4, depth=4)
            wait_for(lambda: a.counters().messages >= 4, "the PUTs")
            a.cut(b.nid)
            report = near.wait(3)
            assert not a.is_holding()
        # Until then it would answer over its half of the broken connection.
        wait_for(lambda: not b.conn_list(), "the peer to let go", 60, 1)
        a.wait_reachable(b.nid)
        near.verify(far, 4)
        assert not a.total("breaks_resumed") and not a.total("holds_expired")
        return report.failed, report.errors

    off, on = with_and_without(bed, measure)
    assert on == off
    assert on[0] == 4


def slowest_put(sender, receiver):
    """Send PUTs over every path while one is silent. Return how long the slowest took, in ms."""
    report = sender.run(receiver.node.nid, "put", KIB, 8, depth=8)
    receiver.check()
    assert report.good == 8
    assert sender.node.statistics()["resend_count"]
    return report.slowest_ms


def require_prompt_failover(bed, measure):
    """A hold that is too long shows in every trial, and a stall of the host only in some."""
    for _ in range(3):
        off, on = with_and_without(bed, measure)
        if on - off < FAILOVER_MS:
            return
        bed.clean()
        bed.start()
    raise AssertionError(f"failing over took {on} ms, and {off} ms without the feature")


@test(lustre=True, kernel="plain", topology=RAILS, timeout=900)
def another_rail(bed):
    """Messages leave a silent rail at most about a second later than without the feature."""

    def measure(options):
        links = bed.each(lambda guest: Shaper(guest, 1))
        a, b = nodes = start(bed, ("rust", "rust"), options)
        parallel(lambda node: node.add_net("o2ib1", 1), nodes)
        sender, receiver = parallel(lambda node: Exerciser(node, 8), nodes)
        a.lnetctl(f"discover {b.nid}")
        b.lnetctl(f"discover {a.nid}")
        sender.verify(receiver, 8)
        assert a.conn_list("o2ib") and a.conn_list("o2ib1")
        with outage(*links):
            slowest = slowest_put(sender, receiver)
        assert bool(a.total("holds_expired")) == (options == ON)
        return slowest

    require_prompt_failover(bed, measure)


@test(lustre=True, kernel="plain", topology=TWO_ROUTERS, timeout=1200)
def another_router(bed):
    """Messages leave a silent router at most about a second later than without the feature."""

    def measure(options):
        a, *routers, c = nodes = [Node(guest, "rust") for guest in bed]
        parallel(lambda node: node.load(options, lnet=routing.PROMPT_ROUTER), nodes)
        routing.join(*nodes)
        sender, receiver = parallel(lambda node: Exerciser(node, 8), (a, c))

        def all_forward():
            before = [router.counters().routed for router in routers]
            assert sender.run(c.nid, "put", KIB, 8).good == 8
            return all(r.counters().routed > was for r, was in zip(routers, before, strict=True))

        wait_for(all_forward, "both routers to forward")
        # The adapter's retries would begin with whichever came first, a PUT or a router check.
        a.guest.write("/sys/module/lnet/parameters/alive_router_check_interval", "600")
        time.sleep(4)
        routers[0].guest.carrier(0, up=False)
        slowest = slowest_put(sender, receiver)
        assert bool(a.total("holds_expired")) == (options == ON)
        return slowest

    require_prompt_failover(bed, measure)


COMMANDS = {
    "net-del": "lnetctl net del --net o2ib",
    "disconnect": "lctl --net o2ib disconnect {}",
    "del-peer": "lctl --net o2ib del_peer {}",
}


@test(lustre=True, kernel="plain", cases=COMMANDS)
def ends_a_hold(bed, command):
    """An operator's command does not wait for a hold, whose messages fail at once."""
    links = bed.each(Shaper)
    a, b = nodes = start(bed, ("rust", "rust"), "timeout=50 resume_timeout=40")
    near, far = parallel(Exerciser, nodes)
    near.verify(far, 4)
    with outage(*links):
        near.start(b.nid, "mix", (KIB, MIB), 4, depth=4)
        wait_for(a.is_holding, "the hold")
        assert not near.report().lost
        began = time.monotonic()
        a.guest.sh(command.format(b.nid))
        report = near.wait()
        took = time.monotonic() - began
        bed.note(f"{took:.2f} s: {report}")
        assert took < 5
        assert report.failed == 4
        assert not a.is_holding()
    if "net del" in command:
        a.add_net()
    a.wait_reachable(b.nid)
    near.verify(far, 4)
