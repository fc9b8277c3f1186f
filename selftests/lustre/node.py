# SPDX-License-Identifier: GPL-2.0
"""One guest's LNet: its modules, lnetctl and lctl."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from bed import BedError, Driver, Guest, Result, Skip, parallel, wait_for

SERVICE = 987
TOOLS = ("lnet/utils", "lustre/utils")
LIBRARIES = ("lnet/utils/lnetconfig", "lustre/utils")
PROBE = "/usr/sbin/ko2iblnd-probe"


class Counters(NamedTuple):
    """LNet's node-wide statistics, in the order of its `stats` file."""

    messages: int
    messages_max: int
    errors: int
    sent: int
    received: int
    routed: int
    dropped: int
    sent_bytes: int
    received_bytes: int
    routed_bytes: int
    dropped_bytes: int


class Endpoint(NamedTuple):
    """A connection, as the kernel's connection manager sees it."""

    address: str
    port: int
    peer_address: str
    peer_port: int


def _tools_environment(tree: Path) -> dict[str, str]:
    # The programs in .libs, not libtool's wrappers, which take seconds when emulated.
    path = [f"{tree}/{tools}{sub}" for sub in ("/.libs", "") for tools in TOOLS]
    return {
        "PATH": ":".join([*path, "/usr/local/bin", "/usr/sbin", "/usr/bin"]),
        "LD_LIBRARY_PATH": ":".join(f"{tree}/{library}/.libs" for library in LIBRARIES),
        "LUSTRE": f"{tree}/lustre",
    }


class Node:
    """A guest in which Lustre is installed, with `driver` as its ko2iblnd."""

    def __init__(self, guest: Guest, driver: Driver, *, installed: bool = False) -> None:
        """With `installed`, the guest keeps the modules that it has in /lib/modules."""
        self.guest = guest
        self.driver = driver
        self.nid = f"{guest.ip}@o2ib"
        """The NID by which lst and ping address this node."""
        if not installed:
            guest.use(driver)
        guest.env.update(_tools_environment(guest.lustre))

    def __repr__(self) -> str:
        return f"<{self.driver} node {self.guest.name}>"

    def since(self, release: str) -> bool:
        """Whether the node's Lustre is that release, such as "2.16", or a later one."""
        own = self.guest.system.lustre_version
        return [*map(int, own.split(".")[:2])] >= [*map(int, release.split("."))]

    def needs(self, release: str, feature: str) -> None:
        """Skip the test on a Lustre that is too old for it."""
        if not self.since(release):
            raise Skip(f"Lustre {self.guest.system.lustre_version} has no {feature}")

    # Modules

    def install_shipped_configuration(self) -> None:
        """Install the modprobe.d file and the probe script of Lustre's packages."""
        tree = self.guest.lustre
        self.guest.sh(
            f"install -m 755 {tree}/lustre/scripts/ko2iblnd-probe {PROBE} && "
            f"cp {tree}/lustre/conf/ko2iblnd.conf /etc/modprobe.d"
        )

    def options(self, **modules: str) -> None:
        """Write the site's modprobe.d file: one line of options for each module."""
        lines = [f"options {module} {options}\n" for module, options in modules.items() if options]
        self.guest.write("/etc/modprobe.d/site.conf", "".join(lines))

    def load(self, options: str = "", *, lnet: str = "", libcfs: str = "") -> None:
        """Load the driver and start LNet, with nets only if `lnet` names some."""
        self.options(ko2iblnd=options, lnet=lnet, libcfs=libcfs)
        everything = " --all" if re.search("networks=|ip2nets=", lnet) else ""
        self.guest.sh(f"modprobe ko2iblnd && lnetctl lnet configure{everything}")
        self.prove_driver()

    def unload_driver(self) -> None:
        """Stop LNet and remove the driver; LNet's own modules stay."""
        self.guest.sh(
            "{ [ ! -d /sys/module/lnet_selftest ] || rmmod lnet_selftest; } && "
            "lnetctl lnet unconfigure && rmmod ko2iblnd"
        )

    def prove_driver(self) -> None:
        """Check, from the running module's own symbols, that the right driver is loaded."""
        found = self.guest.sh(
            r"grep -m 1 -o -E ' (o2ib_drv_send|kiblnd_send)\s+\[ko2iblnd\]' /proc/kallsyms"
        )
        if ("kiblnd_send" in found) != (self.driver == "c"):
            raise BedError(f"{self} runs the other driver, which defines {found}")

    def parameter(self, name: str) -> str:
        """Return a module parameter as sysfs shows it."""
        return self.guest.read(f"/sys/module/ko2iblnd/parameters/{name}").strip()

    def set_parameter(self, name: str, value: object) -> None:
        self.guest.write(f"/sys/module/ko2iblnd/parameters/{name}", str(value))

    def threads(self) -> list[str]:
        """Return the names of the driver's threads."""
        names = self.guest.sh("cat /proc/[0-9]*/comm 2>/dev/null || :").split()
        return sorted(name for name in names if name.startswith("kiblnd_"))

    def state(self, file: str) -> Any:
        """Return one of our driver's YAML files in debugfs."""
        return yaml.safe_load(self.guest.read(f"/sys/kernel/debug/ko2iblnd/{file}"))

    def total(self, counter: str) -> int:
        """Return one of our driver's counters, over all interfaces."""
        return sum(interface[counter] for interface in self.state("interfaces")["interfaces"])

    def is_holding(self) -> bool:
        """Whether a broken connection waits to be resumed."""
        return any(peer.get("held_seconds") is not None for peer in self.state("peers")["peers"])

    def cut(self, nid: str) -> None:
        """Fail the queue pairs of our driver's connections to a peer."""
        self.guest.write("/sys/kernel/debug/ko2iblnd/cut", nid)

    # lnetctl

    def lnetctl(self, arguments: str, *, check: bool = True, stdin: str = "") -> Result:
        return self.guest.run(f"lnetctl {arguments}", check=check, stdin=stdin)

    def show(self, arguments: str) -> Any:
        """Run lnetctl and parse what it prints."""
        return yaml.safe_load(self.lnetctl(arguments).out)

    def add_net(self, net: str = "o2ib", link: int = 0, arguments: str = "") -> str:
        """Put eth<link> on a net, and return its NID."""
        self.lnetctl(f"net add --net {net} --if eth{link} {arguments}")
        return f"{self.guest.address(link)}@{net}"

    def interfaces(self, verbosity: int = 1) -> dict[str, dict[str, Any]]:
        """Map each o2ib NID to what `lnetctl net show -v` says of it."""
        nets = self.show(f"net show -v {verbosity}")["net"]
        return {ni["nid"]: ni for net in nets for ni in net["local NI(s)"] if "@o2ib" in ni["nid"]}

    def wait_status(self, nid: str, status: str, timeout: float = 60) -> None:
        """Wait until LNet shows a local interface as "up" or "down"."""
        what = f"{nid} to be {status}"
        wait_for(lambda: self.interfaces(0)[nid]["status"] == status, what, timeout, 0.5)

    def reaches(self, nid: str, arguments: str = "", timeout: int = 30) -> bool:
        """Whether one ping is answered."""
        # The lnetctl of 2.16 refuses --timeout without --source, and then waits as long as LNet.
        refuses = self.since("2.16") and not self.since("2.17") and not arguments
        limit = "" if refuses else f"--timeout {timeout}"
        result = self.lnetctl(f"ping {limit} {arguments} {nid}", check=False)
        return result.ok and f"nid: {nid}" in result.out and "errno" not in result.out

    def ping(self, nid: str, arguments: str = "") -> None:
        """Ping once, which must succeed."""
        if not self.reaches(nid, arguments):
            raise BedError(f"{self} cannot ping {nid}")

    def wait_reachable(self, nid: str, arguments: str = "", timeout: float = 120) -> None:
        wait_for(lambda: self.reaches(nid, arguments, 5), f"{self} to reach {nid}", timeout, 0.5)

    def counters(self) -> Counters:
        # Each read formats the line anew, so a second one finds more if a number has grown a digit.
        line = self.guest.read("/sys/kernel/debug/lnet/stats").splitlines()[0]
        return Counters(*map(int, line.split()))

    def statistics(self) -> dict[str, int]:
        """Return the node-wide counts of `lnetctl stats show`, such as "resend_count"."""
        return dict(self.show("stats show")["statistics"])

    def own_faults(self) -> dict[str, int]:
        """Count, by kind, the failures that LNet has charged to this node's interfaces."""
        charged = re.compile("local_|network_timeout")
        return {k: v for k, v in self.statistics().items() if v and charged.match(k)}

    def failed_messages(self) -> int:
        """Count the failures that the driver has reported to LNet, whoever was charged."""
        charged = re.compile("local_|remote_|network_timeout")
        return sum(count for kind, count in self.statistics().items() if charged.match(kind))

    def health(self) -> int:
        """Return the least health of an o2ib interface, which is 1000 at best."""
        return min(int(ni["health stats"]["health value"]) for ni in self.interfaces(3).values())

    # lctl

    def lctl(self, arguments: str, *, check: bool = True) -> Result:
        return self.guest.run(f"lctl {arguments}", check=check)

    def peer_list(self, net: str = "o2ib") -> list[str]:
        """Return the NIDs of the driver's peers."""
        return re.findall(r"^(\S+@\w+) +\[\d+\]", self.lctl(f"--net {net} peer_list").out, re.M)

    def conn_list(self, net: str = "o2ib") -> list[tuple[str, int]]:
        """Return the peer's NID and the path MTU of each connection."""
        found = re.findall(r"^(\S+@\w+) +mtu (\d+)", self.lctl(f"--net {net} conn_list").out, re.M)
        return [(nid, int(mtu)) for nid, mtu in found]

    def disconnect(self, other: "Node") -> None:
        """Close the connections to `other`, and wait until both sides have let go."""
        self.lctl(f"--net o2ib disconnect {other.nid}")
        wait_for(lambda: not self.endpoints() and not other.endpoints(), "the connections to go")

    def endpoints(self) -> list[Endpoint]:
        """Return the guest's RDMA connections, but for those that lst makes it open to itself."""
        found = []
        for each in json.loads(self.guest.sh("rdma -j resource show cm_id") or "[]"):
            if each["state"] == "CONNECT":
                near, far = (each[end].rsplit(":", 1) for end in ("src-addr", "dst-addr"))
                found.append(Endpoint(near[0], int(near[1]), far[0], int(far[1])))
        return [each for each in found if each.address != each.peer_address]

    def dialled(self) -> list[Endpoint]:
        """Return the connections that this node opened."""
        return [each for each in self.endpoints() if each.peer_port == SERVICE]


def start(
    guests: Iterable[Guest],
    drivers: Sequence[Driver],
    options: str | Mapping[Driver, str] = "",
    *,
    lnet: str = "",
    libcfs: str = "",
    shipped: bool = False,
) -> list[Node]:
    """Put each guest on o2ib through eth0, with its driver.

    `options` are the driver's, for all nodes or by driver. With `shipped`, loading goes
    through Lustre's modprobe.d file and probe script.
    """

    def one(pair: tuple[Guest, Driver]) -> Node:
        node = Node(*pair)
        if shipped:
            node.install_shipped_configuration()
        own = options if isinstance(options, str) else options.get(node.driver, "")
        node.load(own, lnet=lnet, libcfs=libcfs)
        node.add_net()
        return node

    return parallel(one, zip(guests, drivers, strict=True))
