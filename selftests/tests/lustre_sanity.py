# SPDX-License-Identifier: GPL-2.0
"""Lustre's sanity-lnet.sh on each driver in turn: `make sanity-lnet`."""

import os
import re
from collections import Counter

from bed import CACHE, Skip, test
from lustre import Node

HOURS = 3600
SILENCE = 1800
MEMORY = 3072  # A router's default buffers take more than 1 GiB.
START = re.compile(r"^== sanity-lnet test (\w+):")
VERDICT = re.compile(r"^(PASS|FAIL|SKIP) (\w+) \(")


def transcript(guest, driver):
    return CACHE / "logs" / f"sanity-lnet-{guest.lustre.name}-{driver}.log"


def verdicts(text):
    """Map each test that began to its verdict; one that never ended has failed."""
    found = {}
    for line in text.splitlines():
        if began := START.match(line):
            found.setdefault(began[1], "FAIL")
        elif ended := VERDICT.match(line):
            found[ended[2]] = ended[1]
    return found


def run_suite(bed, driver):
    guest = bed[0]
    node = Node(guest, driver)
    tree = guest.lustre
    # The suite prefers a module in its tree to modprobe. This hides them in the guest alone.
    guest.sh(f"rm -f {tree}/libcfs/libcfs/*.ko {tree}/lnet/*/*.ko {tree}/lnet/klnds/*/*.ko")
    guest.write("/etc/modprobe.d/lustre.conf", "options lnet networks=o2ib(eth0)\n")
    guest.env |= {"NETTYPE": "o2ib", "ONLY": os.environ.get("ONLY", ""), "RUNAS_ID": "65534"}
    guest.env["FAIL_ON_ERROR"] = "false"
    guest.env |= {tool.upper(): guest.sh(f"which {tool}") for tool in ("lnetctl", "lctl", "lst")}
    # It also puts libtool's slow wrappers first on its path.
    guest.sh(f"cd {tree}/lustre/utils && ln -sf .libs/lctl .libs/lfs .")

    job = guest.spawn(f"cd {tree}/lustre/tests && bash sanity-lnet.sh 2>&1; echo; echo the end")
    job.close_stdin()
    with transcript(guest, driver).open("w", buffering=1) as log:
        while (line := job.readline(SILENCE)) != "the end":
            print(line, file=log)
            if VERDICT.match(line):
                bed.note(f"{driver}: {line}")
    guest.sh("modprobe ko2iblnd")
    node.prove_driver()

    text = transcript(guest, driver).read_text()
    assert "test complete, duration" in text, f"the suite ended early: {transcript(guest, driver)}"
    return verdicts(text)


def summary(driver, results):
    count = Counter(results.values())
    failed = " ".join(name for name, verdict in results.items() if verdict == "FAIL")
    totals = f"{count['PASS']} passed, {count['FAIL']} failed, {count['SKIP']} skipped"
    return f"{driver} driver: {totals}" + (f" (failed: {failed})" if failed else "")


@test(lustre=True, on_request=True, spoils=True, memory=MEMORY, timeout=4 * HOURS)
def c_driver(bed):
    """The yardstick. Tests that fail here say nothing about our driver."""
    results = run_suite(bed, "c")
    bed.note(summary("C", results))
    assert "PASS" in results.values()


@test(lustre=True, on_request=True, spoils=True, memory=MEMORY, timeout=4 * HOURS)
def rust_driver(bed):
    """Every test that passed in the last run with the C driver passes with ours."""
    if not transcript(bed[0], "c").exists():
        raise Skip("needs the result of lustre_sanity.c_driver")
    theirs = verdicts(transcript(bed[0], "c").read_text())
    ours = run_suite(bed, "rust")
    bed.note(summary("C", theirs))
    bed.note(summary("Rust", ours))
    bed.note(f"transcript: {transcript(bed[0], 'rust')}")
    lost = [name for name, was in theirs.items() if was == "PASS" and ours.get(name) != "PASS"]
    assert not lost, f"passed with the C driver only: {' '.join(lost)}"
