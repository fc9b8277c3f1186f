# SPDX-License-Identifier: GPL-2.0
"""Whatever a pair of C drivers completes over real LNet, a pair of ours must complete too."""

import random
import time
from contextlib import contextmanager
from functools import partial

from bed import RAILS, TRIO, parallel, test, wait_for
from bed.util import number
from lustre import Node, filesystem, start
from lustre.exerciser import Exerciser
from lustre.filesystem import KIB, MIB, MOUNT
from lustre.network import Shaper
from strict import Adapter

DRIVERS = {"rust": "rust", "c": "c"}
# On plain soft-RoCE a retransmission fails the C driver's connection, so it would be no control.
STRICT = {"lustre": True, "kernel": "plain", "adapter": "mlx5"}


def pair(bed, driver, options="", buffers=8):
    """Return two connected exercisers."""
    nodes = start(bed, (driver, driver), options)
    a, b = parallel(lambda node: Exerciser(node, buffers), nodes)
    a.node.lnetctl(f"discover {b.node.nid}")
    a.verify(b, 2)
    return a, b


def assert_all_good(report, count):
    assert (report.good, report.lost, report.wrong) == (count, 0, 0), report


@test(cases=DRIVERS, **STRICT)
def stalled_receiver(bed, driver):
    """A receiver whose scheduler stays inside LNet for 12 s loses no message."""
    # No second scheduler answers echoes, and some bulk transfer is sure to be waiting.
    a, b = pair(bed, driver, "nscheds=1")
    a.start(b.node.nid, "put", (64 * KIB, 256 * KIB), depth=16)
    a.progress(8)
    b.stall(12)
    time.sleep(12)
    a.progress(8)
    report = a.stop()
    assert (report.lost, report.wrong, report.slowest_ms > 11_000) == (0, 0, True), report


@test(cases=DRIVERS, **STRICT)
def congested_source(bed, driver):
    """A MiB takes 15 s over a slow link, in which its sink sees no completion."""
    source, _ = map(Shaper, bed)
    a, b = pair(bed, driver, "ib_mtu=256")
    with source("rate 720kbit"):
        reports = a.run(b.node.nid, "put", MIB), b.run(a.node.nid, "get", MIB)
    for report in reports:
        assert_all_good(report, 1)
        assert report.slowest_ms > 12_000


@test(cases=DRIVERS, topology=TRIO, **STRICT)
def dead_clients(bed, driver):
    """66 connections that die after a message's first packet keep no buffer from another node."""
    for_good = " resume_timeout=0" if driver == "rust" else ""
    options = (f"ib_mtu=1024 retry_count=7 conns_per_peer=66 peer_credits=72{for_good}", "", "")
    nodes = [Node(guest, driver) for guest in bed]
    parallel(lambda n: (n[0].load(n[1]), n[0].add_net()), zip(nodes, options, strict=True))
    dying, server, healthy = parallel(Exerciser, nodes)
    for client in dying, healthy:
        client.node.lnetctl(f"discover {server.node.nid}")
    wait_for(lambda: len(server.node.conn_list()) == 67, "the connections", 120, 1)
    adapter = Adapter(bed[0])
    adapter.cut()
    dying.start(server.node.nid, "put", 3900, 66, depth=66)
    time.sleep(3)
    with adapter.stalled():
        report = healthy.run(server.node.nid, "mix", (1, 64 * KIB), 32, depth=8, timeout=10)
        assert_all_good(report, 32)
        assert dying.report().active == 66
        adapter.flush()
    assert dying.wait().lost == 66


@test(cases={"rust": ("rust", 128), "c": ("c", 64)}, lustre=True, kernel="plain")
def starved_scheduler(bed, case):
    """A server whose scheduler gets little CPU answers a deep queue of GETs."""
    driver, credits = case
    a, b = pair(bed, driver, f"peer_credits={credits}")
    bed[1].sh("renice -n 19 -p $(pgrep kiblnd_sd)")
    a.start(b.node.nid, "get", 4 * KIB, depth=256)
    a.progress(256)
    bed[1].sh("for _ in 1 2; do timeout 15 sh -c 'while :; do :; done' & done; wait")
    report = a.stop()
    assert (report.lost, report.wrong) == (0, 0), report


RAIL_CASES = {"resuming": ("rust", ""), "rust": ("rust", "resume_timeout=0"), "c": ("c", "")}


@test(cases=RAIL_CASES, topology=RAILS, **STRICT)
def failing_rail(bed, case):
    """PUTs that a failing rail has delivered and acknowledged are not sent again on either rail."""
    driver, options = case
    nodes = start(
        bed, (driver, driver), f"peer_credits=32 {options}", lnet="lnet_health_sensitivity=1"
    )
    parallel(lambda node: node.add_net("o2ib1", 1), nodes)
    a, b = parallel(lambda node: Exerciser(node, 64), nodes)
    a.node.lnetctl(f"discover {b.node.nid}")
    rail, draw = Adapter(bed[0], 1), random.Random(1)
    a.start(b.node.nid, "put", KIB, depth=128, ack=False)

    def has_stalled(times):
        # LNet avoids a rail whose health is lower.
        for end in "net", "peer":
            a.node.lnetctl(f"{end} set --health 1000 --all")
        return rail.state().stalls >= times

    for turn in range(1, 9):
        rail.stall_after(draw.randrange(40, 100))
        wait_for(partial(has_stalled, turn), "the second rail to stall")
        # Whatever has left is acknowledged meanwhile.
        time.sleep(1.5)
        rail.flush()
        rail.calm()
    report, resends = a.stop(), a.node.statistics()["resend_count"]
    if driver == "rust":
        assert not report.lost
        wait_for(lambda: b.received().good >= report.good, "the last PUTs")
    time.sleep(3)
    received = b.received()
    bed.note(f"{resends} resends; {report.good} sent, {report.lost} lost, {received.good} arrived")
    assert a.node.total("breaks_resumed") if case == RAIL_CASES["resuming"] else resends
    # The C driver makes no duplicates either, but loses some PUTs.
    assert received.good + received.wrong <= report.good


@test(cases=DRIVERS, topology=RAILS, timeout=900, **STRICT)
def files_outlive_a_rail(bed, driver):
    """When a rail's queue pairs fail under a mounted file system, the data is still written."""
    client, server = nodes = start(bed, (driver, driver))
    parallel(lambda node: node.add_net("o2ib1", 1), nodes)
    filesystem.serve(server)
    filesystem.mount(client, server)
    guest, rail = client.guest, Adapter(bed[0], 1)
    guest.sh(f"head -c {16 * MIB} /dev/urandom >/run/data")
    wait_for(lambda: client.conn_list("o2ib1"), "the second rail")
    writes, began = rail.state().writes, time.monotonic()
    writer = guest.spawn(f"dd if=/run/data of={MOUNT}/file bs=256k oflag=direct")
    rail.wait(lambda state: state.writes > writes, "bulk data")
    rail.fail("create_qp")
    rail.flush()
    writer.wait(600)
    bed.note(f"written in {time.monotonic() - began:.0f} s")
    rail.calm()
    filesystem.drop_caches(client)
    guest.sh(f"cmp /run/data {MOUNT}/file && rm /run/data", 300)
    filesystem.stop(client, server)


@contextmanager
def stopped(guest, seconds):
    yield
    guest.monitor("stop")
    time.sleep(seconds)
    guest.monitor("cont")


def scenarios(seed):
    """Give each kind of trouble once: its name and size, whose it is, and the load to meet it."""
    draw = random.Random(seed)
    small, large = (1, 32 * KIB), (1, MIB)
    return [
        ("netem", f"delay {draw.randrange(20, 120)}ms", draw.randrange(2), large, 16, 32),
        ("netem", f"rate {draw.randrange(800, 2000)}kbit", draw.randrange(2), small, 64, 400),
        ("netem", f"loss {draw.randrange(1, 4)}%", draw.randrange(2), small, 32, 100),
        ("stall", draw.randrange(9, 15), 1, large, 64, 64),
        ("stall", draw.randrange(9, 15), 0, small, 256, 512),
        ("pause", draw.uniform(0.3, 1), draw.randrange(2), small, 64, 512),
        ("burst", None, 0, (4 * KIB, 8 * KIB), 256, 2048),
    ]


def meet(ends, shapers, scenario):
    """Run both ends' load through one scenario, and return how many operations failed."""
    trouble, size, side, sizes, depth, count = scenario

    def begin():
        for near, far in ends, ends[::-1]:
            near.start(far.node.nid, "mix", sizes, count, depth=depth)

    if trouble == "netem":
        with shapers[side](size):
            begin()
            parallel(Exerciser.wait, ends)
    elif trouble == "pause":
        with stopped(ends[side].node.guest, size):
            begin()
    else:
        ends[side].stall(size or 0)
        begin()
    parallel(Exerciser.wait, ends)
    return sum(end.check().lost for end in ends)


@test(cases={"8": 8, "32": 32, "128": 128}, timeout=1800, **STRICT)
def differential(bed, credits):
    """Under seeded delays, stalls, slow links and bursts, we fail nothing that C completes."""
    seed = number("SEED", 1)
    shapers, lost = list(map(Shaper, bed)), {}
    for driver in "c", "rust":
        ends = pair(bed, driver, f"peer_credits={credits}", buffers=32)
        lost[driver] = [meet(ends, shapers, scenario) for scenario in scenarios(seed)]
        for end in ends:
            end.unload()
            end.node.unload_driver()
    bed.note(f"SEED={seed}: failed operations in each scenario: {lost}")
    compared = zip(scenarios(seed), lost["c"], lost["rust"], strict=True)
    assert [scenario for scenario, theirs, ours in compared if ours and not theirs] == []
    assert lost["c"].count(0) > len(lost["c"]) / 2, "the control fails too often to show anything"
