# SPDX-License-Identifier: GPL-2.0
"""The faults. Each lasts for `seconds`, and then repairs what it broke."""

import time
from collections.abc import Callable
from random import Random

from bed import Guest
from lustre.network import outage
from strict import Adapter, Event

from .members import Pair

type Fault = Callable[[Pair, Guest, float, Random], None]

SLOW_VERBS = ("create_cq", "create_qp", "modify_qp", "destroy_qp", "destroy_cq", "dereg_mr")
FAILING_VERBS = (*SLOW_VERBS, "map_sg", "map_mr_sg", "post_send", "post_recv", "poll_cq")


def disconnects(pair: Pair, guest: Guest, seconds: float, _: Random) -> None:
    for _repeat in range(3):
        pair.disconnect(guest)
        time.sleep(seconds / 6)


def link_flap(_pair: Pair, guest: Guest, seconds: float, _: Random) -> None:
    guest.carrier(0, up=False)
    time.sleep(seconds)
    guest.carrier(0, up=True)


def packet_loss(pair: Pair, guest: Guest, seconds: float, random: Random) -> None:
    percent, seed = random.choice((1, 5, 25)), random.getrandbits(31)
    with pair.links[guest.index](f"loss {percent}% seed {seed}"):
        time.sleep(seconds)


def cuts(pair: Pair, guest: Guest, seconds: float, _: Random) -> None:
    for _repeat in range(3):
        pair.cut(guest)
        time.sleep(seconds / 6)


def silence(pair: Pair, _guest: Guest, seconds: float, _: Random) -> None:
    with outage(*pair.links):
        time.sleep(seconds)


def net_deletion(pair: Pair, guest: Guest, seconds: float, _: Random) -> None:
    pair.net_down(guest)
    time.sleep(seconds)
    pair.net_up(guest)


def device_removal(_pair: Pair, guest: Guest, seconds: float, _: Random) -> None:
    guest.delete_rdma()
    time.sleep(seconds)
    guest.add_rdma()


def module_reload(pair: Pair, guest: Guest, seconds: float, _: Random) -> None:
    pair.net_down(guest)
    guest.sh("rmmod ko2iblnd")
    time.sleep(seconds)
    pair.load(guest)
    pair.net_up(guest)


def failed_queue_pairs(_pair: Pair, guest: Guest, seconds: float, random: Random) -> None:
    adapter = Adapter(guest)
    adapter.flush()
    if random.getrandbits(1):
        adapter.event(Event.QP_FATAL, "qp")
    time.sleep(seconds)


def troubled_verbs(pair: Pair, guest: Guest, seconds: float, random: Random) -> None:
    adapter = Adapter(guest)
    adapter.delay(random.choice(SLOW_VERBS), 0.5)
    adapter.fail(random.choice(FAILING_VERBS), random.randint(1, 3))
    disconnects(pair, guest, seconds, random)
    adapter.calm()


def adapter_reset(_pair: Pair, guest: Guest, seconds: float, random: Random) -> None:
    adapter = Adapter(guest)
    if guest.adapter in ("irdma", "bnxt_re", "qedr"):
        adapter.fail("dereg_mr")
    adapter.unplug(under_rtnl=bool(random.getrandbits(1)), pause=random.choice((0, 0.5)))
    time.sleep(seconds)
    guest.add_rdma()


ANYWHERE: tuple[Fault, ...] = (disconnects,)
OURS_ONLY: tuple[Fault, ...] = (
    link_flap,
    packet_loss,
    cuts,
    silence,
    net_deletion,
    device_removal,
    module_reload,
)
"""The C driver cannot lose its device while LNet is up, and soft-RoCE may need that to recover."""
STRICT_ONLY: tuple[Fault, ...] = (failed_queue_pairs, troubled_verbs, adapter_reset)
"""These need the strict adapter, and are also for our driver only."""
