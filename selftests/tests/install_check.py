# SPDX-License-Identifier: GPL-2.0
"""`o2ibctl check` between two guests that have Lustre and both drivers installed."""

import json
import re
import signal
import time

import monitoring
from bed import TOP, test
from lustre import start

from ._site import SLOW, lustre_site

CHECK = "/usr/local/bin/o2ibctl check"
RESUMING = "rust to rust: resuming after breaks"


def check_site(bed):
    """Install Lustre's tools and both drivers, let the first guest log in to the second, and
    return the command that checks them."""
    a, b = bed
    monitoring.Tool(a)
    for guest in bed:
        lustre_site(guest)
        tools = "{lnet/utils/.libs/{lnetctl,lst},lustre/utils/.libs/lctl}"
        guest.sh(
            f"cd {guest.lustre} && cp {tools} /usr/sbin && "
            "cp -a {lnet/utils/lnetconfig,lustre/utils}/.libs/lib*.so* /usr/lib && "
            f"{TOP}/scripts/install-module install {guest.module('rust')}",
            timeout=300,
        )
    public = a.sh("dropbearkey -t ed25519 -f /root/key | grep ^ssh-")
    b.sh(f"mkdir -p /root/.ssh && echo '{public}' >/root/.ssh/authorized_keys")
    b.spawn(f"dropbearkey -t ed25519 -f /root/key && dropbear -F -s -r /root/key -p {b.ip}:22")
    ssh = "dbclient -y -y -i /root/key"
    a.sh(f"until {ssh} {b.ip} true; do sleep 1; done")
    return f"cd /share && exec {CHECK} eth0 {b.ip} --ssh '{ssh}'"


def check_report(bed, name="o2ibctl-check.json"):
    """Return the report of a check, which must have left LNet unloaded."""
    assert not any("lnet" in guest.read("/proc/modules") for guest in bed)
    return json.loads((bed[0].share / name).read_text())


@test(lustre=True, kernel="plain", timeout=900)
def hardware_check_leaves_a_running_lnet_alone(bed):
    a, b = start(bed, ["c", "c"])
    monitoring.Tool(a.guest)
    done = a.guest.run(f"{CHECK} eth0 {b.guest.ip}", check=False)
    assert done.status == 3
    assert "LNet is loaded; stop it first" in done.err
    a.ping(b.nid)


@test(**SLOW)
def hardware_check(bed):
    """Every part passes, and every pairing is measured."""
    check = f"{check_site(bed)} --options peer_credits=32"
    done = bed[0].run(f"{check} --rounds 1 --json report.json", 6000, check=False)
    bed.note(done.out + done.err)
    assert done.ok
    report = check_report(bed, "report.json")
    results = report["results"]
    assert results["c to rust: write 1M x8"] == "ok"
    assert results["rust to c: read unaligned and scattered"] == "ok"
    assert results["256 connections: a burst at this node"] == "ok"
    assert results["256 connections: the peer closes them while busy"] == "ok"
    assert results[RESUMING] == "ok"
    assert int(re.findall(r"(\d+) messages resent", report["notes"][RESUMING])[0]) > 0
    timers = [result for name, result in results.items() if name.startswith("RNR timer")]
    assert len(timers) == 4
    assert all(each == "ok" or "no rnr_timer is shown" in each for each in timers)
    assert list(results.values()).count("ok") == len(results) - 4 + timers.count("ok")
    for table in "rates", "cpu_here", "cpu_peer":
        samples = [sample for row in report[table].values() for (sample,) in row.values()]
        assert len(samples) == 8 * 4
        assert min(samples) > 0


@test(**SLOW)
def hardware_check_by_default(bed):
    """It ends within five minutes, with a verdict and one file. What did not fit is skipped."""
    check = check_site(bed)
    before, began = set(bed[0].share.iterdir()), time.monotonic()
    done = bed[0].run(check, 900, check=False)
    took = time.monotonic() - began
    bed.note(done.out + done.err)
    assert done.ok
    assert took < 300
    assert {path.name for path in set(bed[0].share.iterdir()) - before} == {"o2ibctl-check.json"}
    report = check_report(bed)
    verdict = "passed" if set(report["results"].values()) == {"ok"} else "incomplete"
    assert report["verdict"] == verdict
    assert done.out.splitlines()[-1].startswith(verdict.upper())


@test(**SLOW, cases={"off": ("resume_timeout=0", "it is off")})
@test(**SLOW, cases={"masked": ("features=239", "features turns it off")})
@test(**SLOW, cases={"siw": ("peer_credits=32", "not offered on iWARP")}, fabric="siw")
def hardware_check_without_resuming(bed, case):
    """The step is skipped, with the reason."""
    options, reason = case
    job = bed[0].spawn(f"{check_site(bed)} --rounds 0 --options '{options}'")
    while RESUMING not in job.readline(600):
        pass
    job.kill(signal.SIGINT)
    job.wait(600, check=False)
    result = check_report(bed)["results"][RESUMING]
    assert result.startswith("skipped: ") and reason in result, result


@test(**SLOW)
def hardware_check_fails(bed):
    """Bad input, wrong data, a kernel warning and a signal are each named, and LNet is unloaded."""
    a, b = bed
    check = check_site(bed)
    for arguments, phrase in {
        "--peer-interface 'eth9; $(x)'": f"{b.ip}: there is no interface eth9; $(x)",
        f"--c {a.module('rust')}": "is not the c driver",
        "--json /nowhere/report": "cannot write /nowhere/report",
    }.items():
        refused = a.run(f"{check} {arguments}", 600, check=False)
        assert (refused.status, phrase in refused.err) == (3, True), refused

    refused = a.run(f"{check} --rounds 0 --options peer_credits=many", 600, check=False)
    assert refused.status == 1
    assert "FAIL  rust to c: start" in refused.out
    results = check_report(bed)["results"]
    assert results["rust to c: ping x8"] == 'skipped: "rust to c: start" failed'

    b.allow("WARNING: from the test")
    b.write("/etc/modprobe.d/errors.conf", "options lnet_selftest brw_inject_errors=1\n")
    job = a.spawn(f"{check} --rounds 0")
    while "rust to rust: write 1K" not in job.readline(600):
        pass
    b.write("/dev/kmsg", "WARNING: from the test\n")
    job.kill(signal.SIGINT)
    done = job.wait(600, check=False)
    bed.note(done.out + done.err)
    assert done.status == 130
    report = check_report(bed)
    results = report["results"]
    assert "1 brw errors" in results["rust to rust: read 1K x8"]
    assert results["rust to rust: write 1K x8"] == "ok"
    assert results["c to rust: ping x8"] == "skipped: interrupted"
    assert "from the test" in results[f"no kernel warning on {b.ip}"]
    assert any("Bad data in page" in line for line in report["kernel_logs"]["this node"])
