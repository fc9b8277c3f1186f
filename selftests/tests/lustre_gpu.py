# SPDX-License-Identifier: GPL-2.0
"""A mounted client reads into GPU memory, whoever sends the data."""

from bed import ROUTER, parallel, release, test
from lustre import filesystem
from lustre.filesystem import KIB, MIB, MOUNT
from lustre.gpu import MEMORY, Gpu

from ._lustre import load, routed

# The size of a file, and of the read.
PAGES = [(n, n) for n in (4 * KIB, 16 * KIB, 32 * KIB, MIB + 16 * KIB)] + [(20 * KIB, MIB)]
# The C driver, as the client, copies these with the CPU.
TAILS = [(1, 4 * KIB), (3976, 4 * KIB), (3977, 4 * KIB), (MIB + 100, 2 * MIB)]
OPTIONS = {"lustre": True, "kernel": "plain", "timeout": release.TIMEOUT}


def reads(gpu, client, server):
    guest = client.guest
    gpu.load()
    filesystem.serve(server)
    filesystem.mount(client, server)
    for size, asked in PAGES + (TAILS if client.driver != "c" else []):
        guest.sh(f"head -c {size} /dev/urandom >/run/data && cp /run/data {MOUNT}/{size}")
        filesystem.drop_caches(client)
        assert gpu.transfer("read", f"{MOUNT}/{size}", asked) == size
        guest.sh(f"cmp -n {size} /run/data {MEMORY}")
    # The GPU still holds the last file.
    assert gpu.transfer("write", f"{MOUNT}/written", 16 * KIB) == 16 * KIB
    guest.sh(f"cmp -n {16 * KIB} /run/data {MOUNT}/written")
    filesystem.stop(client, server)


def looped_back(node):
    return node.nid in node.peer_list()


@test(
    cases={
        "control": ("c", "c"),
        "ours": ("rust", "rust"),
        "from-c": ("rust", "c"),
        "from-release": ("rust", "release"),
    },
    **OPTIONS,
)
def direct(bed, kinds):
    """Every byte reaches the GPU. Only another driver's messages need the way through loopback."""
    gpu = Gpu(bed[0])
    client, server = nodes = parallel(lambda n: load(*n), zip(bed, kinds, strict=True))
    parallel(lambda node: node.add_net(), nodes)
    reads(gpu, client, server)
    assert looped_back(client) == (kinds[0] != kinds[1])


@test(
    topology=ROUTER,
    cases={
        "ours": ("rust", "rust", "rust"),
        "our-router-from-c": ("rust", "rust", "c"),
        "c-router": ("rust", "c", "rust"),
        "release-router": ("rust", "release", "c"),
    },
    **OPTIONS,
)
def through_a_router(bed, kinds):
    """The same where the last hop is a router, which alone decides how the data travels."""
    gpu = Gpu(bed[0])
    client, _, server = routed(bed, kinds)
    reads(gpu, client, server)
    assert looped_back(client) == (kinds[1] != "rust")
