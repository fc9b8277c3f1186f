# SPDX-License-Identifier: GPL-2.0
"""Lustre's sanity-lnet.sh on each driver in turn: `make sanity-lnet`."""

import os
import re
import shlex
from collections import Counter

from bed import CACHE, TOP, TRIO, Skip, test
from bed.util import number
from lustre import Node

HOURS = 3600
SILENCE = 1800
MEMORY = 3072  # A router's default buffers take more than 1 GiB.
START = re.compile(r"^== sanity-lnet test (\w+):")
VERDICT = re.compile(r"^(PASS|FAIL|SKIP) (\w+) \(")
WANTS_NODES = re.compile(r"SKIP: sanity-lnet test_(\w+) Need at least (\d) remote node")
REMOTE_SHELL = str(TOP / "selftests/lustre/remote-shell")


def transcript(guest, driver):
    return CACHE / "logs" / f"sanity-lnet-{guest.lustre.name}-{driver}.log"


def verdicts(text):
    """Map each test that began to its verdict; one that never ended has failed."""
    found = {}
    for line in text.splitlines():
        if began := START.match(line):
            found[began[1]] = "FAIL"
        elif ended := VERDICT.match(line):
            found[ended[2]] = ended[1]
    return found


def prepare(guest, driver):
    node = Node(guest, driver)
    tree = guest.lustre
    # The suite prefers a module in its tree to modprobe. This hides them in the guest alone.
    guest.sh(f"rm -f {tree}/libcfs/libcfs/*.ko {tree}/lnet/*/*.ko {tree}/lnet/klnds/*/*.ko")
    guest.write("/etc/modprobe.d/lustre.conf", "options lnet networks=o2ib(eth0)\n")
    guest.env |= {"NETTYPE": "o2ib", "RUNAS_ID": "65534", "FAIL_ON_ERROR": "false"}
    guest.env |= {tool.upper(): guest.sh(f"which {tool}") for tool in ("lnetctl", "lctl", "lst")}
    # It also puts libtool's slow wrappers first on its path.
    guest.sh(f"cd {tree}/lustre/utils && ln -sf .libs/lctl .")
    # No udev runs here, and on a remote node that would fail every test's clean-up.
    guest.sh("ln -sf true /usr/bin/udevadm")
    return node


def allow_logins(bed):
    """Let the first guest run commands in the others, with their test environment."""
    key = bed[0].sh("dropbearkey -t ed25519 -f /root/key | grep ^ssh-")
    for guest in bed:
        guest.write("/etc/hosts", "".join(f"{each.ip} {each.name}\n" for each in bed))
        exports = (f"export {name}={shlex.quote(value)}\n" for name, value in guest.env.items())
        guest.write("/root/environment", "".join(exports))
    for guest in bed.guests[1:]:
        guest.sh(f"mkdir -p /root/.ssh && echo '{key}' >/root/.ssh/authorized_keys")
        guest.spawn(
            f"dropbearkey -t ed25519 -f /root/key && dropbear -F -s -r /root/key -p {guest.ip}:22"
        )
        bed[0].sh(f"until {REMOTE_SHELL} {guest.name} true; do sleep 1; done")


def run_script(bed, driver, log, **variables):
    guest = bed[0]
    settings = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
    script = f"cd {guest.lustre}/lustre/tests && {settings} bash sanity-lnet.sh 2>&1"
    job = guest.spawn(f"{script}; echo; echo the end")
    job.close_stdin()
    lines = []
    while (line := job.readline(SILENCE)) != "the end":
        print(line, file=log)
        lines.append(line)
        if VERDICT.match(line):
            bed.note(f"{driver}: {line}")
    text = "\n".join(lines)
    assert "test complete, duration" in text, f"the suite ended early: {log.name}"
    return text


def run_suite(bed, driver):
    """Run it on one node, then with remote nodes for the tests that ask: they slow every test."""
    nodes = bed.each(lambda guest: prepare(guest, driver))
    with transcript(bed[0], driver).open("w", buffering=1) as log:
        text = run_script(bed, driver, log, ONLY=os.environ.get("ONLY", ""))
        allow_logins(bed)
        wanting = WANTS_NODES.findall(text)
        for count in range(1, min(len(nodes), number("NODES", len(nodes)))):
            if only := " ".join(name for name, wanted in wanting if int(wanted) == count):
                remote = " ".join(guest.name for guest in bed.guests[1 : count + 1])
                run_script(bed, driver, log, ONLY=only, RCLIENTS=remote, PDSH=REMOTE_SHELL)
    for node in nodes:
        node.guest.sh("modprobe ko2iblnd")
        node.prove_driver()
    return verdicts(transcript(bed[0], driver).read_text())


def summary(driver, results):
    count = Counter(results.values())
    failed = " ".join(name for name, verdict in results.items() if verdict == "FAIL")
    totals = f"{count['PASS']} passed, {count['FAIL']} failed, {count['SKIP']} skipped"
    return f"{driver} driver: {totals}" + (f" (failed: {failed})" if failed else "")


@test(lustre=True, topology=TRIO, on_request=True, spoils=True, memory=MEMORY, timeout=4 * HOURS)
def c_driver(bed):
    """The yardstick. Tests that fail here say nothing about our driver."""
    results = run_suite(bed, "c")
    bed.note(summary("C", results))
    assert "PASS" in results.values()


@test(lustre=True, topology=TRIO, on_request=True, spoils=True, memory=MEMORY, timeout=4 * HOURS)
def rust_driver(bed):
    """Every test that passed in the last run with the C driver passes with ours."""
    if not transcript(bed[0], "c").exists():
        raise Skip("needs the result of lustre_sanity.c_driver")
    ours = run_suite(bed, "rust")
    theirs = verdicts(transcript(bed[0], "c").read_text())
    bed.note(summary("C", theirs))
    bed.note(summary("Rust", ours))
    bed.note(f"transcript: {transcript(bed[0], 'rust')}")
    lost = [name for name, was in theirs.items() if was == "PASS" and ours.get(name) != "PASS"]
    assert not lost, f"passed with the C driver only: {' '.join(lost)}"
