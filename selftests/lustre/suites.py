# SPDX-License-Identifier: GPL-2.0
"""Running Lustre's own test scripts from its tree, and comparing the two drivers' results."""

import re
import shlex
from collections import Counter
from pathlib import Path
from typing import TextIO

from bed import CACHE, Bed, BedError, Driver, Guest, Skip

from .node import Node

SILENCE = 1800
START = re.compile(r"^== [\w-]+ test (\w+):")
VERDICT = re.compile(r"^(PASS|FAIL|SKIP) (\w+) \(")
REMOTE_SHELL = str(Path(__file__).with_name("remote-shell"))


def transcript(guest: Guest, suite: str, driver: Driver) -> Path:
    return CACHE / "logs" / f"{suite}-{guest.lustre.name}-{driver}.log"


def verdicts(path: Path) -> dict[str, str]:
    """Map each test that began to its verdict; one that never ended has failed."""
    found = {}
    for line in path.read_text().splitlines():
        if began := START.match(line):
            found[began[1]] = "FAIL"
        elif ended := VERDICT.match(line):
            found[ended[2]] = ended[1]
    return found


def prepare(guest: Guest, driver: Driver) -> Node:
    node = Node(guest, driver)
    tree = guest.lustre
    # The suites prefer a module in their tree to modprobe. This hides them in the guest alone.
    guest.sh(f"cd {tree} && rm -f libcfs/libcfs/*.ko lnet/*/*.ko lnet/klnds/*/*.ko lustre/*/*.ko")
    guest.write("/etc/modprobe.d/lustre.conf", "options lnet networks=o2ib(eth0)\n")
    guest.env |= {"NETTYPE": "o2ib", "RUNAS_ID": "65534", "FAIL_ON_ERROR": "false"}
    tools = ("lnetctl", "lctl", "lst", "lfs")
    guest.env |= {tool.upper(): guest.sh(f"which {tool}") for tool in tools}
    # They also put libtool's slow wrappers first on their path.
    for directory in ("utils", "tests"):
        guest.sh(f"cd {tree}/lustre/{directory} && ln -sf $(find .libs -type f -executable) .")
    # mount(8) hands its helper no library path.
    guest.sh(f"ln -sf {tree}/lustre/utils/mount.lustre /sbin")
    guest.sh("ln -sf $(find ${LD_LIBRARY_PATH//:/ } -name '*.so*') /usr/lib")
    # No udev runs here, and no chosen test uses the loop device that sanity.sh prepares.
    guest.sh("for tool in udevadm mke2fs; do ln -sf true /usr/bin/$tool; done")
    return node


def allow_logins(bed: Bed) -> None:
    """Let the first guest run commands in all of them, with their test environment."""
    server = Path(__file__).with_name("remote_shell.py")
    for guest in bed:
        guest.write("/etc/hosts", "".join(f"{each.ip} {each.name}\n" for each in bed))
        guest.spawn(f"python3 -P {server} {guest.ip}")
    for guest in bed:
        bed[0].sh(f"until {REMOTE_SHELL} {guest.name} true; do sleep 1; done")


def run(bed: Bed, suite: str, log: TextIO, **variables: str) -> str:
    """Run a script in the first guest, and return what it printed."""
    guest = bed[0]
    settings = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
    script = f"cd {guest.lustre}/lustre/tests && {settings} bash {suite}.sh 2>&1"
    job = guest.spawn(f"{script}; echo; echo the end")
    job.close_stdin()
    lines = []
    while (line := job.readline(SILENCE)) != "the end":
        print(line, file=log)
        lines.append(line)
        if VERDICT.match(line):
            bed.note(f"{suite}, {guest.driver}: {line}")
    text = "\n".join(lines)
    if "test complete, duration" not in text:
        raise BedError(f"the suite ended early: {log.name}")
    return text


def _summary(driver: str, results: dict[str, str]) -> str:
    count = Counter(results.values())
    failed = " ".join(name for name, verdict in results.items() if verdict == "FAIL")
    totals = f"{count['PASS']} passed, {count['FAIL']} failed, {count['SKIP']} skipped"
    return f"{driver} driver: {totals}" + (f" (failed: {failed})" if failed else "")


def need_control(bed: Bed, suite: str, driver: Driver) -> None:
    if driver != "c" and not transcript(bed[0], suite, "c").exists():
        raise Skip(f"needs the result of {suite} with the C driver")


def judge(bed: Bed, suite: str, driver: Driver) -> None:
    """Require that something passed, and with our driver all that did in C's last run."""
    path = transcript(bed[0], suite, driver)
    ours, theirs = verdicts(path), verdicts(transcript(bed[0], suite, "c"))
    bed.note(_summary("C", theirs))
    if driver != "c":
        bed.note(_summary("Rust", ours))
    bed.note(f"transcript: {path}")
    if lost := [name for name, verdict in ours.items() if theirs.get(name) == "PASS" != verdict]:
        raise BedError(f"passed with the C driver only: {' '.join(lost)}")
    if "PASS" not in ours.values():
        raise BedError("no test passed")
