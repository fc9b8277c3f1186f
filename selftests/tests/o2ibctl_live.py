# SPDX-License-Identifier: GPL-2.0
"""o2ibctl on a running driver, and its packages."""

import re
import time

import lustre
import monitoring
from bed import NO_GUESTS, RAILS, TOP, host, release, test, wait_for
from install import scratch
from lustre.network import Shaper
from peer import listing
from standin import attach, start

from ._standin import counter, exchange, flowing, load, stop

MANY = 10_000


def name_hosts(bed, guest, table):
    """Give a guest this /etc/hosts, and no other source of names, until the test ends."""
    for path, text in ("/etc/hosts", table), ("/etc/nsswitch.conf", "hosts: files\n"):
        before = guest.run(f"cat {path}", check=False).out
        bed.defer(lambda p=path, t=before: guest.write(p, t))
        guest.write(path, text)


def check_report(tool, *commands):
    """Save a report. On the host, it must give the answers that the node gives."""
    tool.guest.sh("o2ibctl report --output /share/report.tar.gz", 300)
    script = '"$0" --root "$1" $2 2>&1; echo $?'
    for command in commands:
        there = host(
            "sh", "-c", script, monitoring.program(), tool.guest.share / "report.tar.gz", command
        )
        here = tool.guest.run(f"o2ibctl {command} 2>&1; echo $?").out
        assert there == here, (there, here)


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
    name_hosts(bed, a.guest, f"{b.guest.ip} oss1.example.org oss1\n")
    jobs = load(a, b)

    build = tool.json("status")["driver"]
    assert f"version {build['version']} in Rust, commit {build['commit']}" in a.guest.dmesg()
    assert host("modinfo", "-F", "driver_commit", a.guest.module()).strip() == build["commit"]
    (peer,) = tool.json("top --count 1 --interval 1s")
    assert (peer["nid"], peer["traffic"] > 0) == (b.nid, True)
    wait_for(lambda: listing(a, "peers")[0]["rtt_seconds"], "an echo")
    assert "in the fabric" in tool.run("why OSS1").out
    assert (peer["host"], peer["its_gid"]) == ("oss1.example.org", f"::ffff:{b.guest.ip}")
    assert f"lqpn {peer['qp']} rqpn {peer['its_qp']} " in a.guest.sh("rdma resource show qp")
    a.guest.sh("o2ibctl metrics --output /share/ko2iblnd.prom")
    host("sh", "-c", 'promtool check metrics <"$0"', a.guest.share / "ko2iblnd.prom")
    stop(jobs)

    a.guest.sh("cd /tmp && o2ibctl report -o - | tar -xz")
    assert tool.json("peers oss1 --root /tmp/o2ibctl-report")[0]["nid"] == b.nid
    assert "in Rust" in a.guest.read("/tmp/o2ibctl-report/commands/dmesg")
    assert "ko2iblnd/cut" not in a.guest.read("/tmp/o2ibctl-report/missing")

    a.guest.sh("mknod /tmp/null c 1 3 && o2ibctl metrics -o /tmp/null && test -c /tmp/null")
    # No driver has this number.
    a.guest.sh("mknod /tmp/disk b 60 0")
    assert "it is a block device" in tool.run("report -o /tmp/disk").err
    a.guest.sh("rm /tmp/null /tmp/disk")
    hidden = "unshare --mount sh -c 'umount --lazy /sys/kernel/debug && o2ibctl peers'"
    assert "debugfs is not mounted" in a.guest.run(hidden, check=False).err

    denied = a.guest.run("setpriv --reuid 65534 o2ibctl doctor", check=False)
    assert (denied.status, denied.err) == (3, "o2ibctl: no permission to read debugfs; be root\n")


@test(timeout=900, on_request=True)
def slow_resolver(bed):
    """Names come from getent too, but one that hangs holds nothing up."""
    tool = monitoring.Tool(bed[0])
    a, b = start(bed)
    exchange(a, b)
    name_hosts(bed, a.guest, "")
    a.guest.write("/tmp/getent", "#!/bin/sh\nexec sleep 600\n")
    a.guest.sh("chmod +x /tmp/getent")

    def with_mock(arguments):
        script = f"mount --bind /tmp/getent /usr/bin/getent && o2ibctl {arguments}"
        began = time.monotonic()
        ran = a.guest.run(f"unshare --mount sh -c '{script}'", check=False)
        bed.note(f"{arguments}: {time.monotonic() - began:.1f} s")
        return ran

    assert with_mock("peers --numeric").ok
    assert re.search(f"{b.nid} +- +connected", with_mock("peers").out)
    assert "the resolver has not answered within 5s" in with_mock("why oss1").err
    assert "is not a NID, an address or a known host name" in tool.run("why oss1").err

    # The real getent, reading a file that o2ibctl does not see.
    a.guest.write("/tmp/hosts", f"{b.guest.ip} oss1\n")
    inner = 'mount --bind /tmp/hosts /etc/hosts && exec /tmp/real-getent "$@"'
    a.guest.write("/tmp/getent", f"#!/bin/sh\nexec unshare --mount sh -c '{inner}' sh \"$@\"\n")
    a.guest.sh("cp /usr/bin/getent /tmp/real-getent")
    assert with_mock("why oss1").out.startswith(f"{b.nid} is connected")
    assert with_mock("why oss\\*").out.startswith(f"{b.nid} is connected")


def rails(bed, driver):
    """Return a node with `driver` and a multi-rail peer that it has discovered, and their tool."""
    tool = monitoring.Tool(bed[0])
    a, b = lustre.Node(bed[0], driver), lustre.Node(bed[1], "rust")
    for node in a, b:
        node.load()
        node.add_net("o2ib")
        second = node.add_net("o2ib1", 1)
    name_hosts(bed, a.guest, f"{b.guest.ip} oss1\n{b.guest.address(1)} oss1-ib1\n")
    return tool, a, b, second


@test(topology=RAILS, lustre=True, timeout=900)
def primary_nids(bed):
    """Real LNet gives the primary NID, which selects both rails, here and in a report."""
    tool, a, b, second = rails(bed, "rust")
    a.lnetctl(f"discover {b.nid}")
    wait_for(lambda: a.reaches(second) and len(tool.json("peers")) == 2, "both rails to be used")
    peers = tool.json(f"why 12345-{b.nid}:")["peers"]
    assert [(x["nid"], x["host"], x["primary_nid"]) for x in peers] == [
        (b.nid, "oss1", b.nid),
        (second, "oss1-ib1", b.nid),
    ]
    # On a busy host, a peer can be slow when the report is saved, and no longer after it.
    commands = "status", "peers --fabric", "peers --fabric oss1-ib1"
    check_report(tool, *(f"{command} --slow 1h" for command in commands))


@test(topology=RAILS, lustre=True, timeout=900)
def beside_the_c_driver(bed):
    """status and report show what LNet knows, from before it is loaded to an unhealthy peer."""
    tool = monitoring.Tool(bed[0])
    assert "LNet is not loaded" in tool.run("status").out
    check_report(tool, "status", "peers")

    tool, a, b, second = rails(bed, "c")
    assert "peers: 0 known to LNet, 0 unhealthy" in tool.run("status").out
    a.lnetctl(f"discover {b.nid}")
    # LNet would otherwise ping the peer, and give it its health back.
    b.guest.carrier(1, up=False)
    bed.defer(lambda: b.guest.carrier(1, up=True))
    a.lnetctl(f"peer set --nid {second} --health 0")
    status = tool.json("status")
    assert (status["implementation"], status["ports"][0]["state"]) == ("c", "active"), status
    interfaces = [(x["net"], x["interface"], x["state"]) for x in status["lnet"]["interfaces"]]
    assert interfaces == [("o2ib", "eth0", "up"), ("o2ib1", "eth1", "up")]
    (peer,) = status["lnet"]["unhealthy"]
    assert (peer["nid"], peer["host"], peer["primary_nid"]) == (second, "oss1-ib1", b.nid)

    # The peer's news of its link can change the health value at any moment.
    def report_agrees():
        a.lnetctl(f"peer set --nid {second} --health 0")
        check_report(tool, "peers")
        saved = tool.json("status --root /share/report.tar.gz")["lnet"]["unhealthy"]
        return saved == [peer | {"health": 0}]

    wait_for(report_agrees, "a report with the unhealthy peer", 120)


@test(lustre=True, timeout=900)
def report_of_a_failed_load(bed):
    """With a module that will not load, status gives the reason, and a report the evidence."""
    tool, node = monitoring.Tool(bed[0]), lustre.Node(bed[0], "rust")
    node.options(ko2iblnd="use_srq=x")
    assert not node.guest.run("modprobe ko2iblnd", check=False).ok
    assert "for parameter `use_srq'" in tool.run("status").out
    check_report(tool, "status")
    saved = host("tar", "-xOf", node.guest.share / "report.tar.gz")
    assert "options ko2iblnd use_srq=x" in saved
    assert re.search(r"^implementation: +rust$", saved, re.M)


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
    for command in "status", "peers", "doctor", "metrics":
        began = time.monotonic()
        host(
            "sh",
            "-c",
            f'"$0" --root "$1" {command} || :',
            monitoring.program(),
            a.guest.share / "report.tar.gz",
        )
        took = time.monotonic() - began
        bed.note(f"{command}: {took:.2f} s on the host")
        assert took < 1
