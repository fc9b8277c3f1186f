# SPDX-License-Identifier: GPL-2.0
"""The package's timer under real systemd, and the role that the metrics give a Lustre node."""

import re

import monitoring
from bed import ROUTER, TOP, host, test, wait_for
from lustre import filesystem
from lustre import start as start_lustre
from standin import attach

from ._lustre import routed

SERVICE = "o2ibctl-metrics.service"
DIRECTORY = "/var/lib/prometheus/node-exporter"
PATIENCE = 300
"""Seconds for each step, which an emulated guest on a busy host may need."""
TARGET = """\
[Unit]
Wants=systemd-journald.service
"""


class Systemd:
    """systemd as the first process of a PID namespace in a guest, with only its journal running."""

    def __init__(self, guest):
        self.guest = guest
        guest.sh("mkdir -p /run/systemd/system && mount -t cgroup2 none /sys/fs/cgroup")
        guest.write("/run/systemd/system/bed.target", TARGET)
        # Every service waits for sysinit.target, whose own work would disturb the guest.
        units = "/usr/lib/systemd/system"
        guest.sh(f"rm -rf {units}/{{sysinit,sockets,timers}}.target.wants /etc/systemd/system/*")
        start = "/usr/lib/systemd/systemd --unit=bed.target"
        guest.spawn(f"container=bed exec unshare --pid --fork --mount-proc {start}")
        find = "pgrep --oldest --exact systemd"
        self.pid = wait_for(lambda: guest.run(find, check=False).out.strip(), "systemd's process")
        ready = "test -S /run/systemd/journal/stdout"
        wait_for(lambda: not guest.run(ready, check=False).status, "systemd", PATIENCE, 2)
        self.run("systemctl start systemd-journald.service")

    def run(self, command, check=True):
        enter = f"nsenter --target {self.pid} --pid --mount"
        return self.guest.run(f"{enter} {command}", PATIENCE, check=check).out.strip()

    def show(self, unit, name):
        return self.run(f"systemctl show --value --property={name} {unit}")

    def journal(self):
        return self.run(f"journalctl --quiet --output=cat --unit={SERVICE}")


# Only the stock kernel has PID namespaces.
@test(kernel="stock", spoils=True, timeout=1800, on_request=True)
def under_systemd(bed):
    """The service fails just when it leaves no fresh file, says why, and recovers by itself."""
    guest = bed[0]
    host(TOP / "packaging/build-o2ibctl", "deb", guest.share)
    systemd = Systemd(guest)
    bed.note(systemd.run("systemctl --version").splitlines()[0])

    def fails(reason):
        wait_for(lambda: reason in systemd.journal(), f"'{reason}' in the journal", PATIENCE, 2)
        wait_for(lambda: systemd.show(SERVICE, "ActiveState") == "failed", "failure", PATIENCE)

    def writes(path, loaded):
        line = f"grep -qx 'ko2iblnd_loaded {loaded}' '{path}'"
        wait_for(lambda: not guest.run(line, check=False).status, path, PATIENCE, 2)
        wait_for(lambda: systemd.show(SERVICE, "ActiveState") == "inactive", "success", PATIENCE)

    systemd.run("dpkg --install /share/o2ibctl_*.deb")
    systemd.run("systemctl enable --now o2ibctl-metrics.timer")
    fails("no such directory")

    usual = f"{DIRECTORY}/ko2iblnd.prom"
    guest.sh(f"mkdir -p {DIRECTORY}")
    writes(usual, 0)
    journal = systemd.journal()
    attach(bed, guest).load().up()
    writes(usual, 1)
    assert systemd.journal() == journal
    assert guest.sh(f"stat -c %a {usual}; ls -A {DIRECTORY}") == "644\nko2iblnd.prom"

    # A user who may write there must not claim that the driver is gone.
    guest.sh(f"chmod 777 {DIRECTORY}")
    denied = guest.run(f"setpriv --reuid 65534 o2ibctl metrics -o {usual}", check=False)
    assert (denied.status, denied.err) == (3, "o2ibctl: no permission to read debugfs; be root\n")
    assert guest.sh(f"stat -c %u {usual}") == "0"

    systemd.run(f"mount -t tmpfs -o ro none {DIRECTORY}")
    fails("ead-only file")

    # As an editor on Windows saves it. A shell would read neither the space nor the line's end.
    other = "/srv/text files/ko2iblnd.prom"
    guest.sh("mkdir '/srv/text files'")
    guest.write("/etc/default/o2ibctl", f"O2IBCTL_METRICS={other}\r\n")
    writes(other, 1)

    systemd.run("dpkg --remove o2ibctl")
    assert systemd.show("o2ibctl-metrics.timer", "ActiveState") == "inactive"
    assert not guest.sh("ls -A '/srv/text files'")
    assert "o2ibctl" not in systemd.run("systemctl --failed")


def roles(node):
    """Map each NID that the node's metrics give as a server's to its role."""
    monitoring.Tool(node.guest)
    text = node.guest.sh("o2ibctl metrics --output -")
    return dict(re.findall(r'^ko2iblnd_server_info{nid="(.*)",role="(.*)"} 1$', text, re.M))


@test(lustre=True, kernel="plain")
def server_role(bed):
    """A node is a server while it has targets, even with the C driver. A client never is."""
    client, server = start_lustre(bed, ("rust", "c"))
    filesystem.serve(server)
    filesystem.mount(client, server)
    assert (roles(client), roles(server)) == ({}, {server.nid: "server"})
    filesystem.stop(client, server)
    assert roles(server) == {}


@test(lustre=True, topology=ROUTER)
def router_role(bed):
    """A router gives both its NIDs, and a node that only has routes gives none."""
    end, router, _ = routed(bed, ("rust", "rust", "c"))
    nids = f"{router.guest.address(0)}@o2ib", f"{router.guest.address(1)}@o2ib1"
    assert (roles(end), roles(router)) == ({}, dict.fromkeys(nids, "router"))
