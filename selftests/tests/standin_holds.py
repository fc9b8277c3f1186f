# SPDX-License-Identifier: GPL-2.0
"""Holds that end without a resumption: when, and what then becomes of their messages."""

import re
import time
from contextlib import contextmanager, suppress

from bed import test, wait_for
from lustre.network import Shaper
from standin import start

from ._resume import BULK, KEEP, PATIENT, endless, held_peers, served, wait_count, wait_held
from ._standin import counter, exchange, fault_test, reset, wait_closed

PROMPT = 10
"""Seconds in which something must end that waits for no hold."""


@contextmanager
def broken(a, b, link):
    """Break the connection from `a`, whose `link` is silent meanwhile.

    Yield its jobs: a PUT and a GET that have arrived, and a small PUT, a PUT and a GET that have
    not. Afterwards `b` answers, which must change no page that LNet has back.
    """
    b.policy("hold", count=2)
    jobs = [a.send(b.nid, op, BULK, local=KEEP, patience=50) for op in ("put", "get")]
    b.wait_parked(2)
    with link("loss 100%"):
        jobs.append(a.send(b.nid, "put", 10, ack=False))
        jobs += (a.send(b.nid, op, BULK, local=KEEP, patience=50) for op in ("put", "get"))
        a.cut(b.nid)
        yield jobs
    b.release()
    reset(a, b)
    assert a.kept(free=True)[1] == 0


def failures(jobs):
    reports = [job.wait() for job in jobs]
    assert all(report.failed == 1 for report in reports)
    return [report.errors for report in reports]


def held_for(node, since):
    """Wait for the log to say that a hold has ended, and return its seconds and its reason."""
    line = node.guest.wait_log("gave up resuming", since=since)
    seconds, reason = re.search(r"after ([\d.]+) s: (.*)", line).groups()
    return float(seconds), reason.strip()


@test()
def hold_expires(bed):
    """Only when its hold ends is a peer down, and its messages fail as with the feature off."""
    link = Shaper(bed[0])
    a, b = start(bed, resume_timeout=0)
    b.tune(**PATIENT)
    a.reach(b.nid)
    with broken(a, b, link) as jobs:
        unheld = failures(jobs)
        wait_for(lambda: a.counters().peer_downs == 1, "the peer to be reported down")

    a.tune(resume_timeout=2)
    a.reach(b.nid)
    mark = a.guest.mark()
    with broken(a, b, link) as jobs:
        # What is read before a peer is seen to be held was read during its hold.
        while True:
            downs, done = a.counters().peer_downs, any(job.poll().done for job in jobs)
            if held_peers(a):
                assert (downs, done) == (1, False)
            elif done:
                break
            time.sleep(0.1)
        assert failures(jobs) == unheld
        wait_for(lambda: a.counters().peer_downs == 2, "the peer to be reported down")
        seconds, reason = held_for(a, mark)
        bed.note(f"held for {seconds} s")
        assert 2 <= seconds < 5 and reason == "its time is up"
    assert (counter(a, "holds_expired"), counter(a, "breaks_resumed")) == (1, 0)
    exchange(a, b)


@test()
def deadlines_stand(bed):
    """A message fails at its own deadline, during a hold or after any number of resumptions."""
    link = Shaper(bed[0])
    a, b = start(bed, **PATIENT)

    def overdue():
        """Start a GET that nobody answers, which alone has a deadline in 3 s."""
        a.reach(b.nid)
        b.policy("hold", count=1)
        a.tune(timeout=3)
        job = a.send(b.nid, "get", BULK, patience=50)
        b.wait_parked(1)
        a.tune(timeout=50)
        return job

    def check(job):
        report = job.wait()
        bed.note(f"failed after {report.seconds:.2f} s")
        assert report.failed and 2.9 < report.seconds < 3 + PROMPT

    job = overdue()
    with link("loss 100%"):
        a.cut(b.nid)
        check(job)
    assert counter(a, "holds_expired") == 1
    b.release()
    reset(a, b)

    # If resuming renewed the deadline, it would never come.
    job = overdue()
    began = time.monotonic()
    while not job.poll(0.5).done and time.monotonic() < began + 3 + PROMPT:
        with suppress(FileNotFoundError):
            a.cut(b.nid)
    check(job)
    assert counter(a, "breaks_resumed")
    b.release()


@test()
def multi_rail(bed):
    """A peer that LNet can reach another way is held for under a second."""
    link = Shaper(bed[0])
    a, b = start(bed, standin_peer_nis=2, **PATIENT)

    def in_flight():
        with broken(a, b, link) as jobs:
            failures(jobs)

    def sent_during_the_hold():
        with link("loss 100%"):
            expired = counter(a, "holds_expired")
            a.cut(b.nid)
            job = a.send(b.nid, "put", 10)
            wait_count(a, "holds_expired", expired + 1)
        job.wait()
        reset(a, b)

    def seconds(scene):
        a.reach(b.nid)
        mark = a.guest.mark()
        scene()
        held, _ = held_for(a, mark)
        bed.note(f"held for {held} s")
        assert 0.8 < held < PROMPT
        return held

    # A busy host can only add to the time.
    assert any(seconds(in_flight) < 1 for _ in range(8))
    seconds(sent_during_the_hold)


@test()
def credits_for_healthy_peers(bed):
    """While another peer answers, holds keep at most half of LNet's credits."""
    a, b = start(bed, credits=32, **PATIENT)
    addresses = [f"10.0.1.{index}" for index in range(1, 5)]
    for address in addresses:
        b.guest.sh(f"ip address add {address}/16 dev eth0")
    dead = [b.up(address=address).nid for address in addresses]
    for nid in b.nid, *dead:
        a.reach(nid)

    def neighbours(change):
        a.guest.sh("; ".join(f"ip neighbour {change.format(each)} dev eth0" for each in addresses))

    # Each dead peer takes a quarter of the credits.
    healthy = endless(a, b, "put", 10, depth=1).progress()
    neighbours("replace {} lladdr 02:00:00:00:99:99 nud permanent")
    bed.defer(lambda: neighbours("delete {}"))
    jobs = [a.send(nid, "put", 10, count=8, depth=8, ack=False) for nid in dead]
    for nid in dead:
        # On a busy host the adapter may have given the connection up already.
        with suppress(FileNotFoundError):
            a.cut(nid)
    wait_count(a, "holds_expired", 2)
    a.guest.wait_log("gave up resuming .* other peers need")
    healthy.progress(8).stop().check()
    wait_for(lambda: sum(job.poll().failed for job in jobs) == 16, "two peers' messages to fail")
    bed.note(f"credits came back after {max(job.poll().seconds for job in jobs):.1f} s")
    assert len(held_peers(a)) == 2
    a.disconnect()
    assert all(job.wait().failed == 8 for job in jobs)


@test()
def restarted_peer(bed):
    """A peer whose net has restarted gets nothing of the old session, whoever dials first."""
    links = [Shaper(guest) for guest in bed]
    a, b = start(bed, **PATIENT)
    for initiator, other in (a, b), (b, a):
        for dials_first in False, True:
            initiator.reach(other.nid)
            with links[0]("loss 100%"), links[1]("loss 100%"):
                jobs = [a.send(b.nid, op, size) for op, size in (("put", 10), ("get", BULK))]
                a.cut(b.nid)
                wait_held(a, b.nid)
                b.down()
                b.up()
                before = served(b)
            if dials_first:
                b.put(a.nid, BULK).check()
            assert all(job.wait(PROMPT).failed for job in jobs)
            a.put(b.nid, BULK).check()
            assert served(b) == before + 1
            reset(a, b)
    assert (counter(a, "holds_expired"), counter(a, "breaks_resumed")) == (4, 0)


@fault_test()
def nothing_waits(bed, queues):
    """Disconnecting, deleting a peer or a net, unloading and removing the adapter end a hold."""
    link = Shaper(bed[0])
    a, b = start(bed, **queues, **PATIENT)

    def restart():
        a.down()
        assert not any(a.resources().values())
        a.up()

    def reload():
        a.unload()
        a.load(**queues, **PATIENT).up()

    def remove():
        a.guest.delete_rdma()
        assert not a.resources()["queue_pairs"]
        a.guest.add_rdma()

    def end_hold(action, initiator, other):
        initiator.reach(other.nid)
        # LNet has two of the peer's requests: one is answered during the hold, one after it.
        a.policy("hold", count=2)
        theirs = [b.send(a.nid, op, BULK) for op in ("put", "get")]
        a.wait_parked(2)
        with broken(a, b, link) as jobs:
            wait_held(a, b.nid)
            a.release(1)
            began = time.monotonic()
            action()
            if action is not reload:
                failures(jobs)
            assert time.monotonic() - began < PROMPT
            assert not held_peers(a)
            a.release()
            wait_closed(a)
            assert not a.counters().owed
        failures(theirs)

    for action in a.disconnect, a.del_peer, restart, reload, remove:
        end_hold(action, a, b)
    for action in a.disconnect, restart:
        end_hold(action, b, a)
    exchange(a, b)
