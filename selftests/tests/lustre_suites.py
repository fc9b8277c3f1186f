# SPDX-License-Identifier: GPL-2.0
"""Lustre's sanity.sh and recovery-small.sh on each driver in turn: `make lustre-suites`."""

import os

from bed import Skip, test
from lustre import filesystem, suites

HOURS = 3600
CASES = {
    f"{suite}-{driver}": (suite, driver)
    for suite in ("sanity", "recovery-small")
    for driver in ("c", "rust")
}
# The tests that move data, and those that lose messages or connections. The in-memory back end
# forgets everything when it is unmounted, which rules out those that restart a server.
CHOSEN = {
    "sanity": "0a 1 2 4 17a 24a 27a 34a 34h 36f 39a 43A 44a 56a 74a 77a 77b 77c 77d "
    "77g 101b 102a 102ha 118a 119a 119b 119c 120a 123aa 127a 150a 155a 155e 215 217 224a 224b "
    "231a 248b 271a 398a",
    "recovery-small": "1 4 5 6 8 9 10b 11 12 13 14 15 16 17a 18a 19a 20a 21a 22 24a 115a 115b "
    "115c 115d 115e 115f 115g",
}


@test(lustre=True, cases=CASES, on_request=True, spoils=True, memory=3072, timeout=24 * HOURS)
def suite(bed, case):
    """With a client and a server, every test that passed with the C driver passes with ours."""
    name, driver = case
    client, server = bed
    if not filesystem.can_serve(server):
        raise Skip("needs a Lustre tree built with its servers and the wbcfs back end")
    suites.need_control(bed, name, driver)
    nodes = bed.each(lambda guest: suites.prepare(guest, driver))
    for guest in bed:
        guest.env |= {
            "FSTYPE": "wbcfs",
            "PDSH": suites.REMOTE_SHELL,
            "MGSNID": f"{server.ip}@o2ib",
            "LOAD_MODULES_REMOTE": "true",
            **{f"{facet}_HOST": server.name for facet in ("mgs", "mds", "ost")},
        }
        # The tests dump stacks on purpose. A crash still ends the run.
        guest.allow("Call Trace:")
        # A test's title may name the crash that it guards against.
        guest.allow("DEBUG MARKER: == ")
    server.sh("modprobe -a osd_wbcfs mgs mdt lod mdd osp ofd lustre", timeout=300)
    client.sh("modprobe lustre", timeout=300)
    for node in nodes:
        node.prove_driver()
    suites.allow_logins(bed)
    only = os.environ.get("ONLY") or CHOSEN[name]
    with suites.transcript(client, name, driver).open("w", buffering=1) as log:
        suites.run(bed, name, log, ONLY="" if only == "all" else only, DO_CLEANUP="false")
    suites.judge(bed, name, driver)
