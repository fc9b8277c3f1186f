# SPDX-License-Identifier: GPL-2.0
"""Interfaces that sites have and a fresh guest has not, and links that lose everything."""

from collections.abc import Iterator
from contextlib import contextmanager

from bed import Guest, parallel, wait_for

UNDISTURBED = "delay 0 loss 0 rate 100gbit"


def add_dummy(guest: Guest, name: str, address: str, device: str | None = None) -> None:
    """Add an interface that leads nowhere, with a soft-RoCE device if one is named."""
    rdma = f" && rdma link add {device} type rxe netdev {name}" if device else ""
    # Left in state "unknown", it would count as down with the C driver.
    steps = f"link add {name} up type dummy\nlink set {name} state up\n"
    guest.sh(f"ip -batch - <<<'{steps}address add {address}/24 dev {name}'{rdma}")


def add_bond(guest: Guest, members: tuple[str, ...], devices: dict[str, str]) -> None:
    """Move eth0's address to an active-backup bond0. `devices` maps soft-RoCE to interfaces."""
    guest.delete_rdma()
    steps = ["address flush dev eth0", "link add bond0 type bond mode active-backup miimon 100"]
    for member in members:
        steps += [f"link set {member} down", f"link set {member} master bond0"]
    steps += ["link set bond0 mtu 9000 up", f"address add {guest.ip}/16 dev bond0"]
    guest.run("ip -batch -", stdin="\n".join(steps) + "\n")
    wait_for(lambda: guest.read("/sys/class/net/bond0/operstate") == "up\n", "the bond")
    for device, interface in devices.items():
        guest.sh(f"rdma link add {device} type rxe netdev {interface}")


@contextmanager
def silenced(guest: Guest, link: int = 0) -> Iterator[None]:
    """Lose all that the guest sends on eth<link>, while the link stays up."""
    guest.sh(f"tc qdisc add dev eth{link} root netem loss 100%")
    yield
    guest.sh(f"tc qdisc del dev eth{link} root")


class Shaper:
    """Disturbs what a guest sends on eth<link>.

    Soft-RoCE fails a queue pair that sends while a qdisc is added, so make this before any traffic.
    """

    def __init__(self, guest: Guest, link: int = 0) -> None:
        self._guest = guest
        self._qdisc = f"dev eth{link} root netem limit 100000"
        guest.sh(f"tc qdisc add {self._qdisc}")

    def apply(self, rule: str = UNDISTURBED) -> None:
        """Apply a netem rule, or by default none."""
        self._guest.sh(f"tc qdisc change {self._qdisc} {rule}")

    @contextmanager
    def __call__(self, rule: str) -> Iterator[None]:
        """Apply a netem rule meanwhile."""
        self.apply(rule)
        yield
        self.apply()


class PromptShaper(Shaper):
    """Keeps tc running. Starting it takes a busy guest seconds, which would stretch an outage."""

    def __init__(self, guest: Guest, link: int = 0) -> None:
        super().__init__(guest, link)
        self._show = f"qdisc show dev eth{link}"
        self._tc = guest.spawn("tc -batch -")

    def apply(self, rule: str = UNDISTURBED) -> None:
        self._tc.send(f"qdisc change {self._qdisc} {rule}\n{self._show}\n")
        self._tc.readline()


@contextmanager
def outage(*ends: Shaper) -> Iterator[None]:
    """Lose all that these ends of a link send meanwhile, while the link stays up."""
    parallel(lambda end: end.apply("loss 100%"), ends)
    yield
    parallel(lambda end: end.apply(), ends)
