# SPDX-License-Identifier: GPL-2.0
"""The drill: among 200 busy peers one falls ill, and one command must name it within 15 s."""

import re
import time
from contextlib import contextmanager

import monitoring
from bed import TRIO, test, wait_for
from lustre.network import Shaper
from standin import attach
from strict import Adapter

CROWD = 200
LIMIT = 15
PAUSE = 0.5
"""Seconds between two looks at the peers."""
LOOK = 0.25
"""What a look counts for at most. It takes longer only if the host is busy."""
COUNTING = "Ko2iblndConnectionsFailing|Ko2iblndFrequentBreaks"
"""Alerts that depend on how many connections the faults so far have happened to end."""


@contextmanager
def starved(node):
    node.policy("hold")
    yield
    node.policy("delay", seconds=0.02)
    node.release()


@contextmanager
def small_mtu(node):
    node.guest.sh("ip link set eth0 mtu 1500")
    yield
    node.guest.sh("ip link set eth0 mtu 9000")


@contextmanager
def frozen(node):
    """Its adapter goes on acknowledging, but it sends nothing and accepts no connection."""
    adapter = Adapter(node.guest)
    with adapter.stuck("create_qp"), adapter.stalled():
        yield


def faults(patient, netem):
    """Map each fault to the way to inflict it, and to the alert that it must raise."""
    return {
        "slow": (netem("delay 100ms"), "Ko2iblndPathDegraded"),
        "lossy": (netem("loss 20%"), "Ko2iblndPathDegraded"),
        "starved": (starved(patient), "Ko2iblndPeerStalled"),
        "mtu": (small_mtu(patient), "Ko2iblndPeerMtu"),
        "frozen": (frozen(patient), "Ko2iblndPeerDown"),
        "dead": (netem("loss 100%"), "Ko2iblndPeerDown"),
    }


def gather(node, crowd):
    """Give the crowd's guest many NIDs, and keep a message in flight to each."""
    addresses = [f"10.0.{1 + n // 100}.{1 + n % 100}" for n in range(CROWD)]
    lines = "".join(f"address add {each}/16 dev eth0\n" for each in addresses)
    crowd.guest.run("ip -batch -", stdin=lines)
    nids = [crowd.up(address=each).nid for each in addresses]
    # That paces the load, so that two emulated CPUs can carry it.
    crowd.policy("delay", seconds=1)
    return [node.send(nid, "put", 2000, seconds=3600) for nid in nids]


def watch(tool, wanted, limit=LIMIT):
    """Wait until the list of sick peers and the metrics both name just the `wanted` faults.

    Return those metrics. Time that a busy host takes from the guest does not count.
    """
    spent = 0
    while True:
        began = time.monotonic()
        if (found := tool.sick()) == wanted:
            scrape = tool.scrape()
            found = dict(re.findall(r'peer="([^"]+)",fault="(\w+)"', " ".join(scrape)))
            if found == wanted:
                return scrape
        spent += min(time.monotonic() - began, LOOK) + PAUSE
        assert spent < limit, (wanted, found, tool.run("peers -n 5").out)
        time.sleep(PAUSE)


@test(topology=TRIO, adapter="mlx5", spoils=True, timeout=900)
def drill(bed):
    node, crowd, patient = (attach(bed, guest) for guest in bed)
    node.load(use_privileged_port=0, resume_timeout=-1).up()
    crowd.load(use_srq=0, resume_timeout=-1)
    netem = Shaper(patient.guest)
    patient.load().up()
    patient.policy("delay", seconds=0.02)
    tool = monitoring.Tool(node.guest)
    # An emulated guest on a busy host can itself be 25 ms late.
    node.guest.env["O2IBCTL_SLOW"] = "60ms"
    load = gather(node, crowd)
    wait_for(lambda: len(node.connections()) == CROWD, "the crowd to connect", 200, 1)

    def visit(resume_timeout, operation="mix"):
        """Start afresh with the patient, under more load than it has credits for."""
        patient.tune(resume_timeout=resume_timeout)
        node.reach(patient.nid)
        node.del_peer(patient.nid)
        options = {"depth": 12, "greedy": True, "seconds": 3600, "patience": 20}
        return node.send(patient.nid, operation, 16384, **options).progress(20)

    job = visit(-1)
    # The rush of connecting must pass first, and so must any stall of the host.
    healthy = [watch(tool, {}, 60) for _ in range(8)]
    assert tool.json("status")["peers"] == {"connected": CROWD + 1}
    monitoring.require_alerts(healthy)

    for resume_timeout, mode in (-1, "resuming"), (0, "plain"):
        for kind, (illness, alert) in faults(patient, netem).items():
            job.poll(stop=True)
            # A large GET that is held waits for its answer, which makes the peer "busy".
            job = visit(resume_timeout, "put" if kind == "starved" else "mix")
            (peer,) = tool.json(f"why {patient.nid}")["peers"]
            assert ("resume" in peer["features"]) == bool(resume_timeout)
            with illness:
                began = time.monotonic()
                scrapes = [*healthy, watch(tool, {patient.nid: kind})]
                took = time.monotonic() - began
                story = tool.run("status").out + tool.run(f"why {patient.nid}").out
                story += tool.run("peers -n 3").out
            bed.note(f"{kind}, {mode}: named after {took:.1f} s")
            (bed.logs / f"drill-{kind}-{mode}.txt").write_text(story)
            monitoring.require_alerts(scrapes, (alert, patient.nid), ignore=COUNTING)

    visit(0)
    bed.note(f"{monitoring.require_dashboard(scrapes)} queries of the dashboard")
    assert all(each.poll().ok > 20 and not each.poll().failed for each in load)
