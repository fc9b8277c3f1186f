# SPDX-License-Identifier: GPL-2.0
"""Packages of a kernel, a Lustre and an RDMA stack, as far as DKMS and our scripts look at them."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from . import fake_module, put
from .sandbox import Sandbox

OURS = {"implementation": "rust", "lnet_core": "lustre", "lustre_version": "2.16.0"}
OUR_MAKEFILE = """\
all:
\t@[ ! -e /broken ] || { echo 'error: the compiler is broken'; exit 1; }
\techo $(KERNELRELEASE) `modinfo -k $(KERNELRELEASE) -F version obdclass ib_core` >>/builds
\tcp /mnt/ours.ko ko2iblnd.ko
"""


def kernel(node: Sandbox, release: str) -> str:
    """Publish a kernel with its headers, and return the package's name."""
    files = Path(tempfile.mkdtemp(dir=node.top))
    top = files / "usr/lib/modules" / release
    put(top / "build/.config")
    put(top / "build/include/generated/utsrelease.h", f'#define UTS_RELEASE "{release}"\n')
    fake_module(top / "kernel/ib_core.ko", release, intree="Y", version="0")
    hooks = f"depmod {release} && /etc/kernel/postinst.d/dkms {release}"
    node.publish(f"kernel-{release}", "1", files, hooks)
    return f"kernel-{release}"


def _dkms(
    node: Sandbox, name: str, version: str, modules: list[str], sources: Mapping[str, str]
) -> str:
    files = Path(tempfile.mkdtemp(dir=node.top))
    top = files / f"usr/src/{name}-{version}"
    conf = f"PACKAGE_NAME={name}\nPACKAGE_VERSION={version}\nAUTOINSTALL=yes\nMAKE=true\n"
    for index, module in enumerate(modules):
        fake_module(top / f"{module}.ko", "any", version=version)
        conf += f"BUILT_MODULE_NAME[{index}]={module}\nDEST_MODULE_LOCATION[{index}]=/extra\n"
    for path, text in {"dkms.conf": conf, **sources}.items():
        put(top / path, text)
    after = f"for k in `ls /lib/modules`; do dkms install --force {name}/{version} -k $k; done"
    node.publish(name, version, files, after, f"dkms remove {name}/{version} --all")
    return name


def lustre(node: Sandbox, version: str) -> str:
    """Publish a Lustre that DKMS installs, and return the package's name."""
    sources = {
        "config.h": f'#define LUSTRE_VERSION_STRING "{version}"\n',
        "lnet/include/lnet/lib-lnet.h": "",
    }
    return _dkms(node, "lustre-client", version, ["lnet", "obdclass", "ko2iblnd"], sources)


def rdma_stack(node: Sandbox, version: str) -> str:
    """Publish a vendor's RDMA stack that DKMS installs, and return the package's name."""
    return _dkms(node, "mlnx-ofed-kernel", version, ["ib_core"], {})


def compiler(node: Sandbox) -> None:
    """Have our DKMS package copy a module, and list in /builds what was installed at the time."""
    fake_module(node.share / "ours.ko", "any", None, **OURS)
    put(node.share / "ours.mk", OUR_MAKEFILE)
    node.sh("""echo "MAKE_ARGS='-f /mnt/ours.mk'" >/etc/default/ko2iblnd-rust""")


def driver(node: Sandbox, release: str) -> str:
    """Return the driver that depmod has chosen for a kernel: "rust" or "c"."""
    return node.sh(f"modinfo -k {release} -F implementation ko2iblnd") or "c"


def leftovers(node: Sandbox) -> str:
    """List what is ours outside DKMS's tree and the settings."""
    places = "/usr/lib/modules /usr/lib/modprobe.d /etc/depmod.d /usr/sbin /usr/src"
    return node.sh(
        f"find {places} -name '*ko2iblnd-r*' 2>/dev/null || :\n"
        "find /usr/lib -maxdepth 1 -name 'ko2iblnd*'"
    )
