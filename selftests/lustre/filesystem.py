# SPDX-License-Identifier: GPL-2.0
"""A Lustre file system on the in-memory back end, which needs no disks."""

from pathlib import Path

from bed import Guest, Skip

from .node import Node

NAME = "bed"
MOUNT = "/run/lustre"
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


def has_servers(tree: Path) -> bool:
    return (tree / "lustre/osd-wbcfs/osd_wbcfs.ko").exists()


def can_serve(guest: Guest) -> bool:
    return has_servers(guest.lustre)


def serve(server: Node) -> None:
    """Start a management and metadata target and one object target."""
    if not can_serve(server.guest):
        raise Skip("needs a Lustre tree built with its servers and the wbcfs back end")
    server.guest.sh("modprobe -a osd_wbcfs mgs mdt lod mdd osp ofd lustre", timeout=300)
    for kind in ("MDT", "OST"):
        server.guest.sh(
            f"mkdir -p /run/{kind} && OSD_WBC_TGT_TYPE={kind} OSD_WBC_INDEX=0 "
            f"OSD_WBC_PRIMARY_MDT=1 OSD_WBC_FSNAME={NAME} OSD_WBC_MGS_NID={server.nid} "
            f"mount.lustre lustre-wbcfs /run/{kind}",
            timeout=300,
        )
    server.lctl("set_param mdt.*.identity_upcall=NONE")


def mount(client: Node, server: Node) -> None:
    """Mount the server's file system at MOUNT."""
    command = f"modprobe lustre && mkdir -p {MOUNT} && mount.lustre {server.nid}:/{NAME} {MOUNT}"
    client.guest.sh(command, timeout=300)


def drop_caches(client: Node) -> None:
    """Make the next read come over the network."""
    client.guest.sh("sync && lctl set_param ldlm.namespaces.*.lru_size=clear")
    client.guest.write("/proc/sys/vm/drop_caches", "3")


def stop(client: Node, server: Node) -> None:
    client.guest.sh(f"umount {MOUNT}", timeout=300)
    server.guest.sh("umount /run/MDT /run/OST", timeout=300)


def unload(guest: Guest) -> None:
    """Remove the file system's modules, which keep LNet running."""
    guest.sh(
        "for name in lustre ofd osp mdd lod mdt mgs osd_wbcfs mgc lfsck lmv mdc lov osc lquota "
        "fid fld ptlrpc obdclass; do [ ! -d /sys/module/$name ] || rmmod $name; done",
        timeout=300,
    )


def read_back(client: Node, server: Node) -> None:
    """Write files of many shapes, and check what comes back over the network."""
    # Before 2.16 a client refuses direct I/O that is not aligned, and 2.16.1 cuts it into
    # bulks that a later server does not expect.
    files = {k: v for k, v in FILES.items() if client.since("2.17") or "unaligned" not in k}
    serve(server)
    mount(client, server)
    guest = client.guest
    guest.sh(f"head -c {16 * MIB} /dev/urandom >/run/data")

    for name, (size, calls, offset, direct) in files.items():
        guest.sh(
            f"dd if=/run/data of={MOUNT}/{name} bs={size} count={calls} seek={offset} "
            f"oflag=seek_bytes{',direct' if direct else ''} conv=fsync"
        )
    drop_caches(client)
    before = client.counters().received_bytes
    for name, (size, calls, offset, direct) in files.items():
        guest.sh(
            f"dd if={MOUNT}/{name} of=/run/back bs={size} skip={offset} "
            f"iflag=skip_bytes{',direct' if direct else ''} && "
            f"head -c {size * calls} /run/data | cmp - /run/back"
        )
    total = sum(size * calls for size, calls, *_ in files.values())
    assert client.counters().received_bytes - before >= total
    guest.sh("rm /run/data /run/back")
    stop(client, server)
    # Lustre repeats an RPC whose checksum is wrong, which would hide a fault of ours.
    assert "checksum" not in (guest.dmesg() + server.guest.dmesg()).lower()
