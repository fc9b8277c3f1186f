# SPDX-License-Identifier: GPL-2.0
"""A client with no free memory, with the C driver as control."""

import re
import time

from bed import test
from exhaust import exhausted
from lustre import filesystem, start
from lustre.exerciser import Exerciser
from lustre.filesystem import MIB, MOUNT
from lustre.pressure import keep_resident, kills, out_of_memory

DRIVERS = {"rust": "rust", "c": "c"}
DROP_LOCKS = "lctl set_param ldlm.namespaces.*.lru_size=clear"
PATIENCE = 100
"""Seconds for one step. A bulk transfer that is lost takes this long to time out."""


# The C driver is no control here: LNet allocates for each arrival, and with C waits for memory.
@test(lustre=True)
def bulk_is_fetched(bed):
    """With nothing free but the kernel's reserves, LNet still answers a server's GETs."""
    # On mlx5 the C driver lowers a connection's credits to 31, and each held PUT keeps one.
    nodes = start(bed, ("rust", "c"), "peer_credits=64 conns_per_peer=4")
    client, server = (Exerciser(node, 0) for node in nodes)
    assert server.run(client.node.nid, "get", MIB).good == 1
    with exhausted(bed[0]):
        # LNet keeps a record of each of these, which leaves it none to use again.
        assert server.run(client.node.nid, "put", 1, 56, depth=56, timeout=1).unanswered == 56
        report = server.run(client.node.nid, "get", MIB, 16, depth=8)
    assert (report.good, report.wrong) == (16, 0)


def mounted(bed, driver):
    client, server = start(bed, (driver, "c"))
    filesystem.serve(server)
    filesystem.mount(client, server)
    # In 2.17.0 this shrinker traps any task in reclaim if its list empties, with either driver.
    client.lctl("set_param osc.*.enable_page_cache_shrink=0", check=False)
    client.guest.sh(f"head -c {8 * MIB} /dev/urandom >/run/data")
    keep_resident(client.guest, "bash", "cmp", "dd", "lctl", "sync", "tail")
    return client, server


def timed(guest, command):
    began = time.monotonic()
    guest.sh(command, PATIENCE)
    return round(time.monotonic() - began, 1)


@test(lustre=True, kernel="plain", cases=DRIVERS, timeout=900, on_request=True)
def reconnects_and_writes(bed, driver):
    """Four times over, the client connects anew, writes 8 MiB and reads it back."""
    client, server = mounted(bed, driver)
    guest = client.guest
    with out_of_memory(guest):
        for turn in range(4):
            steps = (
                f"lctl --net o2ib disconnect {server.nid}",
                f"dd if=/run/data of={MOUNT}/{turn} bs=1M conv=fsync",
                DROP_LOCKS,
                f"cmp /run/data {MOUNT}/{turn}",
            )
            seconds = [timed(guest, step) for step in steps]
            bed.note(f"disconnect, write, unlock, read: {seconds} s; {kills(guest)} kills")
            assert sum(seconds) < PATIENCE
    filesystem.stop(client, server)


@test(lustre=True, kernel="plain", cases=DRIVERS, timeout=600, on_request=True, spoils=True)
def writeback_after_idling(bed, driver):
    """Pages that stayed dirty for 20 idle seconds are written out once memory has run out."""
    client, server = mounted(bed, driver)
    guest = client.guest
    guest.write("/proc/sys/vm/dirty_writeback_centisecs", "0")
    guest.write("/proc/sys/vm/dirty_background_bytes", str(64 * MIB))
    guest.write("/proc/sys/vm/dirty_bytes", str(128 * MIB))

    def dirty():
        return int(client.lctl("get_param -n osc.*.cur_dirty_bytes").out)

    # The first write brings the grant. A file that fills an RPC would leave at once.
    guest.sh(f"dd if=/run/data of={MOUNT}/first bs=1M conv=fsync")
    guest.sh(f"split -b 512K /run/data {MOUNT}/part")
    time.sleep(20)
    assert dirty() == 8 * MIB
    began = time.monotonic()
    with out_of_memory(guest):
        timed(guest, f"sync {MOUNT}/part*")
        bed.note(f"written {time.monotonic() - began:.1f} s after memory began to run out")
    assert dirty() == 0
    filesystem.drop_caches(client)
    guest.sh(f"cat {MOUNT}/part* | cmp - /run/data")
    assert not re.findall(".*Request sent has (?:timed out|failed).*", guest.dmesg())
    filesystem.stop(client, server)


@test(lustre=True, kernel="plain", cases=DRIVERS)
def debug_log_is_kept(bed, driver):
    """With memory plentiful, what LNet logs of each arrival stays in its debug log."""
    nodes = start(bed, (driver, "c"))
    receiver, sender = map(Exerciser, nodes)
    assert sender.run(receiver.node.nid, "put", 1).good == 1
    usual = receiver.node.lctl("get_param -n debug").out.strip() or "0"
    receiver.node.guest.sh("lctl set_param debug=+net debug_mb=64 && lctl clear")
    assert sender.run(receiver.node.nid, "get", 1, 1000).good == 1000
    kept = receiver.node.guest.sh("lctl dk | grep -c 'lnet_parse().*GET - for me'")
    receiver.node.lctl(f"set_param debug='{usual}'")
    assert int(kept) >= 1000
