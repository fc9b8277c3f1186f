# SPDX-License-Identifier: GPL-2.0
"""The driver's own instructions stay under a ceiling, and steady traffic allocates nothing."""

from bed import test
from commands.bench import own
from commands.bench.rigs import End

# For both nodes together. Lower a ceiling when a change leaves room under it.
CEILINGS = {
    "put-256": 7_000,
    "put-4k": 7_300,
    "put-16k": 7_800,
    "get-64k": 11_500,
    "put-1m": 35_000,
    "get-1m": 29_000,
    # With 32 in flight, the host's speed decides how many completions share a wake-up.
    "put-256-x32": 7_000,
    "put-4k-x32": 7_300,
}


@test(kernel="plain", profiled=True)
def instructions(bed):
    costs = own.measure(bed, [End("standin", "peer_credits=32")] * 2, list(CEILINGS))
    bed.note(", ".join(f"{name} {cost.instructions:,.0f}" for name, cost in costs.items()))
    for name, cost in costs.items():
        # Far fewer would mean that the count has lost sight of the driver.
        assert CEILINGS[name] / 4 < cost.instructions <= CEILINGS[name], (name, cost)
    allocating = {name: cost.allocators for name, cost in costs.items() if cost.allocations}
    assert not allocating, allocating
