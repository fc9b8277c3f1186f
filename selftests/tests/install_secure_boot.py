# SPDX-License-Identifier: GPL-2.0
"""Secure Boot, from the firmware through shim, GRUB and Debian's signed kernel to both drivers."""

import re
from dataclasses import replace

from bed import TOP, host, test
from install import scratch
from lustre import Counters, start

from ._site import MODULES, SLOW, lustre_site, serves

STATISTICS = (
    *("msgs_alloc", "msgs_max", "errors"),
    *(f"{way}_{unit}" for unit in ("count", "length") for way in ("send", "recv", "route", "drop")),
)


@test(**SLOW | {"kernel": "stock"})
def signed_module_loads_and_unsigned_gives_way(bed):
    """The key is made by install.md's command, and has also signed Lustre's modules."""
    guest, keys = bed[0], scratch(bed)
    manual = (TOP / "Documentation/install.md").read_text()
    host("sh", "-c", re.search(r"^openssl req .*?site\.der$", manual, re.M | re.S)[0], cwd=keys)
    usage = host("openssl", "x509", "-in", keys / "site.der", "-noout", "-ext", "extendedKeyUsage")
    assert "Code Signing" in usage
    host("cp", keys / "site.key", keys / "site.der", guest.share)

    guest.hardware = replace(guest.hardware, secure_boot=keys / "site.der")
    guest.reboot()
    assert "Secure boot enabled" in guest.sh("dmesg")
    node = lustre_site(guest)
    # Under lockdown, LNet's own file of counters in debugfs cannot be opened.
    node.counters = lambda: Counters(*map(node.statistics().get, STATISTICS))
    (peer,) = start([bed[1]], ["c"])
    guest.sh(
        "for name in libcfs lnet lnet_selftest ko2iblnd; do\n"
        f"  file={MODULES}/updates/$name.ko; cp --remove-destination $(realpath $file) $file\n"
        f"  {MODULES}/build/scripts/sign-file sha256 /share/site.key /share/site.der $file\n"
        "done"
    )
    install = f"{TOP}/scripts/install-module install {guest.module('rust')}"

    guest.sh(install, timeout=600)
    serves(node, "c", peer)
    guest.wait_log("using Lustre's C driver.*Key was rejected.*sign it")

    guest.sh(f"SIGN_KEY=/share/site.key SIGN_CERT=/share/site.der {install}", timeout=600)
    serves(node, "rust", peer)
