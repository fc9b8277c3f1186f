# SPDX-License-Identifier: GPL-2.0
"""Settings give the same results as with the C driver, which runs in the guest beside ours."""

import re
from dataclasses import dataclass, field

import yaml

from bed import parallel, test
from lustre import Node, start
from lustre.network import add_bond, add_dummy

DEFAULTS = {
    "credits": 256,
    "peer_credits": 8,
    "peer_buffer_credits": 0,
    "peer_timeout": 180,
    "peercredits_hiw": 4,
    "concurrent_sends": 8,
    "map_on_demand": True,
    "fmr_pool_size": 512,
    "fmr_flush_trigger": 384,
    "fmr_cache": 1,
    "ntx": 512,
    "conns_per_peer": 1,
    "timeout": 50,
    "tos": -1,
}
PARAMETERS = 27
LNET_TIMEOUT = 49


def expected(node, **changes):
    """Return the tunables that the node's Lustre shows, after these changes to its defaults."""
    if not node.since("2.16"):
        return {k: v for k, v in (DEFAULTS | changes).items() if k not in {"timeout", "tos"}}
    return DEFAULTS | ({} if node.since("2.17") else {"timeout": LNET_TIMEOUT}) | changes


def depth(each, mark, sends, **others):
    return {"peer_credits": each, "peercredits_hiw": mark, "concurrent_sends": sends} | others


@dataclass
class Site:
    options: str = ""
    shows: dict = field(default_factory=dict)
    lnet: str = "networks=o2ib0(eth0)"
    command: str = ""
    prepare: object = None
    interfaces: int = 1


def bonded(node):
    add_bond(node.guest, ("eth0",), {"rxe0": "bond0"})


def eight_rails(node):
    for rail in range(8):
        add_dummy(node.guest, f"ib{rail}", f"10.9.{rail}.1", f"rxe{rail + 10}")


def second_fabric(node):
    add_dummy(node.guest, "ib1", "10.9.1.1", "rxe11")


def omni_path(node):
    """The shipped probe script chooses its profile by the devices' names."""
    add_dummy(node.guest, "ib1", "10.9.1.1", "hfi1_0")
    node.install_shipped_configuration()


TUNED = "peer_credits=32 peer_credits_hiw=16 concurrent_sends=64"
LARGE = {"credits": 1024, "ntx": 2048, "conns_per_peer": 4}
POOLS = LARGE | {"fmr_pool_size": 2048, "fmr_flush_trigger": 512}
SITES = {
    "untuned": Site(),
    "bonded": Site(TUNED, depth(32, 16, 64), "networks=o2ib(bond0)", prepare=bonded),
    "eight-rails": Site(
        f"{TUNED} map_on_demand=0",
        depth(32, 16, 64),
        f"networks=o2ib0({','.join(f'ib{rail}' for rail in range(8))})",
        prepare=eight_rails,
        interfaces=8,
    ),
    "omni-path": Site("", depth(32, 16, 64, **POOLS), prepare=omni_path),
    "older-profile": Site(
        "peer_credits=128 peer_credits_hiw=64 credits=1024 concurrent_sends=256 ntx=2048 "
        "map_on_demand=32 fmr_pool_size=2048 fmr_flush_trigger=512 fmr_cache=1 conns_per_peer=4",
        depth(128, 64, 256, **POOLS),
    ),
    "soft-roce": Site(
        "credits=1024 peer_credits=42 concurrent_sends=84 ntx=2048 conns_per_peer=4",
        depth(42, 21, 84, **LARGE),
    ),
    "router": Site(
        lnet='networks="o2ib1(eth0),o2ib2(ib1)" forwarding=enabled '
        "tiny_router_buffers=512 small_router_buffers=4096 large_router_buffers=256",
        prepare=second_fabric,
        interfaces=2,
    ),
    "by-lnetctl": Site(
        shows=depth(16, 8, 16, conns_per_peer=4, tos=106),
        lnet="",
        command="net add --net o2ib1 --if eth0 --peer-credits 16 --conns-per-peer 4 --tos 106",
    ),
    "by-ioctl": Site(lnet="", command="net add --ip2net 'o2ib(eth0) 10.0.*.*'"),
    "ip2nets": Site(lnet='ip2nets="o2ib0(eth0) 10.0.*.*"'),
    "few-peer-credits": Site("peer_credits=4"),
    "many-peer-credits": Site("peer_credits=300", depth(255, 127, 255)),
    "few-credits": Site("credits=4", depth(4, 2, 4, credits=4)),
    "credits-cap": Site("credits=64 peer_credits=128", depth(64, 32, 64, credits=64)),
    "high-mark": Site("peer_credits=32 peer_credits_hiw=64", depth(32, 31, 32)),
    "many-sends": Site("concurrent_sends=256", {"concurrent_sends": 16}),
    "spellings": Site(
        "peer_credits=8 peer_credits=0x10 timeout=0101 tos=104",
        depth(16, 8, 16, timeout=65, tos=104),
    ),
}


def side_by_side(bed):
    return [Node(bed[0], "rust"), Node(bed[1], "c")]


def shown(node):
    """Return what `net show -v` says, without the node's own address and its traffic."""
    return [
        ni | {"nid": nid.replace(node.guest.ip, "ADDRESS"), "statistics": None}
        for nid, ni in node.interfaces().items()
    ]


def tunables(ni):
    """Lustre 2.15 shows map_on_demand as a number, and later ones as a flag."""
    shown = ni["tunables"] | ni["lnd tunables"]
    return shown | {"map_on_demand": bool(shown["map_on_demand"])}


def sysfs(node):
    """Map each parameter to its mode and value."""
    script = 'stat -c "%n %a" * | while read -r n m; do read -r v <$n; echo "$n $m $v"; done'
    lines = node.guest.sh(f"cd /sys/module/ko2iblnd/parameters && {script}").splitlines()
    return {name: rest for name, *rest in map(str.split, lines)}


@test(lustre=True, kernel="plain", cases=SITES)
def site(bed, site):
    """A site's options give both drivers the same tunables and the same files in sysfs."""

    def configure(node):
        if "tos" in site.shows:
            node.needs("2.16", "tos")
        if site.prepare:
            site.prepare(node)
        node.load(site.options, lnet=site.lnet)
        if site.command:
            node.lnetctl(site.command)
        return shown(node), sysfs(node)

    a, _ = nodes = side_by_side(bed)
    (ours, our_files), (theirs, their_files) = parallel(configure, nodes)
    assert ours == theirs
    assert [tunables(ni) for ni in ours] == [expected(a, **site.shows)] * site.interfaces
    assert len(their_files) == PARAMETERS - (not a.since("2.16"))
    assert {name: our_files.get(name) for name in their_files} == their_files


@test(lustre=True, kernel="plain", cases={"ntx": "ntx=4096", "ib_mtu": "ib_mtu=1500"})
def loads_but_cannot_start(bed, option):
    """Both drivers load with the value and refuse the net; ours logs the name and the value."""

    def attempt(node):
        node.load(option)
        assert not node.lnetctl("net add --net o2ib --if eth0", check=False).ok
        assert not node.interfaces()

    a, b = side_by_side(bed)
    # Before 2.17 the C driver starts in spite of a bad ib_mtu.
    parallel(attempt, (a, b) if b.since("2.17") or "ib_mtu" not in option else (a,))
    name, value = option.split("=")
    bed[0].wait_log(f"{name}.*{value}|{value}.*{name}")


@test(lustre=True, kernel="plain")
def does_not_load(bed):
    """Both drivers refuse a tos out of range, and a number that is not one."""
    for node in side_by_side(bed):
        if node.driver == "rust" or node.since("2.16"):
            result = node.guest.run("modprobe ko2iblnd tos=300", check=False)
            assert "Numerical result out of range" in result.err
        assert not node.guest.run("modprobe ko2iblnd credits=many", check=False).ok


@test(lustre=True, kernel="plain")
def loads_on_demand(bed):
    """LNet asks for the module by name, and gets it through the shipped probe script."""
    a, b = side_by_side(bed)
    a.install_shipped_configuration()
    a.options(lnet="networks=o2ib(eth0)", ko2iblnd="peer_credits=16")
    a.guest.sh("modprobe lnet && lctl network up")
    a.prove_driver()
    assert tunables(a.interfaces()[a.nid])["peer_credits"] == 16
    b.load(lnet="networks=o2ib(eth0)")
    b.ping(a.nid)


@test(lustre=True, kernel="plain")
def net_without_an_interface_name(bed):
    """No comparison here: the C driver of 2.17.0 refuses these, or garbles the NID."""
    a = Node(bed[0], "rust")
    a.load("ipif_name=eth0", lnet="networks=o2ib")
    if not a.since("2.16"):
        # This LNet takes no NID, and has no way to learn the interface's name.
        assert {nid: tunables(ni) for nid, ni in a.interfaces().items()} == {a.nid: expected(a)}
        return
    a.lnetctl(f"net add --nid {a.guest.ip}@o2ib3")
    found = a.interfaces()
    assert list(found) == [a.nid, f"{a.guest.ip}@o2ib3"]
    for ni in found.values():
        assert (ni["interfaces"], tunables(ni)) == ({0: "eth0"}, expected(a))


@test(lustre=True, kernel="plain")
def changes_while_up(bed):
    """`lnetctl net set` and a write to sysfs change a running net alike on both drivers."""

    def change(node):
        node.lnetctl("net set --all --conns-per-peer 3")
        if node.since("2.17"):
            node.lnetctl("net set --net o2ib --lnd-timeout 33")
        else:
            node.set_parameter("timeout", 33)
        now = shown(node)
        node.set_parameter("timeout", 0)
        return now, shown(node), node.lnetctl("service-id").out

    a, _ = nodes = start(bed, ("rust", "c"))
    ours, theirs = parallel(change, nodes)
    assert ours == theirs
    # The lnetctl of 2.17.0 sends a tos of 0 with any change.
    wanted = expected(a, conns_per_peer=3, timeout=33)
    assert tunables(ours[0][0]) | {"tos": -1} == wanted | {"tos": -1}
    if a.since("2.16"):
        assert tunables(ours[1][0])["timeout"] == LNET_TIMEOUT


def restart_from(node, text):
    node.guest.sh("lnetctl lnet unconfigure && lnetctl lnet configure")
    return node.lnetctl("import", stdin=text, check=False)


@test(lustre=True, kernel="plain")
def export_and_import(bed):
    """A file that the C driver exported restores ours, which exports the same text."""
    a, b = side_by_side(bed)
    parallel(Node.load, (a, b))
    tos = "--tos 8" if b.since("2.16") else ""
    b.add_net("o2ib2", 0, f"--peer-credits 24 --credits 300 --conns-per-peer 2 {tos}")
    saved = b.lnetctl("export --backup").out
    # The lnetctl of 2.17.0 cannot read this line of its own, with either driver.
    assert restart_from(a, re.sub(r".*map_on_demand.*\n", "", saved)).ok
    assert a.lnetctl("export --backup").out == saved
    assert shown(a) == shown(b)


@test(lustre=True, kernel="plain")
def import_of_one_tunable(bed):
    """Both drivers refuse conns_per_peer=128, and take a tos without changing the rest."""

    def net(**given):
        ni = {"interfaces": {0: "eth0"}, "lnd tunables": given}
        return yaml.safe_dump({"net": [{"net type": "o2ib", "local NI(s)": [ni]}]}, sort_keys=False)

    def attempt(node):
        node.needs("2.16", "import through netlink")
        node.load()
        assert not restart_from(node, net(conns_per_peer=128)).ok
        assert not node.interfaces()
        assert restart_from(node, net(tos=32, no_such_key=1)).ok
        return shown(node)

    a, _ = nodes = side_by_side(bed)
    ours, theirs = parallel(attempt, nodes)
    assert ours == theirs
    assert tunables(ours[0]) == expected(a, tos=32)
