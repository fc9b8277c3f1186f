# SPDX-License-Identifier: GPL-2.0
"""Parameters, tunables, interfaces, namespaces and threads."""

from errno import ENETDOWN, ERANGE

from bed import test, wait_for
from standin import Node, attach, nid, start

from ._standin import SMP, exchange, refusal

DEFAULTS = {
    "credits": 256,
    "peer_credits": 8,
    "peercredits_hiw": 4,
    "concurrent_sends": 8,
    "peer_buffer_credits": 0,
    "peer_timeout": 180,
    "map_on_demand": 1,
    "ntx": 512,
    "fmr_pool_size": 512,
    "fmr_flush_trigger": 384,
    "fmr_cache": 1,
    "conns_per_peer": 1,
    "timeout": 50,
    "tos": -1,
}


def threads(node):
    """Return the CPUs that each of the driver's threads may use."""
    found = {}
    for line in node.guest.sh("ps -e -o pid=,comm= | grep kiblnd || true").splitlines():
        pid, name = line.split()
        status = node.guest.read(f"/proc/{pid}/status")
        found[name] = status.split("Cpus_allowed_list:")[1].split()[0]
    return found


def refused_with(node, pattern, *arguments, **settings):
    """Require that start-up fails, explains itself, and leaves nothing behind."""
    mark = node.guest.mark()
    assert refusal(node.up, *arguments, **settings) == ENETDOWN
    node.guest.wait_log(pattern, 10, since=mark)
    assert not any(node.resources().values())


@test()
def tunables(bed):
    """One tunable leaves the others alone, and what is shown can be given back."""
    a = attach(bed, bed[0]).load(map_on_demand=0, conns_per_peer=0)
    assert a.parameter("map_on_demand") == "0"
    for given, changed in (
        ({}, {}),
        ({"tos": 106}, {"tos": 106}),
        ({"peer_credits": 4}, {}),
        ({"concurrent_sends": 256}, {"concurrent_sends": 16}),
        (
            {"peer_credits": 300, "conns_per_peer": 4},
            {
                "peer_credits": 255,
                "peercredits_hiw": 127,
                "concurrent_sends": 255,
                "conns_per_peer": 4,
            },
        ),
    ):
        shown = a.up(**given).tunables
        a.down()
        assert shown == DEFAULTS | changed
        assert a.up(**shown).tunables == shown
        a.down()
    assert refusal(a.up, conns_per_peer=128) == ERANGE


@test()
def bad_parameters(bed):
    """A bad value is refused, and the log names the parameter, its value and what is allowed."""
    a = attach(bed, bed[0])
    a.guest.use("standin")
    assert not a.guest.run("modprobe ko2iblnd tos=300", check=False).ok
    a.guest.wait_log("tos.*300.*255")
    for parameters, pattern in (
        ({"ib_mtu": 1500}, "ib_mtu.*1500.*4096"),
        ({"ntx": 4096}, "fmr_pool_size=512.*ntx"),
        ({"persistent_peers": "nonsense"}, "persistent_peers.*nonsense"),
    ):
        refused_with(a.load(**parameters), pattern)
        a.unload()


@test()
def missing_prerequisites(bed):
    """The error says what is missing, and a later try works."""
    a, b = start(bed, up=False)
    refused_with(a, "ib0", None)
    refused_with(a, "IPv6", large_nid=1)
    refused_with(a, "10.9.9.9", None, address="10.9.9.9")
    refused_with(a, "eth9.*no such interface", "eth9")
    a.guest.sh("ip link set eth1 up")
    refused_with(a, "eth1.*address", "eth1")
    a.guest.sh(f"ip address add {a.guest.address(1)}/16 dev eth1")
    refused_with(a, "RDMA device", "eth1")
    a.guest.add_rdma(1)
    assert a.up("eth1").nid == nid(a.guest.address(1))
    a.down()
    ni = a.up(None, address=a.guest.ip)
    assert (ni.nid, ni.interface) == (nid(a.guest.ip), "eth0")
    refusal(a.up)
    a.nid = ni.nid
    b.up()
    exchange(a, b)


@test(fabric="siw")
def namespace(bed):
    """A net keeps to its network namespace. Soft-RoCE works in the first only, hence iWARP."""
    a, b = start(bed, up=False)
    address = a.guest.address(1)
    a.guest.sh(
        "ip netns add blue; ip link set eth1 netns blue; "
        f"ip -n blue address add {address}/16 dev eth1; ip -n blue link set eth1 mtu 9000 up; "
        "ip netns exec blue rdma link add siw1 type siw netdev eth1"
    )
    b.guest.sh(f"ip address add {b.guest.address(1)}/16 dev eth1; ip link set eth1 mtu 9000 up")
    b.guest.add_rdma(1)
    blue = Node(a.guest, "nsenter --net=/run/netns/blue")
    assert refusal(a.up, "eth1") == refusal(blue.up, "eth0") == ENETDOWN
    blue.up("eth1")
    b.up("eth1")
    # Soft-iWARP makes outgoing sockets in the first namespace, so b dials.
    exchange(b, blue)
    wait_for(lambda: not blue.interfaces()[0].fatal, "the link's carrier")
    changes = blue.interfaces()[0].fatal_changes
    a.guest.sh("ip link add eth1 type dummy; ip link set eth1 up; ip link delete eth1")
    assert blue.interfaces()[0].fatal_changes == changes
    blue.down()
    a.guest.sh("rdma link delete siw1; ip -n blue link set eth1 netns 1")


@test(**SMP)
def partitions_and_threads(bed):
    """Schedulers are bound to their partitions, and one without CPUs does no harm."""
    a = attach(bed, bed[0]).load(standin_cpts="0:1", dev_failover=1)
    b = attach(bed, bed[1]).load(standin_cpts="0-1:none")
    assert not threads(a)
    a.up()
    b.up()
    found = threads(a)
    assert {"kiblnd_connd", "kiblnd_failover"} <= found.keys()
    schedulers = {name: cpus for name, cpus in found.items() if "_sd_" in name}
    assert schedulers == {"kiblnd_sd_00_00": "0", "kiblnd_sd_01_00": "1"}
    assert {"kiblnd_sd_00_00", "kiblnd_sd_00_01"} <= threads(b).keys()
    assert "kiblnd_failover" not in threads(b)
    # The fixture puts a, whose address is odd, in b's empty partition.
    exchange(a, b)

    a.down()
    assert not threads(a)
    a.up(cpts=0b10)
    assert [name for name in threads(a) if "_sd_" in name] == ["kiblnd_sd_01_00"]
    b.down()
    b.up(cpts=0b10)
    exchange(a, b)


@test()
def a_nid_starts_only_once(bed):
    """A second interface with the same NID is refused by the driver, and the first carries on."""
    a, b = start(bed)
    for request in {"interface": "eth0"}, {"interface": None, "address": a.guest.ip}:
        mark = a.guest.mark()
        assert refusal(a.up, **request) == ENETDOWN
        a.guest.wait_log(f"{a.nid} is already up", 10, since=mark)
        a.put(b.nid, 20_000).check()
