# SPDX-License-Identifier: GPL-2.0
"""Telling faults apart from the driver's own output, and the pace of its log."""

import re
import time

from bed import test, wait_for
from peer import Journal, Type, each_case, face, listing, wait_connections
from standin.node import DEBUGFS

TIMEOUT = 3
BURST, PERIOD = 10, 6
"""The console takes this many lines of one cause at once, then one each period."""

# What tells the faults apart: the interface's state and the latest cause.
SIGNS = {
    ("up", "no_listener"): "not listening",
    ("up", "transport_error"): "silent",
    ("up", "send_timeout"): "silent",
    ("up", "credit_timeout"): "starved",
    ("up", "protocol_error"): "protocol error",
}
PHRASES = {
    "not listening": r"rejected: no listener at 987; start LNet on the peer",
    "silent": r"retries exceeded.*; the peer is down|for completion; the peer is down",
    "starved": r"Timed out RDMA with .* Timed out tx: .* for credits; the peer is not consuming",
    "protocol error": r"protocol error: PUT_DONE with cookie 0x7,",
    "link down": r"on eth0 is down: its interface has no carrier",
}


def read_files(node):
    """Name the fault, knowing only what is in debugfs."""
    (interface,) = listing(node, "interfaces")
    if interface["state"] == "down":
        return "link down"
    return SIGNS[interface["state"], listing(node, "history")[-1]["cause"]]


def read_log(text):
    """Name every fault that the log points to."""
    return [fault for fault, phrase in PHRASES.items() if re.search(phrase, text)]


def keep(bed, node, title, *names):
    """Save files beside the consoles. The manual's examples come from there."""
    with (bed.logs / "observed.txt").open("a") as file:
        file.writelines([f"# {title}\n", *(node.guest.read(f"{DEBUGFS}/{each}") for each in names)])


@test()
def five_faults(bed):
    """Each fault is named from debugfs alone, and again from the log alone."""
    node, peer = face(bed)

    def connected():
        link = peer.dial()
        assert link.put(1) == 1
        return link

    def not_listening():
        peer.stop_listening()
        assert node.put(peer.nid, 1).failed

    def silent():
        link = connected()
        link.flush()
        peer.guest.monitor("stop")
        node.tune(timeout=TIMEOUT)
        assert node.put(peer.nid, 1).failed
        node.tune(timeout=50)
        peer.guest.monitor("cont")

    def starved():
        link = connected()
        link.hoard = True
        node.put(peer.nid, 1, count=link.audit.credits, ack=False).check()
        node.tune(timeout=TIMEOUT)
        traffic = node.send(peer.nid, "put", 1, count=2, depth=2)

        # This one shows before anything fails.
        (conn,) = wait_for(lambda: [x for x in listing(node, "connections") if x["sends_queued"]])
        assert (conn["peer"], conn["credits_held"]) == (peer.nid, 0)
        assert (conn["oldest_kind"], conn["oldest_waits_for"]) == ("immediate", "credits")
        metrics = node.guest.read(f"{DEBUGFS}/metrics")
        assert re.search(r"^ko2iblnd_starved_connections\{.*\} 1$", metrics, re.MULTILINE)
        keep(bed, node, "starving", "connections")

        assert traffic.wait().failed == 2
        node.tune(timeout=50)
        waited = re.search(r"waited (\S+) s", listing(node, "history")[-1]["reason"])
        assert TIMEOUT <= float(waited[1]) < TIMEOUT + 1
        assert TIMEOUT - 1 < listing(node, "peers")[0]["credit_wait_seconds"] < TIMEOUT + 1

    def protocol_error():
        link = connected()
        link.send(Type.PUT_DONE, cookie=7)
        link.wait_closed()

    def link_down():
        node.guest.carrier(0, up=False)
        wait_for(lambda: node.fatal, "the interface to go down")
        (port,) = listing(node, "adapters")[0]["ports"]
        assert port["state"] == "down"

    def diagnose(case):
        fault, provoke = case
        mark = node.guest.mark()
        provoke()
        line = node.guest.wait_log(PHRASES[fault], since=mark)
        wait_connections(node, 0)
        assert read_files(node) == fault
        assert read_log(node.guest.dmesg(mark)) == [fault]
        assert node.nid in line
        if fault != "link down":
            entry = listing(node, "history")[-1]
            assert (entry["local"], entry["peer"]) == (node.nid, peer.nid)
            assert f"{peer.nid} ({entry['stage']} for " in line
            assert listing(node, "peers")[0]["last_reason"] == entry["reason"]
        keep(bed, node, line, "interfaces", "peers")

    provocations = (not_listening, silent, starved, protocol_error, link_down)
    each_case({case[0]: case for case in zip(PHRASES, provocations, strict=True)}, diagnose)
    keep(bed, node, "afterwards", "history", "adapters", "latency", "resources", "metrics")

    node.guest.carrier(0, up=True)
    node.guest.wait_log("on eth0 is up again")
    assert listing(node, "interfaces")[0]["state"] == "up"


@test()
def paced_log(bed):
    """A flood is cut short and counted, hides no other cause, and is all in the history."""
    node, peer = face(bed)
    journal = Journal(node)

    def errors(phrase):
        """The stand-in prints LNet's debug log too, but at a lower level."""
        lines = node.guest.sh("dmesg --level err --notime").splitlines()
        return [line for line in lines if "ko2iblnd" in line and phrase in line]

    def refuse():
        peer.refusal(peer.hello(max_size=5555))

    node.guest.sh("dmesg --clear")
    flood, start = 3 * BURST, time.monotonic()
    for _ in range(flood):
        refuse()
    link = peer.dial()
    link.send(Type.NOOP, cksum=1)
    link.wait_closed()
    assert [each["cause"] for each in journal.take()] == ["refused"] * flood + ["protocol_error"]
    assert len(errors("bad checksum")) == 1
    assert BURST <= len(errors("size 5555")) <= BURST + (time.monotonic() - start) / PERIOD < flood

    time.sleep(PERIOD)
    refuse()
    wait_for(journal.take, "the last refusal")
    lines = errors("size 5555")
    hidden = sum(map(int, re.findall(r"\((\d+) similar not shown\)", "".join(lines))))
    assert len(lines) + hidden == flood + 1
