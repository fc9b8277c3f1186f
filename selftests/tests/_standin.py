# SPDX-License-Identifier: GPL-2.0
"""What the standin_* tests share."""

from contextlib import contextmanager, suppress

from bed import test, wait_for
from standin import MIB

# Guests for races and CPU partitions. One definition, so that one boot serves them all.
SMP = {"cpus": 2}
TRACING = "/sys/kernel/tracing"


def on_both_fabrics(function):
    """Declare a test on soft-RoCE, and again on soft-iWARP."""
    return test()(test(fabric="siw", suffix="siw")(function))


def fault_test(*, always_both=False, **options):
    """Declare a test that takes module parameters: the usual kind of receive queue, then the other.

    The second case runs on request, unless the test is about receive queues.
    """
    usual, other = {"srq": {"use_srq": 1}}, {"rq": {"use_srq": 0}}
    if options.get("fabric") == "siw":
        usual, other = other, usual
    first = test(cases=usual, **options)
    second = test(cases=other, **{"on_request": not always_both, **options})
    return lambda function: second(first(function))


def refusal(function, *arguments, **keywords):
    """Return the errno with which a call fails."""
    try:
        result = function(*arguments, **keywords)
    except OSError as error:
        return error.errno
    raise AssertionError(f"not refused: {result}")


def exchange(a, b):
    """Move verified small and bulk data each way."""
    for node, peer in (a, b), (b, a):
        node.reach(peer.nid)
        node.put(peer.nid, 20_000).check()
        node.get(peer.nid, 20_000).check()


def load(a, b, size=MIB // 8, depth=4):
    """Start endless mixed traffic each way, and return once it flows."""
    jobs = [
        node.send(peer.nid, "mix", size, depth=depth, seconds=3600, patience=3, seed=seed)
        for seed, (node, peer) in enumerate(((a, b), (b, a)))
    ]
    return flowing(jobs)


def flowing(jobs):
    """Wait until every job moves again."""
    return [job.progress(8) for job in jobs]


def stop(jobs):
    """End traffic that may have met failures, but never wrong data."""
    reports = [job.stop() for job in jobs]
    assert not any(report.corrupt for report in reports)
    return reports


def counter(node, name):
    """Return one of the counters of the node's only interface."""
    (interface,) = node.state("interfaces")["interfaces"]
    return interface[name]


def causes(node):
    """Return why each of the node's connections has ended."""
    history = node.state("history")["history"] or ()
    return [each["cause"] for each in history for _ in range(each["count"])]


def wait_connections(node, count, nid=None):
    wait_for(lambda: len(node.connections(nid)) == count, f"{count} connections on {node}")


def wait_closed(*nodes):
    """Wait until the nodes have let go of every queue pair."""
    for node in nodes:
        wait_for(lambda n=node: not n.resources()["queue_pairs"], f"no queue pair on {node}")


def reset(a, b):
    """Make two nodes strangers again."""
    for node in a, b:
        with suppress(FileNotFoundError):
            node.del_peer()
    wait_closed(a, b)


@contextmanager
def counting_calls(node, *functions):
    """Yield a dictionary that afterwards says how often each kernel function was called."""
    guest, calls = node.guest, {}
    guest.write(f"{TRACING}/kprobe_events", "".join(f"p:calls/{x} {x}\n" for x in functions))
    guest.write(f"{TRACING}/events/calls/enable", "1")
    yield calls
    guest.write(f"{TRACING}/events/calls/enable", "0")
    for name, hits, _ in map(str.split, guest.read(f"{TRACING}/kprobe_profile").splitlines()):
        calls[name] = int(hits)
    guest.write(f"{TRACING}/kprobe_events", "")
