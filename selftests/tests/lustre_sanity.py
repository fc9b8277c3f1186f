# SPDX-License-Identifier: GPL-2.0
"""Lustre's sanity-lnet.sh on each driver in turn: `make sanity-lnet`."""

import os
import re

from bed import TRIO, test
from bed.util import number
from lustre import suites

SUITE = "sanity-lnet"
HOURS = 3600
MEMORY = 3072  # A router's default buffers take more than 1 GiB.
WANTS_NODES = re.compile(r"SKIP: sanity-lnet test_(\w+) Need at least (\d) remote node")


def run_suite(bed, driver):
    """Run it on one node, then with remote nodes for the tests that ask: they slow every test."""
    suites.need_control(bed, SUITE, driver)
    nodes = bed.each(lambda guest: suites.prepare(guest, driver))
    with suites.transcript(bed[0], SUITE, driver).open("w", buffering=1) as log:
        text = suites.run(bed, SUITE, log, ONLY=os.environ.get("ONLY", ""))
        suites.allow_logins(bed)
        wanting = WANTS_NODES.findall(text)
        for count in range(1, min(len(nodes), number("NODES", len(nodes)))):
            if only := " ".join(name for name, wanted in wanting if int(wanted) == count):
                remote = " ".join(guest.name for guest in bed.guests[1 : count + 1])
                suites.run(bed, SUITE, log, ONLY=only, RCLIENTS=remote, PDSH=suites.REMOTE_SHELL)
    for node in nodes:
        node.guest.sh("modprobe ko2iblnd")
        node.prove_driver()
    suites.judge(bed, SUITE, driver)


@test(lustre=True, topology=TRIO, on_request=True, spoils=True, memory=MEMORY, timeout=4 * HOURS)
def c_driver(bed):
    """The yardstick. Tests that fail here say nothing about our driver."""
    run_suite(bed, "c")


@test(lustre=True, topology=TRIO, on_request=True, spoils=True, memory=MEMORY, timeout=4 * HOURS)
def rust_driver(bed):
    """Every test that passed in the last run with the C driver passes with ours."""
    run_suite(bed, "rust")
