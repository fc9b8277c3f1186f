# SPDX-License-Identifier: GPL-2.0
"""Lustre's administrative tools and fault hooks, used on our driver."""

import re
import time

from bed import test, wait_for
from lustre import Flow, Node, Session, start, verify
from lustre.network import add_dummy
from peer import start_peer

from ._lustre import PROMPT_ROUTER

RUST_AND_C = ("rust", "c")
MTU = 4096


def held(node):
    return {name: count for name, count in node.state("resources")["resources"].items() if count}


@test(lustre=True)
def lctl_commands(bed):
    """lctl lists, disconnects and deletes peers, and is refused what o2ib does not offer."""
    a, b = start(bed, RUST_AND_C)
    assert (a.peer_list(), a.conn_list()) == ([], [])
    a.ping(b.nid)
    assert (a.peer_list(), a.conn_list()) == ([b.nid], [(b.nid, MTU)])
    assert (b.peer_list(), b.conn_list()) == ([a.nid], [(a.nid, MTU)])

    if a.since("2.16"):
        mark = a.guest.mark()
        a.lnetctl(f"debug peer --nid {b.nid}")
        a.guest.wait_log("credits", since=mark)

    for command in ("disconnect", "del_peer"):
        refusal = a.lctl(f"--net o2ib {command} 10.0.0.99@o2ib", check=False)
        assert "No such file or directory" in refusal.err
        for whom in (b.nid, ""):
            a.lctl(f"--net o2ib {command} {whom}")
            wait_for(lambda: not a.conn_list() and not b.conn_list(), "the connection to go")
            a.ping(b.nid)
    assert not a.lctl(f"--net o2ib add_peer {b.nid} {b.guest.ip} 987", check=False).ok
    assert not a.lctl(f"--net o2ib push {b.nid}", check=False).ok


@test(lustre=True)
def identity(bed):
    """What inventory, pinning and unloading scripts look for."""
    a, b = start(bed, RUST_AND_C)
    version = a.guest.read("/sys/module/ko2iblnd/version")
    stack = "ext ofed: unknown" if a.guest.system.kernel.stack else "in-kernel"
    assert re.fullmatch(rf"\d+\.\d+\S* \({stack}\)\n", version)
    assert set(b.threads()) == {"kiblnd_connd", "kiblnd_sd_00_00"} <= set(a.threads())
    assert "kiblnd_failover" not in a.threads()
    assert "in use" in a.guest.run("rmmod ko2iblnd", check=False).err
    a.lnetctl("net del --net o2ib")
    a.guest.sh("rmmod ko2iblnd")
    assert not a.threads()


@test(lustre=True)
def debug_log(bed):
    """Messages reach `lctl dk` under the subsystem lnd, with the masks net and neterror."""
    a, b = start(bed, RUST_AND_C)

    def masks(nid):
        lines = [line for line in a.lctl("dk").out.splitlines() if nid in line]
        return {line.split(":")[1] for line in lines if line.startswith("00000800:")}

    a.lctl("set_param debug=neterror")
    a.ping(b.nid)
    a.disconnect(b)
    assert "00000200" not in masks(b.nid)
    a.lctl("set_param debug=+net")
    a.ping(b.nid)
    a.disconnect(b)
    assert "00000200" in masks(b.nid)
    b.lnetctl("net del --net o2ib")
    assert not a.reaches(b.nid)
    assert masks(b.nid) - {"00000200"}


@test(lustre=True)
def console_is_spared(bed):
    """With neterror on the console, as sites set it, a hundred refusals still take a few lines."""
    (a,) = start([bed[0]], ["rust"])
    a.lctl("set_param debug=+neterror printk=+neterror")
    peer = start_peer(bed, bed[1], bed[0])
    began = time.monotonic()
    for _ in range(100):
        peer.refusal(b"")
    assert sum(entry["count"] for entry in a.state("history")["history"]) == 100
    # After a burst, the driver allows one line every 6 s.
    lines, most = a.guest.dmesg().count("bad magic"), 25 + (time.monotonic() - began) / 6
    assert 1 < lines < most


@test(lustre=True)
def large_nid_beyond_a_router(bed):
    """A message for an IPv6 NID, which the wire cannot carry, fails, and the log says why."""
    options = f"{PROMPT_ROUTER} router_ping_timeout=3 avoid_asym_router_failure=0"
    a, b = start(bed, ("rust", "rust"), lnet=options)
    a.needs("2.17", "routes to IPv6 NIDs")
    b.lnetctl("set routing 1")
    a.lnetctl(f"route add --net tcp --gateway {b.nid}")
    a.ping(b.nid)
    refusal = "to fd00::1@tcp: the o2ib protocol carries only IPv4 NIDs"

    def refused():
        assert not a.reaches("fd00::1@tcp", timeout=2)
        return refusal in a.guest.dmesg()

    wait_for(refused, "the route to be used", 60, 1)
    for _ in range(10):
        refused()
    assert a.guest.dmesg().count(refusal) < 8
    assert not b.counters().routed + b.counters().dropped
    a.ping(b.nid)


@test(lustre=True)
def drop_rules(bed):
    """A rule's health error fails the send, and LNet counts it against the side named."""
    a, b = start(bed, RUST_AND_C)
    a.ping(b.nid)

    def counts():
        peer = a.show(f"peer show -v 2 --nid {b.nid}")["peer"][0]["peer ni"][0]
        return a.interfaces(2)[a.nid]["health stats"]["error"], peer["health stats"]["error"]

    for error, expected in (("local_error", (1, 0)), ("remote_error", (1, 1))):
        a.lctl(f"net_drop_add -s '*@o2ib' -d '*@o2ib' -m GET -r 1 -e {error}")
        assert not a.reaches(b.nid)
        a.lctl("net_drop_del -a")
        assert tuple(min(count, 1) for count in counts()) == expected
        a.wait_reachable(b.nid)
    verify(a, b)


@test(lustre=True)
def fail_loc_short_map(bed):
    """A registration that comes up short fails its transfer, and nothing leaks."""
    a, b = start(bed, RUST_AND_C)
    a.options(lnet_selftest="rpc_timeout=10")
    with Session(a, b) as session:
        a.lctl("set_param fail_val=3 fail_loc=0x1000f201")
        session.start([Flow(a, b, "read", 1 << 20, loops=5)])
        session.wait()
        assert session.errors()
        assert not session.corruption()
    a.guest.wait_log("cfs_fail_loc=f201")
    a.lctl("set_param fail_loc=0")
    verify(a, b)
    a.guest.sh("rmmod lnet_selftest && lnetctl net del --net o2ib")
    assert not held(a)


@test(lustre=True)
def failed_add_names_its_cause(bed):
    """Each missing piece is named, and the same command works once it is there."""
    bed[0].allow_programs()  # For the squatter.
    a = Node(bed[0], "rust")
    guest = a.guest
    a.load()

    def refused(cause, interface="ib0"):
        mark = guest.mark()
        assert not a.lnetctl(f"net add --net o2ib --if {interface}", check=False).ok
        guest.wait_log(cause, 10, since=mark)
        assert not held(a)

    guest.sh("ip link add ib0 up type dummy")
    # lnetctl itself refuses an interface that does not exist, but not a NID.
    if a.since("2.16"):
        mark = guest.mark()
        assert not a.lnetctl("net add --nid 10.9.0.1@o2ib", check=False).ok
        guest.wait_log(r"interface.*10\.9\.0\.1", 10, since=mark)
        # Before 2.16 it also refuses one without an address.
        refused("ib0.*address|address.*ib0")
    guest.sh("ip address add 10.9.0.1/24 dev ib0")
    refused("RDMA device")
    guest.sh("rdma link add rxe9 type rxe netdev ib0")
    squatter = guest.spawn(f"python3 -c '{SQUATTER}'")
    assert squatter.readline() == "listening"
    refused("987.*in use")
    squatter.close_stdin()
    squatter.wait()
    a.lnetctl("net add --net o2ib --if ib0")
    assert a.interfaces()["10.9.0.1@o2ib"]["status"] == "up"


SQUATTER = """
import ctypes, socket, struct, sys
cm = ctypes.CDLL("librdmacm.so.1")
listener, tcp = ctypes.c_void_p(), 0x106
where = struct.pack("=H", socket.AF_INET) + (987).to_bytes(2) + bytes([10, 9, 0, 1]) + bytes(8)
assert cm.rdma_create_id(None, ctypes.byref(listener), None, tcp) == 0
assert cm.rdma_bind_addr(listener, where) == cm.rdma_listen(listener, 1) == 0
print("listening", flush=True)
sys.stdin.read()
"""


@test(lustre=True)
def static_net_on_a_missing_interface(bed):
    """The log names the interface, and the same configuration works once it exists."""
    a = Node(bed[0], "rust")
    a.options(lnet="networks=o2ib(ib7)")
    assert not a.guest.run("modprobe lnet && lnetctl lnet configure --all", check=False).ok
    a.guest.wait_log("interface.*ib7|ib7.*interface")
    add_dummy(a.guest, "ib7", "10.9.7.1", "rxe7")
    a.lnetctl("lnet configure --all")
    a.prove_driver()
    assert list(a.interfaces()) == ["10.9.7.1@o2ib"]


@test(lustre=True)
def ipv6_is_refused(bed):
    """With large NIDs on, the C driver would take the IPv6 address and cut it on the wire."""
    a = Node(bed[0], "rust")
    a.needs("2.16", "large NIDs")
    a.guest.sh(
        "ip link add ib0 up type dummy && rdma link add rxe9 type rxe netdev ib0 && "
        "ip address add fd00::1/64 dev ib0 nodad && modprobe lnet && lnetctl lnet configure --large"
    )
    for how in ("--nid fd00::1@o2ib", "--net o2ib --if ib0"):
        assert not a.lnetctl(f"net add {how}", check=False).ok
    a.guest.wait_log("ib0.*no IPv4 address")
    assert not a.interfaces()
    a.guest.sh("ip address add 10.9.0.1/24 dev ib0")
    a.lnetctl("net add --net o2ib --if ib0")
    assert list(a.interfaces()) == ["10.9.0.1@o2ib"]
