# SPDX-License-Identifier: GPL-2.0
"""Booting as a server does under Secure Boot: OVMF, then Debian's signed shim, GRUB and kernel."""

import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path

from .util import Skip, host

CODE = Path("/usr/share/OVMF/OVMF_CODE_4M.secboot.fd")
VARIABLES = CODE.with_name("OVMF_VARS_4M.ms.fd")
SHIM = Path("/usr/lib/shim/shimx64.efi.signed")
GRUB = Path("/usr/lib/grub/x86_64-efi-signed/grubx64.efi.signed")


def secure_boot(direct: Sequence[str], certificate: Path, work: Path) -> list[str]:
    """Turn QEMU's arguments for a direct boot into those for this one.

    `certificate` is enrolled as the machine owner's key. The disk and the firmware's store are
    made in `work`.
    """
    if not (all(path.exists() for path in (CODE, SHIM, GRUB)) and shutil.which("virt-fw-vars")):
        raise Skip("needs OVMF, shim and GRUB, which `make test-install` installs")
    arguments = list(direct)

    def take(option: str) -> str:
        index = arguments.index(option)
        del arguments[index]
        return arguments.pop(index)

    disk, store = work / "disk", work / "variables"
    for name in "BOOT", "debian":
        (disk / "EFI" / name).mkdir(parents=True, exist_ok=True)
    shutil.copy(SHIM, disk / "EFI/BOOT/BOOTX64.EFI")
    shutil.copy(GRUB, disk / "EFI/BOOT/grubx64.efi")
    shutil.copy(take("-kernel"), disk / "vmlinuz")
    shutil.copy(take("-initrd"), disk / "initrd")
    script = f"linux /vmlinuz {take('-append')}\ninitrd /initrd\nboot\n"
    (disk / "EFI/debian/grub.cfg").write_text(script)
    enrol = ("--add-mok", str(uuid.uuid4()), certificate)
    host("virt-fw-vars", "--input", VARIABLES, "--output", store, *enrol)
    return [
        *arguments,
        *("-machine", "q35,smm=on", "-global", "driver=cfi.pflash01,property=secure,value=on"),
        *("-drive", f"if=pflash,format=raw,readonly=on,file={CODE}"),
        *("-drive", f"if=pflash,format=raw,file={store}"),
        *("-drive", f"if=virtio,format=raw,readonly=on,file=fat:{disk}"),
    ]
