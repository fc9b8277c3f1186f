# SPDX-License-Identifier: GPL-2.0
"""The verdict of `o2ibctl doctor` on running nodes: it must blame only the one at fault."""

import time
from collections import Counter
from itertools import cycle

import lustre
import monitoring
from bed import RAILS, ROUTER, TRIO, parallel, test, wait_for
from bed.util import number
from lustre.exerciser import Exerciser
from lustre.network import Shaper
from standin import attach, start

from ._lustre import routed
from ._standin import counter, exchange, load, reset, stop

PROGRAM = "/usr/local/bin/o2ibctl"
LATE_MS = 200
LNET_SERVICE = "/etc/systemd/system/multi-user.target.wants/lnet.service"


class Doctor:
    """`o2ibctl doctor` in a guest."""

    def __init__(self, guest):
        self.guest = guest
        monitoring.Tool(guest)

    def verdict(self, arguments=""):
        """Return the status and the findings, but for the notice that no module is installed."""
        ran = self.guest.run(f"{PROGRAM} doctor {arguments}", check=False)
        lines = (ran.out + ran.err).splitlines()
        skipped = ("  remedy:", "no findings", "notice: module: not checked")
        return ran.status, "\n".join(line for line in lines if not line.startswith(skipped))

    def finds(self, status, phrase, timeout=60):
        """Wait for that status, with a finding that has the phrase."""
        deadline = time.monotonic() + timeout
        while (found := self.verdict())[0] != status or phrase not in found[1]:
            assert time.monotonic() < deadline, (status, phrase, found)
            time.sleep(0.5)

    def agrees_with_report(self):
        self.guest.sh(f"{PROGRAM} report --output /tmp/saved.tar.gz")
        assert self.verdict("--root /tmp/saved.tar.gz") == self.verdict()


def set_mtu(node, mtu, port_mtu):
    node.guest.sh(f"ip link set eth0 mtu {mtu}")
    wait_for(lambda: counter(node, "port_mtu") == port_mtu, "the port's new MTU")


@test(timeout=600)
def mtu_raised_on_both(bed):
    """What each said of its MTU when they connected is no longer held against it."""
    doctors = [Doctor(guest) for guest in bed]
    a, b = start(bed)
    for node in a, b:
        set_mtu(node, 1500, 1024)
    exchange(a, b)
    for node in a, b:
        set_mtu(node, 9000, 4096)
    exchange(a, b)
    assert a.connections() == [(b.nid, 1024)]
    for doctor in doctors:
        status, found = doctor.verdict()
        assert (status, "mtu" in found) == (0, False), found


@test(timeout=600)
def mtu_of_a_vlan(bed):
    """Over ports of 9000, VLANs of 9000 and 1500 both name the MTU, and the smaller is at fault."""
    large, small = (Doctor(guest) for guest in bed)
    a, b = start(bed, up=False)
    for index, (node, mtu) in enumerate(((a, 9000), (b, 1500)), 1):
        steps = f"link add vlan7 link eth0 mtu {mtu} up type vlan id 7\n"
        node.guest.run("ip -batch -", stdin=f"{steps}address add 10.7.0.{index}/16 dev vlan7\n")
        node.up("vlan7")
    a.reach(b.nid)
    large.finds(0, f"notice: mtu: mtu (peer): {b.nid}")
    small.finds(1, f"warning: mtu: mtu (here): {a.nid}")

    b.guest.sh("ip link set vlan7 mtu 9000")
    wait_for(lambda: counter(b, "port_mtu") == 4096, "the VLAN's new MTU")
    reset(a, b)
    exchange(a, b)
    for doctor in large, small:
        status, found = doctor.verdict()
        assert (status, "mtu" in found) == (0, False), found


@test(timeout=600, on_request=True)
def cut_off(bed):
    """Dead peers are a notice while another answers, and this node's fault once none does."""
    link, doctor = Shaper(bed[0]), Doctor(bed[0])
    a, b = start(bed, resume_timeout=0)
    jobs = load(a, b)
    nobody = [f"10.0.9.{n}@o2ib" for n in range(1, 4)]
    jobs += [a.send(nid, "put", 100, seconds=3600, patience=3) for nid in nobody]
    doctor.finds(0, f"notice: peers: dead (peer): {', '.join(nobody)}")
    with link("loss 100%"):
        doctor.finds(1, "warning: peers: dead (here)")
    doctor.finds(0, "notice: peers: dead (peer)")
    stop(jobs)


@test(topology=RAILS, timeout=600, spoils=True, on_request=True)
def slow_rail(bed):
    doctor, node = Doctor(bed[0]), attach(bed, bed[0]).load()
    for link in "eth0", "eth1":
        node.guest.sh(f"ethtool -s {link} speed 100000 duplex full")
        node.up(link)
    assert doctor.verdict() == (0, "")
    assert doctor.verdict("--link-rate 200")[0] == 1
    node.guest.sh("ethtool -s eth1 speed 25000")
    doctor.finds(1, "rate: rxe1 port 1 runs at 25 Gb/s, but rxe0 port 1, on the same net, at 100")
    doctor.agrees_with_report()


@test(timeout=600, on_request=True)
def hung_command(bed):
    """A command that never ends costs only its own check."""
    doctor = Doctor(bed[0])
    attach(bed, bed[0]).load(retry_count=0).up()
    bed[0].write("/tmp/hang", "#!/bin/sh\nexec sleep 600\n")
    bed[0].sh("chmod +x /tmp/hang && mount --bind /tmp/hang $(realpath /usr/bin/ip)")
    hasty = doctor.verdict("--timeout 2s")
    status, found = doctor.verdict()
    bed[0].sh("umount $(realpath /usr/bin/ip)")
    assert hasty == (3, "o2ibctl: the checks did not end within 2s")
    assert status == 1 and "retry_count is 0" in found and "arp: not checked" in found, found


@test(topology=ROUTER, lustre=True, timeout=900, cases={"rust": "rust", "c": "c"})
def with_lnet(bed, driver):
    """Real LNet's routes, health and links, beside either driver."""
    doctor = Doctor(bed[0])
    client, router, far = routed(bed, (driver, "rust", "rust"))
    status, found = doctor.verdict()
    assert status == 0 and "not checked" not in found, found
    assert ("Lustre's C driver is loaded" in found) == (driver == "c"), found

    conf = client.lnetctl("export --backup").out
    client.guest.write("/etc/lnet.conf", conf)
    client.guest.sh(f"mkdir -p $(dirname {LNET_SERVICE}) && touch {LNET_SERVICE}")
    bed.defer(lambda: client.guest.sh(f"rm /etc/lnet.conf {LNET_SERVICE}"))
    assert "lnet.conf" not in doctor.verdict()[1]
    route = f"--net o2ib1 --gateway {router.nid}"
    client.lnetctl(f"route del {route}")
    doctor.finds(1, "warning: lnet.conf: LNet lacks a route to o2ib1")
    doctor.agrees_with_report()
    client.lnetctl(f"route add {route}")
    client.wait_reachable(far.nid)

    router.lnetctl("set routing 0")
    doctor.finds(0, f"notice: routes: every route to o2ib1 is down: {router.nid}", 120)

    client.lnetctl(f"net set --nid {client.nid} --health 0")
    assert "health of o2ib on eth0 below" in doctor.verdict()[1]

    client.guest.carrier(0, up=False)
    doctor.finds(2, "error: port: o2ib on eth0 is down")
    client.guest.carrier(0, up=True)


@test(lustre=True, timeout=600)
def module_that_will_not_load(bed):
    guest, doctor = bed[0], Doctor(bed[0])
    node = lustre.Node(guest, "rust")
    for option, reason in ("tos=999", "invalid tos=999"), ("use_srq=x", "for parameter `use_srq'"):
        assert not guest.run(f"modprobe ko2iblnd {option}", check=False).ok
        doctor.finds(2, "error: module: no ko2iblnd is loaded; the last load logged: ", 0)
        doctor.finds(2, reason, 0)
    doctor.agrees_with_report()

    lustre.Node(guest, "c")
    guest.sh("modprobe ko2iblnd")
    doctor.finds(2, "error: port: LNet has no o2ib interface", 0)
    node.lnetctl("lnet configure")
    doctor.finds(2, "error: port: LNet has no o2ib interface", 0)


@test(
    topology=TRIO,
    lustre=True,
    timeout=900,
    spoils=True,
    on_request=True,
    cases={"rust": "rust", "c": "c"},
)
def cut_off_with_lnet(bed, driver):
    """One dead server of two drains no client, but losing both does."""
    links, doctor = [Shaper(guest) for guest in bed], Doctor(bed[0])
    client, *servers = lustre.start(bed, (driver, "rust", "rust"))
    for server in servers:
        client.ping(server.nid)
        client.guest.spawn(f"while :; do lctl ping {server.nid} 5; sleep 1; done &>/dev/null")
    with links[1]("loss 100%"):
        doctor.finds(0, servers[0].nid, 180)
        for _ in range(20):
            assert (found := doctor.verdict())[0] == 0, found
            time.sleep(1)
        with links[0]("loss 100%"):
            doctor.finds(1, "dead (here)" if driver == "rust" else "every peer", 240)


def duration():
    return number("DURATION", 3600)


@test(topology=TRIO, lustre=True, timeout=duration() + 900, on_request=True)
def healthy_load(bed):
    """While a server moves verified data with a client of each driver, no node finds anything."""
    doctors = [Doctor(guest) for guest in bed]
    server, *clients = ends = parallel(Exerciser, lustre.start(bed, ("rust", "rust", "c")))
    for near, far in (server, clients[0]), *((client, server) for client in clients):
        near.pace(0.2)
        near.start(far.node.nid, "mix", (1, 1 << 20), depth=2)
    found, runs = Counter(), 0
    deadline = time.monotonic() + duration()
    for end, doctor in cycle(zip(ends, doctors, strict=True)):
        if time.monotonic() > deadline:
            break
        end.progress(100)
        status, text = doctor.verdict()
        lines = [line for line in text.splitlines() if "C driver is loaded" not in line]
        found.update(f"{end.node}, status {status}: {line}" for line in lines)
        assert status == 0, found
        runs += 1
    reports = [end.stop() for end in ends]
    assert not any(end.check().lost for end in ends)
    count, size = sum(each.good for each in reports), sum(each.bytes for each in reports) >> 20
    bed.note(f"{runs} runs of doctor in {duration()} s, during {count} operations of {size} MiB")
    # A busy host can stall a guest, whose messages are then really as late as lost ones would be.
    if (slowest := max(each.slowest_ms for each in reports)) >= LATE_MS:
        late = [line for line in found if "notice: peers: lossy" in line]
        count = sum(found.pop(line) for line in late)
        bed.note(f"an operation took {slowest} ms; {count} notices of lossy peers are excused")
    assert not found, found
