# SPDX-License-Identifier: GPL-2.0
"""o2ibctl on a running driver, and its packages."""

import re
import time

import monitoring
from bed import NO_GUESTS, TOP, host, release, test, wait_for
from install import scratch
from lustre.network import Shaper
from peer import listing
from standin import attach, start

from ._standin import counter, exchange, flowing, load, stop

MANY = 10_000


@test(topology=NO_GUESTS, timeout=900)
def packages(bed):
    """The deb and the rpm hold the same static program, manual, completions and monitoring."""
    out = scratch(bed)
    deb, rpm = (host(TOP / "packaging/build-o2ibctl", x, out).strip() for x in ("deb", "rpm"))
    root = out / "root"
    host("dpkg-deb", "--extract", deb, root)
    files = {f"/{path.relative_to(root)}" for path in root.rglob("*") if path.is_file()}
    assert files <= set(host("rpm", "-qlp", rpm).split())
    assert files >= {
        "/usr/share/man/man1/o2ibctl-doctor.1.gz",
        "/usr/share/bash-completion/completions/o2ibctl",
        "/usr/lib/systemd/system/o2ibctl-metrics.timer",
        "/usr/share/o2ibctl/dashboard.json",
        "/usr/share/o2ibctl/health-check/slurm-health-check",
        "/usr/share/doc/o2ibctl/doctor.md",
    }
    assert "NEEDED" not in host("readelf", "-d", root / "usr/bin/o2ibctl")
    version = re.findall(r'^version = "(.*)"', (TOP / "Cargo.toml").read_text(), re.M)[0]
    assert host(root / "usr/bin/o2ibctl", "--version") == f"o2ibctl {version}\n"


@test(timeout=900)
def commands(bed):
    """Each command understands the driver's real files."""
    tool = monitoring.Tool(bed[0])
    assert tool.run("status").err == "o2ibctl: no ko2iblnd is loaded\n"
    a, b = start(bed)
    jobs = load(a, b)

    build = tool.json("status")["driver"]
    assert f"version {build['version']} in Rust, commit {build['commit']}" in a.guest.dmesg()
    assert host("modinfo", "-F", "driver_commit", a.guest.module()).strip() == build["commit"]
    (peer,) = tool.json("top --count 1 --interval 1s")
    assert (peer["nid"], peer["traffic"] > 0) == (b.nid, True)
    wait_for(lambda: listing(a, "peers")[0]["rtt_seconds"], "an echo")
    assert "in the fabric" in tool.run(f"why {b.guest.ip}").out
    a.guest.sh("o2ibctl metrics --output /share/ko2iblnd.prom")
    host("sh", "-c", 'promtool check metrics <"$0"', a.guest.share / "ko2iblnd.prom")
    stop(jobs)

    a.guest.sh("cd /tmp && o2ibctl report -o - | tar -xz")
    assert tool.json("peers --root /tmp/o2ibctl-report")[0]["nid"] == b.nid
    assert "in Rust" in a.guest.read("/tmp/o2ibctl-report/commands/dmesg")
    assert "ko2iblnd/cut" not in a.guest.read("/tmp/o2ibctl-report/missing")

    denied = a.guest.run("setpriv --reuid 65534 o2ibctl doctor", check=False)
    assert (denied.status, denied.err) == (3, "o2ibctl: no permission to read debugfs; be root\n")


@test(timeout=900)
def doctor(bed):
    """Real mistakes give their findings."""
    link = Shaper(bed[1])
    tool = monitoring.Tool(bed[0])
    a, b = (attach(bed, guest) for guest in bed)
    a.load().up()
    b.load(timeout=20).up(peer_credits=16)
    exchange(a, b)

    def problems():
        return " ".join(f"{x['severity']}: {x['problem']}." for x in tool.json("doctor"))

    assert f"notice: timeout is 50 here, but 20 on {b.nid}." in problems()
    assert "peer_credits is 8 here, but 16" in problems()

    a.guest.sh("ip address add 10.0.9.9/16 dev eth1")
    assert "warning: eth0 and eth1 share a subnet" in problems()
    a.guest.sh("ip address flush dev eth1")

    counters = "/sys/class/infiniband/rxe0/ports/1/hw_counters"
    jobs = load(a, b)
    with link("loss 5%"):
        before = a.guest.read(f"{counters}/completer_retry_err")
        wait_for(lambda: a.guest.read(f"{counters}/completer_retry_err") != before, "lost packets")
        assert "warning" not in problems()
    stop(jobs)

    # Soft-RoCE has no counter for a bad cable.
    a.guest.sh(f"mount -t tmpfs none {counters}")
    count = f"for ((n = 1; ; n++)); do echo $n 1<>{counters}/symbol_error; done"
    counting = a.guest.sh(f"({count}) &>/dev/null & echo $!").strip()
    wait_for(lambda: "warning: rxe0 port 1 keeps counting symbol_error" in problems(), "errors")
    a.guest.sh(f"kill {counting}")
    assert "notice: rxe0 port 1 has counted symbol_error" in problems()
    a.guest.sh(f"umount {counters}")

    a.guest.carrier(0, up=False)
    wait_for(lambda: tool.run("doctor").status == 2, "the link to be down")
    assert "error: o2ib on eth0 is down." in problems()
    a.guest.carrier(0, up=True)


def verdict(tool):
    """Return the state and the kind of fault of a node's only peer."""
    (peer,) = tool.json("peers")
    return peer["state"], peer["fault"] and peer["fault"]["kind"]


@test(timeout=900)
@test(timeout=900, cases={"several": 3})
def resumed_breaks(bed, connections=1):
    """Both ends call a link that breaks unstable, though no message fails."""
    tools = [monitoring.Tool(guest) for guest in bed]
    a, b = start(bed, up=False, resume_timeout=-1)
    for node in a, b:
        node.up(conns_per_peer=connections)
    a.reach(b.nid)
    for node in a, b:
        wait_for(lambda n=node: len(n.connections()) == connections, "every connection")
    jobs = [a.send(b.nid, "mix", 6000, seconds=3600, patience=50)]
    for _ in range(3):
        flowing(jobs)
        # Of several connections, one that has nothing to send may not be resumed.
        before = counter(a, "breaks_resumed")
        a.cut(b.nid)
        wait_for(lambda was=before: counter(a, "breaks_resumed") > was, "resuming")
    jobs[0].stop().check()
    for tool, other in zip(tools, (b, a), strict=True):
        wait_for(lambda t=tool: verdict(t) == ("connected", "unstable"), "an unstable peer", 40)
        (resumed,) = re.findall(r"(\d+) breaks resumed", tool.run(f"why {other.nid}").out)
        assert int(resumed) >= 3
        assert "unstable (fabric)" in tool.run("doctor").out


@test(timeout=900)
def holds(bed):
    """A dead peer is named during its hold and after it, and one that restarted is not held on."""
    links = [Shaper(guest) for guest in bed]
    tool = monitoring.Tool(bed[0])
    a, b = start(bed, resume_timeout=50)

    def named(*wanted):
        wait_for(lambda: verdict(tool) == wanted, f"a peer that is {wanted}")

    # With nothing to send, neither side dials.
    a.reach(b.nid)
    wait_for(lambda: not counter(a, "sends_active") + counter(b, "sends_active"), "quiet")
    a.cut(b.nid)
    named("held", "held")
    for command in "status", f"why {b.nid}", "doctor":
        assert "messages wait for a new one" in tool.run(command).out
    exchange(a, b)

    with links[0]("loss 100%"), links[1]("loss 100%"):
        job = a.send(b.nid, "put", 6000, seconds=3600, patience=3)
        named("held", "dead")
        assert "its messages are held" in tool.run("status").out
        a.tune(resume_timeout=1)
        wait_for(lambda: counter(a, "holds_expired"), "the hold to end")
        assert tool.sick() == {b.nid: "dead"}
        assert " 1 holds expired" in tool.run(f"why {b.nid}").out
        job.poll(stop=True)
    a.tune(resume_timeout=50)
    exchange(a, b)

    # Its goodbye is lost, so this node learns of the restart only when it tries to resume.
    with links[0]("loss 100%"), links[1]("loss 100%"):
        job = a.send(b.nid, "put", 6000, seconds=3600, patience=3)
        named("held", "dead")
        b.down()
    named("backing_off", "refused")
    b.up()
    job.progress(8).stop()
    named("connected", "unstable")
    assert counter(a, "holds_expired") == 2

    # An idle connection outlives the restart, until the peer dials.
    with links[1]("loss 100%"):
        b.down()
        b.up()
    b.reach(a.nid)
    assert "the peer has restarted" in tool.run(f"why {b.nid}").out


@test(timeout=release.TIMEOUT)
def beside_the_release(bed):
    """Each command works on the released module, which lacks the later fields."""
    tool = monitoring.Tool(bed[0])
    a = attach(bed, bed[0]).load(release.module(bed[0].system.kernel))
    b = attach(bed, bed[1]).load(resume_timeout=-1)
    a.up()
    b.up(peer_credits=16)
    exchange(a, b)
    assert "peers: 1 connected" in tool.run("status").out
    assert b.nid in tool.run("peers").out
    assert b.nid in tool.run("top --count 1 --interval 100ms").out
    assert "in the fabric" in tool.run(f"why {b.nid}").out
    assert "peer_credits is 8 here, but 16" in tool.run("doctor").out
    assert tool.scrape()["ko2iblnd_loaded"] == 1
    a.guest.sh("cd /tmp && o2ibctl report")
    assert tool.json("peers --root /tmp/o2ibctl-report-*.tar.gz")[0]["nid"] == b.nid


# Under KASAN the first peers are forgotten before the last have been made.
@test(kernel="plain", timeout=900, spoils=True, on_request=True)
def many_peers(bed):
    """With 10,000 peers, traffic goes on while o2ibctl reads, and the host answers within 1 s."""
    monitoring.Tool(bed[0])
    a, b = start(bed)
    exchange(a, b)
    for number in range(MANY):
        # There is no route, so each fails at once, and is remembered for a minute.
        a.send(f"192.168.{number // 250}.{number % 250 + 1}@o2ib", "put", 1, ack=False)
    job = a.send(b.nid, "put", 100, seconds=3600)
    began = time.monotonic()
    counts = a.guest.sh("o2ibctl status").splitlines()[2]
    bed.note(f"{counts}: {time.monotonic() - began:.1f} s in the guest")
    (outcome,) = job.stop().check().outcomes
    bed.note(f"meanwhile {outcome.count} PUTs, the slowest in {outcome.slowest:.3f} s")
    assert sum(map(int, re.findall(r"(\d+) \w+,", counts))) == MANY + 1
    assert outcome.slowest < 0.5

    a.guest.sh("o2ibctl report --output /share/report.tar.gz", 300)
    out = scratch(bed)
    host("tar", "-xf", a.guest.share / "report.tar.gz", "-C", out)
    for command in "status", "peers", "doctor", "metrics":
        began = time.monotonic()
        host(
            "sh",
            "-c",
            f'"$0" --root "$1" {command} || :',
            monitoring.program(),
            out / "o2ibctl-report",
        )
        took = time.monotonic() - began
        bed.note(f"{command}: {took:.2f} s on the host")
        assert took < 1
