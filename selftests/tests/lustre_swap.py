# SPDX-License-Identifier: GPL-2.0
"""Changing the driver under a mounted, busy file system, as Documentation/install.md says."""

import re
import time

from bed import TOP, test
from lustre import filesystem, start

# Counts the rounds in which a file, partly written and wholly read past the cache, was right.
WORK = f"""
set -e
for ((round = 1; ; round++)); do
    head -c 2M /dev/urandom >/run/data
    dd if=/run/data of={filesystem.MOUNT}/file bs=1M count=1 conv=fsync status=none
    dd if=/run/data of={filesystem.MOUNT}/file bs=16k skip=64 seek=64 oflag=direct status=none
    dd if={filesystem.MOUNT}/file bs=1M iflag=direct status=none | cmp - /run/data
    echo $round >/run/round.new && mv /run/round.new /run/round
    [ ! -e /run/enough ] || break
done
"""


def procedure():
    manual = (TOP / "Documentation/install.md").read_text()
    return re.findall(r"## Change the driver while mounted.*?```sh\n(.*?)```", manual, re.S)[
        0
    ].replace("ib0", "eth0")


@test(lustre=True, kernel="plain", timeout=1500)
def while_mounted(bed):
    """Each node goes from C to ours and back. No call fails, and nobody is evicted."""
    client, server = start(bed, ("c", "c"))
    filesystem.serve(server)
    filesystem.mount(client, server)
    client.guest.write("/run/round", "0")
    work = client.guest.spawn(WORK)

    def progress():
        goal = "$(($(</run/round) + 2))"
        client.guest.sh(f"goal={goal}; until (($(</run/round) >= goal)); do sleep 0.5; done", 300)

    progress()
    for node, driver in (client, "rust"), (server, "rust"), (client, "c"), (server, "c"):
        # That stands for installing or removing the package.
        node.guest.use(driver)
        node.driver = driver
        began = time.monotonic()
        node.guest.sh(f"set -e\n{procedure()}", 300)
        changed = time.monotonic() - began
        node.prove_driver()
        node.guest.use(driver)  # A strict adapter need forgive the C driver no longer.
        progress()
        role = "client" if node is client else "server"
        bed.note(f"{role} to {driver}: {changed:.0f} s, {time.monotonic() - began:.0f} s to go on")
    client.guest.write("/run/enough", "")
    work.wait(300)
    assert "evict" not in (client.guest.dmesg() + server.guest.dmesg()).lower()
    filesystem.stop(client, server)
