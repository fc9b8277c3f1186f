# SPDX-License-Identifier: GPL-2.0
"""The extensions over real LNet: between two of our nodes, and offered to the C driver."""

from bed import RAILS, parallel, test
from lustre import filesystem, start, verify
from lustre.exerciser import Exerciser
from lustre.network import silenced

KIB = 1 << 10
MIB = 1 << 20
EVERYTHING = {"rust": "features=511"}


@test(lustre=True, cases={"c": "c", "rust": "rust"})
# The C driver cannot start on soft-iWARP.
@test(lustre=True, cases={"rust": "rust"}, kernel="plain", fabric="siw", suffix="siw")
def everything_offered(bed, other):
    """Whoever dials, two of ours pull, and the C driver is sent nothing new."""
    a, b = start(bed, ("rust", other), EVERYTHING)
    for dialler, listener in (a, b), (b, a):
        dialler.ping(listener.nid)
        verify(b, a, (16 * KIB, MIB))
        (peer,) = (each for each in a.state("peers")["peers"] if each["nid"] == b.nid)
        assert ("pull" in peer["features"]) == (other == "rust") == bool(peer["features"])
        a.disconnect(b)
    (interface,) = a.state("interfaces")["interfaces"]
    assert bool(interface["pulls_sent"]) == (other == "rust")


@test(lustre=True, kernel="plain", cases={"default": "", "pull": EVERYTHING})
def file_system(bed, options):
    """Files read back the same, and small direct I/O goes in eager messages."""
    nodes = start(bed, ("rust", "rust"), options)
    filesystem.read_back(*nodes)
    assert all(node.state("interfaces")["interfaces"][0]["eager_sent"] >= 8 for node in nodes)


@test(lustre=True, kernel="plain", topology=RAILS, cases={"10s": 10, "1s": 1})
def dead_rail(bed, limit):
    """Where the adapter would try for ever, echo_timeout lets the other rail take over."""
    a, b = nodes = start(bed, ("rust", "rust"), f"retry_count=7 echo_timeout={limit}")
    parallel(lambda node: node.add_net("o2ib1", 1), nodes)
    sender, receiver = parallel(Exerciser, nodes)
    a.lnetctl(f"discover {b.nid}")
    assert sender.run(b.nid, "put", KIB, 8).good == 8
    assert a.conn_list("o2ib") and a.conn_list("o2ib1")

    with silenced(a.guest, 1), silenced(b.guest, 1):
        report = sender.run(b.nid, "put", (KIB, 128 * KIB), 12, depth=12)
    bed.note(f"the slowest PUT took {report.slowest_ms} ms")
    receiver.check()
    assert (report.good, report.slowest_ms < 1000 * (limit + 3)) == (12, True)
    assert "echo_timeout" in [each["cause"] for each in a.state("history")["history"]]
