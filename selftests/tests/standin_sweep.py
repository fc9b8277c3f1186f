# SPDX-License-Identifier: GPL-2.0
"""Each allocation and verbs call fails in turn, and nothing is left behind."""

import time
from contextlib import suppress
from functools import partial
from random import SystemRandom

from bed import parallel, wait_for
from bed.util import number
from standin import Shape, start

from ._standin import exchange, fault_test, reset

KMEMLEAK = "/sys/kernel/debug/kmemleak"
KMEMLEAK_MIN_AGE = 5
NEVER = 1_000_000
STEP = 5
ENDS = 40
"""Between the first and the last so many calls there is only the filling of a shared queue."""


def sweep(node, action, recover, share):
    """Fail in turn the first call that `action` makes on `node`, and a slice of the others."""

    def calls_left(nth):
        node.tune(fail_nth=nth)
        action()
        left = int(node.parameter("fail_nth"))
        node.tune(fail_nth=0)
        recover()
        return left

    calls = NEVER - calls_left(NEVER)
    points = range(1, calls + 1)
    if node.parameter("use_srq") != "0":
        points = sorted({*points[:ENDS], *points[-ENDS:]})
    failed = sum(not calls_left(nth) for nth in sorted({1, *points[share]}))
    assert failed
    return f"{failed} of {calls}"


def leaks(node):
    """Return what kmemleak finds. It reports an object at its second scan."""
    for _ in range(2):
        node.guest.write(KMEMLEAK, "scan")
    return node.guest.read(KMEMLEAK)


def sweep_startup(node, share):
    def try_up():
        with suppress(OSError):
            node.up()

    return sweep(node, try_up, node.finish, share)


def sweep_traffic(a, b, victim, share):
    def settle():
        wait_for(lambda: not a.counters().owed and not b.counters().owed, "messages to end")

    def send(op, size, **options):
        assert not a.run(b.nid, op, size, patience=0.1, **options).corrupt
        settle()

    def reconnect():
        reset(a, b)
        a.reach(b.nid)

    reset(a, b)
    points = {"connect": sweep(victim, lambda: send("put", 10), lambda: reset(a, b), share)}
    holes = Shape(fragment=3000, holes=True)
    for name, op, size, options in (
        ("small PUT", "put", 2000, {}),
        ("PUT", "put", 20_000, {}),
        ("GET", "get", 20_000, {}),
        ("GET with holes", "get", 9000, {"local": holes, "remote": holes}),
    ):
        reconnect()
        points[name] = sweep(victim, partial(send, op, size, **options), reconnect, share)
    return points


def sweep_all(bed, parameters, share):
    a, b = start(bed, up=False, timeout=3, **parameters)
    bed.note(f"start-up: {sweep_startup(a, share)}")
    a.up()
    b.up()
    for victim, role in (a, "initiator"), (b, "target"):
        bed.note(f"{role}: {sweep_traffic(a, b, victim, share)}")
    exchange(a, b)
    for node in a, b:
        node.finish()
    return a, b


@fault_test(timeout=900)
def some_calls_fail(bed, parameters):
    """Every fifth call fails in turn. Which fifth changes from run to run, unless SEED= says."""
    seed = number("SEED", SystemRandom().randrange(STEP), least=0)
    bed.note(f"SEED={seed}")
    sweep_all(bed, parameters, slice(seed % STEP, None, STEP))


@fault_test(timeout=3600, cmdline="kmemleak=on", on_request=True)
def every_call_fails(bed, parameters):
    """Every call fails in turn, and kmemleak finds nothing afterwards."""
    a, b = sweep_all(bed, parameters, slice(None))
    if a.guest.debug:
        time.sleep(KMEMLEAK_MIN_AGE)
        assert parallel(leaks, (a, b)) == ["", ""]
    else:
        bed.note("this kernel has no kmemleak")
