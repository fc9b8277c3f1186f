# SPDX-License-Identifier: GPL-2.0
"""A Lustre file system on the in-memory back end, which needs no disks."""

from bed import Skip

from .node import Node

NAME = "bed"
MOUNT = "/run/lustre"


def serve(server: Node) -> None:
    """Start a management and metadata target and one object target."""
    if not (server.guest.lustre / "lustre/osd-wbcfs/osd_wbcfs.ko").exists():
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
