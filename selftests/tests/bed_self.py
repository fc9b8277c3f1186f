# SPDX-License-Identifier: GPL-2.0
"""The test bed itself: what the other tests take for granted."""

import time

from bed import BOND, NO_GUESTS, RAILS, ROUTER, Timeout, reports, test, wait_for
from bed.util import time_limit, untimed


def reaches(guest, address):
    return guest.run(f"ping -c1 -W1 -M do -s 8972 {address}", check=False).ok


@test()
def commands(bed):
    """A command's input, output and status are carried whole, and a job can be killed."""
    a, _ = bed
    result = a.run("cat; echo oh >&2; exit 3", stdin="x" * 300_000, check=False)
    assert (result.status, len(result.out), result.err) == (3, 300_000, "oh\n")
    job = a.spawn("cat")
    job.send("one\n")
    assert job.readline() == "one"
    try:
        job.wait(0.1)
    except Timeout:
        job.kill()
    assert job.wait(check=False).status == 137
    clock = "/sys/devices/system/clocksource/clocksource0/current_clocksource"
    wait_for(lambda: a.read(clock).strip() in {"tsc", "kvm-clock"}, "a cheap clocksource")


@test()
def kernel_reports_are_noticed(bed):
    """A warning on the console counts as a kernel report."""
    a, _ = bed
    a.write("/dev/kmsg", "WARNING: made up by this test\n")
    a.wait_log("made up")
    assert len(a.reports()) == 1
    a.allow("made up by this test")


@test(topology=NO_GUESTS)
def builds_are_not_timed(_bed):
    """A time limit stands still during a build, also a nested one, and then runs out as usual."""
    reached = []
    try:
        with time_limit(1):
            with untimed():
                with untimed():
                    reached.append("inner")
                time.sleep(1.5)
                reached.append("outer")
            time.sleep(30)
    except Timeout:
        reached.append("timeout")
    assert reached == ["inner", "outer", "timeout"]


@test(topology=NO_GUESTS)
def only_lustres_locking_is_excused(_bed):
    """A report of lockdep's counts unless Lustre is in it, and our driver is not."""
    head = "WARNING: possible circular locking dependency detected"
    lnet, theirs = " lnet_notify+0x8a/0x200 [lnet]", " kiblnd_shutdown+0x9/0xe9 [ko2iblnd]"
    ours, core = " _RNvCs1_8ko2iblnd4stop+0x1/0x2 [ko2iblnd]", " rdma_destroy_id+0x16/0x30"
    for frames, found in (
        ((lnet, core), []),
        ((theirs,), []),
        ((lnet, ours), [head]),
        ((core,), [head]),
    ):
        log = "\n".join((head, "Call Trace:", " <TASK>", *frames, " </TASK>"))
        assert reports.first_lines(log, ()) == found
        assert reports.first_lines(f"{log}\nBUG: KASAN", ()) == [*found, "BUG: KASAN"]

    head = "BUG: sleeping function called from invalid context at kernel/locking/mutex.c:586"
    known = "Call Trace:\n LNetPeerDiscovered+0x1/0x6\n ptlrpc_connect_import_locked+0x9/0x29"
    known, other = (f"{head}\n{body}\n </TASK>\n" for body in (known, f"Call Trace:\n{lnet}"))
    for log, found in (known, []), (other, [head]), (known + other, [head]):
        assert reports.first_lines(log, ()) == found


@test(topology=RAILS)
def carrier(bed):
    """Unplugging a link cuts that link alone, and plugging it in restores it."""
    a, b = bed
    assert a.sh("rdma link").count("state ACTIVE") == 2
    a.carrier(1, up=False)
    wait_for(lambda: a.read("/sys/class/net/eth1/carrier") == "0\n", "the carrier to drop")
    assert not reaches(b, a.address(1))
    wait_for(lambda: reaches(b, a.ip), "the first rail")
    a.carrier(1, up=True)
    wait_for(lambda: reaches(b, a.address(1)), "the second rail")


@test(topology=BOND, kernel="plain", on_request=True, suffix="switch")
@test(topology=ROUTER, kernel="plain", fabric="siw", on_request=True, suffix="cable")
def reboot(bed):
    """A guest comes back without its files, and with its links."""
    a, b = bed[0], bed[1]
    for guest in (a, b):
        guest.write("/left-behind", "")
        guest.reboot()
        assert not guest.run("test -e /left-behind", check=False).ok
        wait_for(lambda: reaches(a, b.ip), "the link")
