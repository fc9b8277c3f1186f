# SPDX-License-Identifier: GPL-2.0
"""Things that happen to a fleet, each with the alerts that it must raise and no others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from .model import Fleet, Minutes, Node, nids
from .promtool import Alert

type Script = Callable[[Fleet], list[Alert]]


@dataclass(frozen=True)
class Incident:
    script: Script
    minutes: int
    passing: Sequence[str] = ()
    """Alerts that fire on the way, and have ended by the last minute."""


INCIDENTS: dict[str, Incident] = {}
UNITS = "Check `systemctl status 'o2ibctl-metrics.*'` and"


def incident(minutes: int = 4, passing: Sequence[str] = ()) -> Callable[[Script], Script]:
    def declare(script: Script) -> Script:
        INCIDENTS[script.__name__] = Incident(script, minutes, passing)
        return script

    return declare


def first_five(nodes: Sequence[Node]) -> str:
    return " ".join(node.name for node in nodes[:5])


def why(reporter: Node, fault: str, nid: str) -> str:
    return f"{reporter.name} reports {fault}. Run `o2ibctl why {nid}` there."


def down(peer: str, reporters: int, description: str) -> Alert:
    summary = f"{peer} cannot be reached from {reporters} node(s)"
    return Alert("PeerDown", "critical", summary, description, {"peer": peer, "symptom": "down"})


def about_itself(node: Node, name: str, severity: str, summary: str, **labels: str) -> Alert:
    description = f"Run `o2ibctl doctor` on {node.name}."
    return Alert(name, severity, summary, description, {"instance": node.name, **labels})


def first_interface(node: Node) -> dict[str, str]:
    return {"job": "node", "nid": node.nids[0], "interface": "ib0"}


def few_clients(names: str) -> Alert:
    return Alert("SickClients", "info", "A few clients are sick", f"Start with: {names}")


def widespread(nodes: Sequence[Node]) -> Alert:
    summary = f"{len(nodes)} node(s) find many peers sick: suspect a switch or the subnet manager"
    description = f"Run `o2ibctl status` on: {first_five(nodes)}"
    return Alert("WidespreadFaults", "critical", summary, description)


def missing(start: str, names: str) -> Alert:
    description = f"{UNITS} node_exporter's textfile directory on: {names}"
    return Alert("MetricsMissing", "warning", f"{start} ko2iblnd metrics", description)


def breaks_often(peer: str, minutes: int) -> Alert:
    summary = f"Connections to {peer} broke in {minutes} of the last 60 minutes"
    description = "Check its cable and its switch port, even if no I/O has failed."
    return Alert("FrequentBreaks", "warning", summary, description, {"peer": peer})


def clients_break_often(names: str) -> Alert:
    description = f"Even if no I/O has failed, check the links of: {names}"
    summary = "Connections of some clients keep breaking"
    return Alert("FrequentClientBreaks", "warning", summary, description)


def lose(reporters: Sequence[Node], lost: Sequence[Node], fleet: Fleet) -> None:
    """From the first minute on, the reporters cannot reach these nodes."""
    theirs = nids(lost)
    for node in reporters:
        node.finds("dead", theirs, fleet.since(1))
        node.counts("closes", len(theirs), [1], "transport_error")
        node.counts("holds_expired", len(theirs), [1])


def kill(victims: Sequence[Node], reporters: Sequence[Node], fleet: Fleet) -> None:
    for node in victims:
        node.off = fleet.since(1)
    lose(reporters, victims, fleet)


def flap(node: Node, peers: Sequence[Node], minutes: Minutes) -> None:
    """The node's link breaks in each of these minutes, and every connection is resumed."""
    for reporter, others in (node, nids(peers)), *((peer, node.nids) for peer in peers):
        reporter.finds("unstable", others, minutes)
        reporter.counts("breaks_resumed", len(others) * len(reporter.nids), minutes)


def keep_c(nodes: Sequence[Node], fleet: Fleet, *, timer: bool = False) -> None:
    for node in nodes:
        node.on_c = fleet.always
        node.no_file = () if timer else fleet.always


# Servers


@incident()
def dead_server(fleet: Fleet) -> list[Alert]:
    """The clients do not agree on what is wrong with it."""
    mds, server = fleet.servers[:2]
    kill([server], [mds, *fleet.clients[:-30]], fleet)
    for node in fleet.clients[-30:-15]:
        node.finds("refused", server.nids, fleet.since(2))
    for node in fleet.clients[-15:]:
        node.finds("starved", server.nids, fleet.since(1))
    return [down("s01", len(fleet.clients) - 14, why(fleet.clients[0], "dead", server.nids[0]))]


@incident()
def two_dead_servers(fleet: Fleet) -> list[Alert]:
    victims = fleet.servers[:2]
    kill(victims, fleet.clients, fleet)
    first = fleet.clients[0]
    return [down(x.name, len(fleet.clients), why(first, "dead", x.nids[0])) for x in victims]


@incident()
def dead_server_without_o2ibctl(fleet: Fleet) -> list[Alert]:
    """Three clients have been moved to this driver, and one of them is busy."""
    keep_c([*fleet.servers, *fleet.clients[3:]], fleet)
    server, client = fleet.servers[0], fleet.clients[0]
    kill([server], [client], fleet)
    return [down(nid, 1, why(client, "dead", nid)) for nid in server.nids]


@incident()
def dead_router_among_c_nodes(fleet: Fleet) -> list[Alert]:
    """One server runs this driver. The router has the C driver, and the timer."""
    server, router, *others = fleet.servers
    router.role = "router"
    keep_c(fleet.clients, fleet)
    keep_c([router, *others], fleet, timer=True)
    kill([router], [server], fleet)
    return [down(router.name, 1, why(server, "dead", router.nids[0]))]


@incident()
def nid_moves(fleet: Fleet) -> list[Alert]:
    """A spare takes over the addresses of a server that was switched off, and then freezes."""
    old, spare = fleet.servers[:2]
    spare.nids = old.nids
    old.off, spare.off = fleet.since(1), [0]
    for node in fleet.clients:
        node.finds("frozen", spare.nids, fleet.since(2))
    return [down(spare.name, len(fleet.clients), why(fleet.clients[0], "frozen", old.nids[0]))]


@incident()
def server_link_down(fleet: Fleet) -> list[Alert]:
    server = fleet.servers[0]
    server.link_down = fleet.since(1)
    server.finds("local", nids(fleet.clients), fleet.since(1))
    for node in fleet.clients:
        node.finds("dead", server.nids[:1], fleet.since(1))
    summary = f"{server.nids[0]} on ib0 is down"
    return [about_itself(server, "InterfaceDown", "critical", summary, **first_interface(server))]


@incident()
def server_cut_off(fleet: Fleet) -> list[Alert]:
    """Its port is up. It blames everyone, and everyone blames it."""
    server, *others = fleet.servers
    lose([server], [*others, *fleet.clients], fleet)
    lose(fleet.clients, [server], fleet)
    return [down("s00", len(fleet.clients), why(fleet.clients[0], "dead", server.nids[0]))]


@incident()
def server_cut_off_from_c_clients(fleet: Fleet) -> list[Alert]:
    keep_c(fleet.clients, fleet)
    server = fleet.servers[0]
    lose([server], fleet.clients, fleet)
    sick = len(server.nids) * len(fleet.clients)
    summary = f"{sick} peers of s00 are sick: suspect that node or its link"
    return [about_itself(server, "ManySickPeers", "critical", summary)]


def sick_server(
    fault: str, name: str, severity: str, symptom: str, text: str, fleet: Fleet
) -> list[Alert]:
    """The server finds the same fault in another server and in some clients."""
    server, other = fleet.servers[:2]
    server.finds(fault, nids([other, *fleet.clients[:20]]), fleet.since(1))
    for node in fleet.clients:
        node.finds(fault, server.nids, fleet.since(1))
    summary = f"{text} from {len(fleet.clients)} node(s)"
    description = why(fleet.clients[0], fault, server.nids[0])
    return [Alert(name, severity, summary, description, {"peer": "s00", "symptom": symptom})]


for _case in (
    ("mtu", "PeerMtu", "critical", "mtu", "s00 differs in MTU"),
    ("starved", "PeerStalled", "warning", "stalled", "LNet on s00 is slow to take messages"),
    ("lossy", "PathDegraded", "warning", "degraded", "The path to s00 is slow or lossy"),
):
    INCIDENTS[f"{_case[0]}_server"] = Incident(partial(sick_server, *_case), 4)


@incident()
def passing_faults(fleet: Fleet) -> list[Alert]:
    """One scrape finds a server lossy, and another server's link breaks once."""
    for node in fleet.clients:
        node.finds("lossy", fleet.servers[0].nids, [1])
    flap(fleet.servers[1], fleet.clients, [2])
    fleet.servers[1].counts("closes", len(fleet.clients), [2], "transport_error")
    return []


@incident()
def full_send_queue(fleet: Fleet) -> list[Alert]:
    server = fleet.servers[0]
    server.finds("local", fleet.clients[0].nids, fleet.since(1))
    summary = "Messages wait or fail on s00 itself"
    return [about_itself(server, "LocalFault", "warning", summary, job="node")]


@incident()
def failing_connections(fleet: Fleet) -> list[Alert]:
    """Each error counts, and a close that was asked for does not."""
    errors = ["transport_error", "protocol_error", "mtu_mismatch", "peer_frozen"]
    errors += [f"{what}_timeout" for what in ("send", "credit", "answer", "echo")]
    rates = dict.fromkeys(["requested", *errors], len(fleet.clients)) | {"local_error": 4}
    for server, (cause, rate) in zip(fleet.servers, rates.items(), strict=False):
        server.counts("closes", rate, fleet.since(1), cause)
    return [
        about_itself(
            server,
            "ConnectionsFailing",
            "warning",
            f"Connections of {server.nids[0]} keep failing",
            **first_interface(server),
        )
        for server in fleet.servers[1 : len(rates)]
    ]


# Clients


@incident()
def six_dead_clients(fleet: Fleet) -> list[Alert]:
    kill(fleet.clients[:6], fleet.servers, fleet)
    return [few_clients(" ".join(nids(fleet.clients[:5])))]


@incident()
def few_sick_clients(fleet: Fleet) -> list[Alert]:
    """One is cut off, one misses one server, one has no link, and one loses connections."""
    cut_off, partly, unplugged, failing = sick = fleet.clients[:4]
    lose([cut_off], fleet.servers, fleet)
    lose([partly], fleet.servers[:1], fleet)
    unplugged.link_down = fleet.since(1)
    unplugged.finds("local", nids(fleet.servers), fleet.since(1))
    failing.counts("closes", 3 * failing.peers, fleet.since(1), "send_timeout")
    return [few_clients(first_five(sick))]


@incident()
def dead_rack(fleet: Fleet) -> list[Alert]:
    kill(fleet.clients[:32], fleet.servers, fleet)
    description = f"Start with: {' '.join(nids(fleet.clients[:5]))}"
    return [Alert("ManySickClients", "warning", "About 32 clients are sick", description)]


@incident()
def rack_without_links(fleet: Fleet) -> list[Alert]:
    rack = fleet.clients[:32]
    for node in rack:
        node.link_down = fleet.since(1)
    description = f"Start with: {first_five(rack)}"
    return [Alert("ManySickClients", "warning", "About 32 clients are sick", description)]


@incident()
def half_the_clients_die(fleet: Fleet) -> list[Alert]:
    kill(fleet.clients[::2], fleet.servers, fleet)
    return [widespread(fleet.servers)]


@incident()
def all_servers_die(fleet: Fleet) -> list[Alert]:
    kill(fleet.servers, fleet.clients, fleet)
    return [widespread(fleet.clients)]


# Links that break, and are resumed without a failed message

FLAPS = range(1, 13, 2)


@incident(15)
def flapping_server(fleet: Fleet) -> list[Alert]:
    flap(fleet.servers[0], fleet.clients, FLAPS)
    return [breaks_often("s00", len(FLAPS))]


@incident(7)
def server_breaks_every_minute(fleet: Fleet) -> list[Alert]:
    flap(fleet.servers[0], fleet.clients, fleet.since(1))
    return [breaks_often("s00", 7)]


@incident(15)
def flapping_server_alone_has_metrics(fleet: Fleet) -> list[Alert]:
    for node in fleet.clients:
        node.no_file = fleet.always
    flap(fleet.servers[0], fleet.clients, FLAPS)
    return [breaks_often("s00", len(FLAPS))]


@incident(15)
def flapping_c_server(fleet: Fleet) -> list[Alert]:
    keep_c(fleet.servers, fleet, timer=True)
    for node in fleet.clients:
        node.finds("unstable", fleet.servers[0].nids, FLAPS)
    return [breaks_often("s00", len(FLAPS))]


@incident(15)
def flapping_clients(fleet: Fleet) -> list[Alert]:
    """One has the timer and uses one server, which has five graver faults to name. One has not."""
    with_timer, without = fleet.clients[:2]
    without.no_file = fleet.always
    flap(with_timer, fleet.servers[:1], FLAPS)
    flap(without, fleet.servers, FLAPS)
    dead = fleet.clients[-5:]
    kill(dead, fleet.servers[:1], fleet)
    return [
        clients_break_often(f"{with_timer.name} {without.nids[0]}"),
        few_clients(" ".join(sorted(nids(dead)))),
    ]


@incident(15)
def clients_crash_one_by_one(fleet: Fleet) -> list[Alert]:
    """Each ends a hold on every server, but no link breaks twice."""
    for minute, client in enumerate(fleet.clients[:12], 1):
        client.off = fleet.since(minute)
        for server in fleet.servers:
            server.finds("held", client.nids, [minute])
            server.counts("holds_expired", 2, [minute])
            server.counts("closes", 2, [minute], "transport_error")
    return []


# The driver and the metrics themselves


@incident()
def driver_bug(fleet: Fleet) -> list[Alert]:
    for node in fleet.clients:
        node.counts("broken_invariants", 1, [1])
    summary = f"The driver has noticed a bug of its own on {len(fleet.clients)} node(s)"
    description = f"Run `o2ibctl report` on: {first_five(fleet.clients)}"
    return [Alert("DriverBug", "warning", summary, description)]


@incident(12)
def migration(fleet: Fleet) -> list[Alert]:
    """Most nodes run the C driver, some with the timer. Two go back to it, and one reboots."""
    keep_c(fleet.clients[20:], fleet)
    keep_c([*fleet.clients[10:20], *fleet.servers], fleet, timer=True)
    rolled_back, uninstalled, rebooted, moved = fleet.clients[:4]
    rolled_back.on_c = uninstalled.on_c = fleet.since(1)
    uninstalled.no_file = fleet.since(2)
    rebooted.off, rebooted.on_c = range(1, 9), [9]
    moved.on_c, moved.no_file = range(8), range(8)
    description = f"Unless that was meant, run `o2ibctl doctor` on: {rolled_back.name}"
    return [Alert("NotLoaded", "info", "1 node(s) have stopped running this driver", description)]


@incident(7)
def metrics_missing(fleet: Fleet) -> list[Alert]:
    """One node loses its file, and the others never had one. Most still run the C driver."""
    keep_c(fleet.clients[40:], fleet)
    lost, labelled, *timed = fleet.clients[:30]
    lost.no_file = fleet.since(1)
    labelled.target_labels["o2ibctl"] = "expected"
    for node in labelled, *timed:
        node.no_file = fleet.always
        node.systemd_collector = node is not labelled
    return [missing("30 node(s) have no", first_five(fleet.clients))]


@incident(6)
def no_metrics_at_all(fleet: Fleet) -> list[Alert]:
    for node in fleet.nodes:
        node.no_file = fleet.always
    return [missing("No node has", "any node")]


@incident(6, passing=["PeerDown"])
def timers_stop(fleet: Fleet) -> list[Alert]:
    """Their last files name a dead server, which must not be believed for ever."""
    for node in fleet.clients:
        node.timer_stops = 1
        node.finds("dead", fleet.servers[0].nids, [1])
    summary = f"The metrics of {len(fleet.clients)} node(s) are old"
    description = f"{UNITS} the clock on: {first_five(fleet.clients)}"
    return [Alert("MetricsStale", "warning", summary, description)]
