# SPDX-License-Identifier: GPL-2.0
"""The numbers in debugfs, and the form of the YAML and the metrics."""

import json
import re
import shlex
import subprocess
from contextlib import suppress

from bed import test, wait_for
from peer import Why, face, listing, wait_connections
from peer.wire import nid_of
from standin import attach, start
from standin.node import DEBUGFS

FILES = ("adapters", "interfaces", "peers", "connections", "history", "latency", "resources")
TRAFFIC = ("messages_sent", "bytes_sent", "messages_received", "bytes_received", "messages_failed")
HISTORY = 256
LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


def metrics(node):
    """Return each series's value by name and labels, once promtool has found nothing to say."""
    text = node.guest.read(f"{DEBUGFS}/metrics")
    command = ["promtool", "check", "metrics"]
    verdict = subprocess.run(command, input=text, text=True, capture_output=True, check=False)
    assert (verdict.returncode, verdict.stdout, verdict.stderr) == (0, "", "")
    samples = [line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#")]
    values = {series.removeprefix("ko2iblnd_"): float(value) for series, value in samples}
    assert len(values) == len(samples)
    return values


def value(series, name, **labels):
    """Return the only series of this name that has these labels."""
    (found,) = (
        number
        for each, number in series.items()
        if each.partition("{")[0] == name and labels.items() <= dict(LABEL.findall(each)).items()
    )
    return found


def traffic(node, name):
    (entry,) = listing(node, name)
    return tuple(entry[key] for key in TRAFFIC)


@test()
def fabric_ids(bed):
    """A peer shows the queue pairs and the GID that `rdma` shows."""
    a, b = start(bed)
    a.put(b.nid, 100).check()
    for node, other in (a, b), (b, a):
        (peer,) = listing(node, "peers")
        pairs = json.loads(node.guest.sh("rdma -j resource show qp"))
        (pair,) = (each for each in pairs if each["type"] == "RC")
        assert (peer["qp"], peer["its_qp"]) == (pair["lqpn"], pair["rqpn"])
        assert peer["its_gid"] == f"::ffff:{other.nid.partition('@')[0]}"
        assert "its_lid" not in peer


@test()
def counters(bed):
    """Connection, peer, interface, metrics and histograms all agree with the traffic sent."""
    a, b = start(bed)
    a.put(b.nid, 100, count=20, depth=4).check()
    a.put(b.nid, 50_000, count=7, depth=4).check()
    a.get(b.nid, 30_000, count=5, depth=4).check()
    a.get(b.nid, 200, count=3).check()

    # Back come an ACK for each PUT and a REPLY for each small GET. A direct GET has no REPLY.
    out, back = (35, 20 * 100 + 7 * 50_000), (30, 5 * 30_000 + 3 * 200)
    for node, expected, sends in ((a, (*out, *back, 0), 23), (b, (*back, *out, 0), 30)):
        wait_for(lambda n=node: not n.resources()["transfers"], "the last completion")
        for name in ("connections", "peers", "interfaces"):
            assert traffic(node, name) == expected
        series = metrics(node)
        assert tuple(value(series, f"{key}_total") for key in TRAFFIC) == expected
        rows = listing(node, "latency")
        assert {row["kind"]: row["count"] for row in rows} == {"send": sends, "bulk": 12}
        for row in rows:
            count, kind, buckets = row["count"], row["kind"], row["up_to_microseconds"]
            ceiling = sum(bound * number for bound, number in buckets.items()) / 1e6
            assert sum(buckets.values()) == count
            assert ceiling / 2 <= row["sum_seconds"] <= ceiling
            assert value(series, "latency_seconds_count", kind=kind) == count
            assert value(series, "latency_seconds_bucket", kind=kind, le="+Inf") == count

        (adapter,) = listing(node, "adapters")
        assert adapter["queue_pairs"] == adapter["completion_queues"] == 1
        assert adapter["pinned_bytes"] == value(series, "held_pinned_bytes") > 18 * 4096

    # No credit is lost between the two.
    def balanced():
        (ours,), (theirs,) = listing(a, "connections"), listing(b, "connections")
        pairs = (ours, theirs), (theirs, ours)
        return all(x["credits_held"] + y["credits_owed"] == x["queue_depth"] for x, y in pairs)

    wait_for(balanced, "the credits to add up")

    # A peer's counts outlive its connection.
    a.disconnect()
    for node in a, b:
        wait_connections(node, 0)
    a.put(b.nid, 1000).check()
    assert traffic(a, "connections") == (1, 1000, 1, 0, 0)
    assert traffic(a, "peers") == (out[0] + 1, out[1] + 1000, back[0] + 1, back[1], 0)
    assert listing(a, "peers")[0]["reconnects"] == 1
    assert value(metrics(b), "closes_total", cause="peer_closed") == 1

    # A message that never had a connection counts too.
    b.down()
    wait_connections(a, 0)
    assert a.put(b.nid, 1, count=2).failed == 2
    assert traffic(a, "peers") == traffic(a, "interfaces")
    assert traffic(a, "peers")[-1] == 2


@test()
def bounded(bed):
    """Peers add no series, and the history folds repeats and keeps only the latest entries."""
    node, peer = face(bed)
    alone = metrics(node)
    for number in range(1, 9):
        assert peer.dial(src=nid_of(f"10.0.1.{number}")).put(1) == 1
    assert peer.refusal(peer.hello(depth=9)).why == Why.MSG_QUEUE_SIZE
    assert len(listing(node, "peers")) == 8
    crowded = metrics(node)
    assert crowded.keys() == alone.keys()
    assert (value(alone, "connections"), value(crowded, "connections")) == (0, 8)

    # 270 attempts at three addresses that nobody has fold into a few entries.
    astray = node.up(net=1, conns_per_peer=90).nid
    jobs = [node.send(f"10.0.2.{number}@o2ib1", "put", 1, source=astray) for number in (1, 2, 3)]
    assert all(job.wait().failed for job in jobs)
    wait_for(lambda: node.resources()["connections"] == 8, "the attempts to end")
    refusal, *attempts = listing(node, "history")
    assert refusal["cause"] == "negotiation"
    assert len(attempts) <= 6
    assert sum(each["count"] for each in attempts) == 270
    series = metrics(node)
    causes = ("unresolved", "handshake_timeout")
    assert sum(value(series, "closes_total", nid=astray, cause=each) for each in causes) == 270
    assert [each for each in series if astray not in each] == list(alone)

    # Those that differ push the oldest out.
    for size in range(5000, 5000 + HISTORY):
        peer.refusal(peer.hello(max_size=size))
    assert [each["cause"] for each in listing(node, "history")] == ["refused"] * HISTORY


@test()
def odd_names(bed):
    """Quotes, backslashes, newlines and YAML's own marks in a name stay text."""
    guest, address = bed[0], "10.0.0.101"
    label, shown = r"""$'eth0:"\\\n} #\xff,x'""", r'eth0:"\\x0a} #\xff,x'
    device = "[a: \"b\\' #{"
    guest.sh(f"ip address add {address}/16 dev eth0 label {label}")
    guest.sh(f"rdma dev set rxe0 name {shlex.quote(device)}")
    bed.defer(lambda: guest.sh(f"rdma dev set {shlex.quote(device)} name rxe0"))
    bed.defer(lambda: guest.sh(f"ip address delete {address}/16 dev eth0"))
    node = attach(bed, guest).load()

    def started():
        # The RDMA core learns of the address a little later.
        with suppress(OSError):
            return node.up(None, address=address)
        return None

    wait_for(started, "the interface to start")
    assert [list(node.state(name)) for name in FILES] == [[name] for name in FILES]
    (interface,) = listing(node, "interfaces")
    assert (interface["interface"], interface["adapter"]) == (shown, device)
    assert [each["name"] for each in listing(node, "adapters")] == [device]
    labels = {dict(LABEL.findall(each)).get("interface") for each in metrics(node)}
    assert {re.sub(r"\\(.)", r"\1", each) for each in labels - {None}} == {shown}
