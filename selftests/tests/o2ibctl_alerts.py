# SPDX-License-Identifier: GPL-2.0
"""The alert rules, on generated series. promtool evaluates them."""

from bed import NO_GUESTS, test
from fleet import promtool
from fleet.incidents import INCIDENTS
from fleet.model import Fleet

# Clients, servers, and NIDs of each server.
LARGE = 2000, 40, 1
SMALL = 100, 10, 2
ALWAYS_LARGE = {"dead_server", "six_dead_clients", "metrics_missing"}
# promtool lets a query hold 10,000 samples, where Prometheus allows 50 million. That is too few
# for two reports from each of 2,000 clients, or for a break counted on every one of them.
NEVER_LARGE = {
    *("two_dead_servers", "all_servers_die", "server_cut_off"),
    *("passing_faults", "flapping_server", "server_breaks_every_minute"),
}


def require(incident, size):
    fleet = Fleet(*size, incident.minutes)
    promtool.require_alerts(fleet, incident.script(fleet), incident.passing)


@test(topology=NO_GUESTS, cases={name: name for name in INCIDENTS}, timeout=900)
def incident(_bed, name):
    """An incident raises just its alerts, with their texts."""
    require(INCIDENTS[name], LARGE if name in ALWAYS_LARGE else SMALL)


@test(
    topology=NO_GUESTS,
    cases={k: v for k, v in INCIDENTS.items() if k not in NEVER_LARGE},
    timeout=900,
    on_request=True,
)
def large_fleet(_bed, incident):
    """The same with 2,000 clients and 40 servers."""
    require(incident, LARGE)


@test(topology=NO_GUESTS)
def every_alert_is_tested(_bed):
    scripts = [(each.script, Fleet(*SMALL, each.minutes)) for each in INCIDENTS.values()]
    raised = {alert.name for script, fleet in scripts for alert in script(fleet)}
    assert raised == promtool.alert_names()
