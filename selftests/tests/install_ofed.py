# SPDX-License-Identifier: GPL-2.0
"""The build finds the vendor's RDMA stack that belongs to the kernel, and compiles for it."""

import shutil
import subprocess
from pathlib import Path

from bed import NO_GUESTS, Bed, builds, host, kernels, test
from install import checkout, make, output, put, refusal

RELEASE = "5.14.0-2.el9.x86_64"
TREES = "usr/src/ofa_kernel"
CORE = """
    .section .modinfo; .asciz "srcversion=AB12"
    .section __ksymtab; __ksymtab_rdma_resolve_addr: .long 0
    .section __kcrctab, "a"; .long 0x11
"""


def node(bed: Bed, *options: str) -> Path:
    """Return a checkout that is also the root of a node with a vendor's ib_core."""
    top = checkout(bed)
    options = ("X86_64", "INFINIBAND_ADDR_TRANS", *options)
    put(top / "kernel/.config", "".join(f"CONFIG_{option}=y\n" for option in options))
    put(top / "kernel/Module.symvers", "0x0\tkmalloc\n")
    put(top / "kernel/include/generated/utsrelease.h", f'#define UTS_RELEASE "{RELEASE}"\n')
    put(top / "kernel/Makefile", "modules:\n\t@echo with $(OFED) $(IB_CORE_SRCVERSION).\n")
    put(top / "portable/vendor/pinned-init")
    put(top / "scripts/check-hardening", "#!/bin/sh\n")
    core = top / f"lib/modules/{RELEASE}/extra/ib_core.ko"
    core.parent.mkdir(parents=True)
    subprocess.run(["as", "-o", core], input=CORE, text=True, check=True)
    host("depmod", "-b", top, RELEASE)
    return top


def tree(top: Path, name: str, checksum: int) -> Path:
    path = top / TREES / name
    put(path / "include/rdma/ib_verbs.h")
    put(path / "Module.symvers", f"{checksum:#010x}\trdma_resolve_addr\trdma_cm\n")
    return path


def build(top: Path, **variables: object) -> subprocess.CompletedProcess[str]:
    return make(top, KDIR="kernel", LUSTRE="none", SYSROOT=top, **variables)


@test(topology=NO_GUESTS)
def found_by_symbol_versions(bed: Bed) -> None:
    """The tree of an earlier kernel is taken if it agrees with the installed modules."""
    top = node(bed, "MODVERSIONS")
    wrong = tree(top, f"x86_64/{RELEASE}", 0x12)
    (top / TREES / "default").symlink_to(wrong)
    assert "install its development package" in refusal(build(top))
    assert "are not those of" in refusal(build(top, OFED=wrong))
    right = tree(top, "x86_64/5.14.0-1.el9.x86_64", 0x11)
    assert f"with {right} AB12." in output(build(top))


@test(topology=NO_GUESTS)
def found_by_name_without_symbol_versions(bed: Bed) -> None:
    top = node(bed)
    (top / TREES / "default").symlink_to(tree(top, "x86_64/5.14.0-1.el9.x86_64", 0))
    assert "install its development package" in refusal(build(top))
    right = tree(top, f"x86_64/{RELEASE}", 0)
    assert f"with {right} AB12." in output(build(top))
    shutil.rmtree(top / "lib")
    assert "with ." in output(build(top))


# Unlike the kernel's, it does not show objtool that the function's address is taken.
COMPAT = """
#include <linux/kconfig.h>
#include <linux/compiler_types.h>
#include <linux/module.h>
#undef module_init
#define module_init(start) \\
    static int __init wrapper(void) { return start(); } \\
    int init_module(void) __attribute__((alias("wrapper"), copy(wrapper)));
"""


@test(topology=NO_GUESTS, kernel="stock", timeout=1200)
def compiles_for_a_vendors_module_init(bed: Bed) -> None:
    """On a kernel with IBT, where the build checks that the entry point keeps its landing pad."""
    kernel = kernels.kernel("stock")
    assert "CONFIG_X86_KERNEL_IBT=y" in (kernel.build / ".config").read_text()

    def lay_out(top: Path) -> None:
        (headers,) = kernel.build.parent.glob("*-common/include/rdma")
        shutil.copytree(headers, top / "include/rdma")
        put(top / "include/linux/compat-2.6.h", COMPAT)
        symbols = (kernel.build / "Module.symvers").read_text().splitlines(keepends=True)
        core = "".join(each for each in symbols if "drivers/infiniband/core/" in each)
        put(top / "Module.symvers", core.replace("drivers/infiniband/core/", "vendor/"))

    ofed = builds.product("ofed", (kernel, COMPAT), lay_out)
    module = builds.module(kernels.System(kernel), "standin", f"OFED={ofed}")
    assert host("modinfo", "-F", "rdma_stack", module) == "vendor\n"
