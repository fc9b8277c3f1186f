# SPDX-License-Identifier: GPL-2.0
"""Connections, nets, links and devices that go away, under load, and come back."""

import time
from errno import EHOSTUNREACH

from bed import RAILS, parallel, test, wait_for
from lustre.network import Shaper
from standin import Health, Node, attach, nid, start

from ._lustre import on_rhel_8
from ._standin import (
    SMP,
    causes,
    counter,
    exchange,
    fault_test,
    flowing,
    load,
    reset,
    stop,
    wait_connections,
)

# Values of enum rdma_cm_event_type.
UNREACHABLE = 7
CM_PROGRESS = [0, 1, 2, 3, 9]
CM_BAD_NEWS = [6, 7, 8, 10, 11]
CM_OTHERS = [4, 5, *range(12, 19), 99]
DEVICE_FATAL, PORT_ACTIVE, PORT_ERR = 8, 9, 10


def wait_fatal(node, fatal, index=0):
    wait_for(lambda: node.interfaces()[index].fatal == fatal, f"fatal={fatal} on {node}")


@fault_test(always_both=True, **SMP)
def disconnects_under_load(bed, parameters):
    """Both sides close connections while sending, dialling and being listed; traffic resumes."""
    a, b = start(bed, **parameters)
    jobs = load(a, b, size=16384)

    def churn(node, other):
        """Disconnect, and return how many open connections the node has closed so far."""
        node.disconnect()
        assert set(node.peers()) <= {other.nid}
        assert set(node.connections()) <= {(other.nid, 4096)}
        assert {each["nid"] for each in node.state("peers")["peers"]} == {other.nid}
        assert {each["peer"] for each in node.state("connections")["connections"]} <= {other.nid}
        ends = node.state("history")["history"]
        wanted = "established", "requested"
        return sum(each["count"] for each in ends if (each["stage"], each["cause"]) == wanted)

    def close_five(pair):
        wait_for(lambda: churn(*pair) >= 5, f"{pair[0]} to close five connections", interval=0)

    parallel(close_five, ((a, b), (b, a)))
    assert all(counter(node, "connects") >= 5 for node in (a, b))
    stop(flowing(jobs))


@fault_test()
def net_deleted_under_load(bed, parameters):
    """The net goes promptly, and its next incarnation is reached unaided."""
    a, b = start(bed, **parameters)
    ours = a.send(b.nid, "mix", 65536, depth=8, seconds=3600, patience=2)
    for _ in range(2):
        theirs = b.send(a.nid, "mix", 65536, depth=8, seconds=3600)
        flowing([ours, theirs])
        assert b.down() < 10
        stop([theirs])
        assert not any(b.resources().values())
        b.up()
    assert stop(flowing([ours]))[0].failed


@fault_test()
def shutdown_while_connecting(bed, parameters):
    """Shutdown waits for no timeout of the connection manager, nor for a dead peer."""
    link = Shaper(bed[1])
    a = attach(bed, bed[0]).load(persistent_peers=f"{nid(bed[1].ip)},10.0.0.99@o2ib", **parameters)
    b = attach(bed, bed[1]).load(**parameters)
    b.up()
    a.up()
    wait_connections(a, 1)
    with link("loss 100%"):
        assert a.down() < 3
        a.up()
        wait_for(lambda: a.resources()["queue_pairs"], "an attempt")
        wait_for(lambda: b.state("interfaces")["interfaces"][0]["handshakes"], "b to answer")
        assert b.down() < 3
        assert a.down() < 3


@fault_test()
def peer_dies_with_full_queues(bed, parameters):
    """Everything is flushed and finalised; the peer's new life replaces its old."""
    link = Shaper(bed[1])
    a, b = start(bed, up=False, timeout=3, **parameters)
    a.up(peer_credits=64)
    b.up(peer_credits=64)
    a.reach(b.nid)
    with link("loss 100%"):
        report = a.run(b.nid, "mix", 16384, count=150, depth=150, greedy=True)
        assert report.failed == 150
        # Those sent after the close wait for a new connection, for at most 15 s.
        assert all(outcome.slowest < 16 for outcome in report.outcomes)
        b.down()
    b.up()
    exchange(a, b)

    # This time a never hears that b went.
    with link("loss 100%"):
        b.down()
    b.up()
    assert len(a.connections()) == 1
    b.put(a.nid, 100).check()
    wait_connections(a, 1)
    exchange(a, b)


@test(spoils=True)
def power_off(bed):
    """The machine can go down under load with LNet up, and its peer notices."""
    a = Node(bed[0]).load(timeout=3)
    b = Node(bed[1]).load()
    a.up()
    b.up()
    job = a.send(b.nid, "mix", 65536, depth=4, seconds=3600, patience=2).progress(8)
    b.guest.spawn("echo o >/proc/sysrq-trigger")
    b.guest.wait_log("Power down")
    wait_connections(a, 0)
    assert stop([job])[0].failed
    a.unload()


@fault_test()
@fault_test(fabric="siw", suffix="siw")
def link_flaps(bed, parameters):
    """Traffic resumes after attempts fail at every stage, some before their call returns."""
    a, b = start(bed, timeout=3, **parameters)
    job = a.send(b.nid, "put", 5000, depth=2, seconds=3600, patience=1).progress()
    for pause in 0, 0.05, 0.3:
        a.disconnect()
        time.sleep(pause)
        a.guest.sh(f"ip link set eth0 down; sleep {pause}; ip link set eth0 up")
    a.guest.sh("ip link set eth0 down")
    wait_fatal(a, True)
    report = a.put(nid("10.0.0.99"), count=3)
    assert (report.failed, report.errors) == (3, {(EHOSTUNREACH, Health.NETWORK_TIMEOUT)})
    a.guest.wait_log("ADDR ERROR")
    a.guest.sh("ip link set eth0 up")
    # On RHEL 8 the management queue pair still looks ready when it has stopped receiving.
    if a.guest.revive_soft_roce(force=on_rhel_8(a.guest)):
        bed.note("soft-RoCE had to be restarted")
    wait_fatal(a, False)
    stop(flowing([job]))


@fault_test(topology=RAILS)
def one_rail_of_two(bed, parameters):
    """The status of each interface follows its own link and address."""
    a, b = start(bed, timeout=3, **parameters)
    a1, b1 = (node.up("eth1").nid for node in (a, b))
    first = a.send(b.nid, "put", 5000, seconds=3600)
    second = a.send(b1, "put", 5000, source=a1, seconds=3600, patience=1).progress()
    a.guest.carrier(1, up=False)
    wait_fatal(a, True, 1)
    first.progress(8)
    a.guest.carrier(1, up=True)
    wait_fatal(a, False, 1)
    stop(flowing([second]))
    for change, fatal in ("delete", True), ("add", False):
        a.guest.sh(f"ip address {change} {a.guest.address(1)}/16 dev eth1")
        wait_fatal(a, fatal, 1)
    a.reach(b1, source=a1)
    first.stop().check()
    assert not a.interfaces()[0].fatal_changes


@fault_test(always_both=True)
def device_removed(bed, parameters):
    """Removal takes under 10 s with LNet up, and traffic returns with the device."""
    a, b = start(bed, timeout=5, **parameters)
    a.up(net=1)

    def remove_and_return():
        began = time.monotonic()
        a.guest.delete_rdma()
        assert time.monotonic() - began < 10
        assert all(ni.fatal for ni in a.interfaces())
        assert not a.resources()["queue_pairs"]
        assert a.put(b.nid).failed
        a.guest.add_rdma()
        wait_fatal(a, False)
        wait_fatal(a, False, 1)

    remove_and_return()
    jobs = load(a, b)
    remove_and_return()
    stop(flowing(jobs))

    # Receives that LNet holds must not hold the device.
    a.policy("hold")
    held = b.send(a.nid, "mix", 65536, count=4, depth=4, patience=1)
    a.wait_parked(4)
    a.policy("accept")
    remove_and_return()
    assert a.release() == 4
    held.wait()
    exchange(a, b)
    a.guest.delete_rdma()


@fault_test()
def device_events(bed, parameters):
    """A fatal event reaches every net on the adapter; others change nothing on a sound port."""
    a, b = start(bed, timeout=5, **parameters)
    a.up(net=1)
    jobs = load(a, b, size=16384)
    for event in [*range(DEVICE_FATAL), *range(PORT_ERR, 20), 99]:
        a.inject("device", event)
    flowing(jobs)
    assert not any(ni.fatal_changes for ni in a.interfaces())
    a.inject("device", DEVICE_FATAL)
    wait_fatal(a, True)
    wait_fatal(a, True, 1)
    a.inject("device", PORT_ACTIVE)
    wait_fatal(a, False)
    wait_fatal(a, False, 1)
    flowing(jobs)
    stop(jobs)


@fault_test()
def cm_events(bed, parameters):
    """Only bad news closes an open connection, and no event harms a listener or a handshake."""
    link = Shaper(bed[1])
    a, b = start(bed, **parameters)

    def inject(events):
        for event in events:
            a.inject("cm", event)
            b.inject("cm", event)

    job = a.send(b.nid, "mix", 16384, depth=3, seconds=3600, patience=1).progress()
    inject([*CM_PROGRESS, *CM_OTHERS, UNREACHABLE])
    for event in CM_PROGRESS + CM_BAD_NEWS + CM_OTHERS:
        b.inject("listener", event)
    job.progress(4)
    assert not a.state("history")["history"]
    for event in set(CM_BAD_NEWS) - {UNREACHABLE}:
        victim = (a, b)[event % 2]
        closed = len(causes(victim))
        victim.inject("cm", event)
        wait_for(lambda v=victim, n=closed: causes(v)[n:], "a close")
        job.progress(4)
    stop([job])
    reset(a, b)

    # With b mute, a stays connecting and b accepting; a third attempt stays resolving.
    with link("loss 100%"):
        for event in CM_PROGRESS + CM_BAD_NEWS:
            jobs = [a.send(to, "put", 10, ack=False) for to in (b.nid, nid("10.0.0.99"))]
            wait_for(lambda: b.resources()["queue_pairs"], "b to be accepting")
            inject([*CM_OTHERS, event] if event == CM_PROGRESS[0] else [event])
            reset(a, b)
            stop(jobs)
    exchange(a, b)


@fault_test()
def module_reloads(bed, parameters):
    """The module unloads and loads again under a peer's traffic, which then resumes."""
    a, b = start(bed, **parameters)
    job = b.send(a.nid, "mix", 16384, depth=2, seconds=3600, patience=1)
    for _ in range(2):
        job.progress(4)
        a.unload()
        a.load(**parameters).up()
    stop(flowing([job]))


@test(topology=RAILS)
def address_moves(bed):
    """With dev_failover the listener follows its address to another adapter."""
    a, b = start(bed, dev_failover=2, timeout=3)
    jobs = load(a, b, size=16384)
    for node in a, b:
        address = f"{node.guest.ip}/16"
        node.guest.sh(f"ip address add {address} dev eth1; ip address delete {address} dev eth0")
    for node in a, b:
        wait_for(lambda n=node: n.state("interfaces")["interfaces"][0].get("adapter") == "rxe1")
        wait_fatal(node, False)
    stop(flowing(jobs))
