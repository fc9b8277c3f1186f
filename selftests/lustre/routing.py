# SPDX-License-Identifier: GPL-2.0
"""Two nets with routers between them."""

from .node import Node

PROMPT_ROUTER = (
    "tiny_router_buffers=512 small_router_buffers=4096 large_router_buffers=256 "
    "alive_router_check_interval=3 router_ping_timeout=20"
)
"""LNet's options for the fewest buffers. A router starts to forward after the sum of the times."""


def join(*nodes: Node) -> None:
    """Put the first on o2ib and the last on o2ib1, and wait until the others route between them."""
    a, *routers, c = nodes
    a.add_net("o2ib")
    c.nid = c.add_net("o2ib1")
    for router in routers:
        gateways = router.add_net("o2ib", 0), router.add_net("o2ib1", 1)
        router.lnetctl("set routing 1")
        a.lnetctl(f"route add --net o2ib1 --gateway {gateways[0]}")
        c.lnetctl(f"route add --net o2ib --gateway {gateways[1]}")
    a.wait_reachable(c.nid)
    c.wait_reachable(a.nid)
