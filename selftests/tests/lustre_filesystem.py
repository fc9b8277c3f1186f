# SPDX-License-Identifier: GPL-2.0
"""A real file system over the driver, as client and as server of a C node."""

from bed import test
from lustre import filesystem, start

KIB = 1 << 10
MIB = 1 << 20
# Name: bytes in each call, calls, offset in the file, and whether it bypasses the cache.
FILES = {
    "large": (4 * MIB, 4, 0, False),
    "small": (100, 7, 0, False),
    "direct": (MIB, 4, 0, True),
    "direct-small": (4 * KIB, 8, 0, True),
    "direct-unaligned": (MIB + 4321, 3, 777, True),
    "direct-tiny-unaligned": (1001, 5, 13, True),
}


@test(lustre=True, kernel="plain", cases={"client": ("rust", "c"), "server": ("c", "rust")})
def reads_back(bed, drivers):
    client, server = start(bed, drivers)
    filesystem.serve(server)
    filesystem.mount(client, server)
    guest = client.guest
    guest.sh(f"head -c {16 * MIB} /dev/urandom >/run/data")

    for name, (size, calls, offset, direct) in FILES.items():
        guest.sh(
            f"dd if=/run/data of={filesystem.MOUNT}/{name} bs={size} count={calls} seek={offset} "
            f"oflag=seek_bytes{',direct' if direct else ''} conv=fsync"
        )
    filesystem.drop_caches(client)
    before = client.counters().received_bytes
    for name, (size, calls, offset, direct) in FILES.items():
        guest.sh(
            f"dd if={filesystem.MOUNT}/{name} of=/run/back bs={size} skip={offset} "
            f"iflag=skip_bytes{',direct' if direct else ''} && "
            f"head -c {size * calls} /run/data | cmp - /run/back"
        )
    total = sum(size * calls for size, calls, *_ in FILES.values())
    assert client.counters().received_bytes - before >= total
    guest.sh("rm /run/data /run/back")
    filesystem.stop(client, server)
    # Lustre repeats an RPC whose checksum is wrong, which would hide a fault of ours.
    assert "checksum" not in (guest.dmesg() + server.guest.dmesg()).lower()
