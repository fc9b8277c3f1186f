# SPDX-License-Identifier: GPL-2.0
"""The build finds the vendor's RDMA stack that belongs to the kernel, and compiles for it."""

import re
import shutil
import subprocess
from pathlib import Path

from bed import NO_GUESTS, Bed, Skip, builds, host, kernels, test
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

# Each is a header, a regular expression and its replacement.
HEADER_EDITS = (
    # Fields that all of NVIDIA's releases add, of types that the kernel does not have there.
    ("rdma_cm.h", r"u8 rnr_retry_count;", r"\g<0> enum ib_rnr_timeout min_rnr_timer;"),
    ("ib_verbs.h", r"struct ib_srq_attr \{", r"struct ib_nvmf_srq_attr { u64 count; }; \g<0>"),
    ("ib_verbs.h", r"u32\s+srq_limit;", r"\g<0> struct ib_nvmf_srq_attr nvmf;"),
    # Release 5.8 has no kernel_cap_flags, even on a kernel whose own headers do.
    ("ib_verbs.h", r"u64\s+kernel_cap_flags;", ""),
    ("ib_verbs.h", r"\bkernel_cap_flags", "device_cap_flags"),
    ("ib_verbs.h", r"IBK_SG_GAPS_REG", "IB_DEVICE_SG_GAPS_REG"),
)


def mock_stack(kernel: kernels.Kernel) -> Path:
    """Return the kernel's own RDMA headers, changed as a vendor's are. They cannot be run."""

    def lay_out(top: Path) -> None:
        shutil.copytree(kernel.build / "source/include/rdma", top / "include/rdma")
        for name, pattern, replacement in HEADER_EDITS:
            header = top / "include/rdma" / name
            text, count = re.subn(pattern, replacement, header.read_text())
            assert count, pattern
            put(header, text)
        put(top / "include/linux/compat-2.6.h", COMPAT)
        # The build looks for this word. The symbols themselves stay the kernel's.
        put(top / "Module.symvers", "0x00000000\trdma_resolve_addr.mock\tmock\tEXPORT_SYMBOL\t\n")

    return builds.product("ofed", (kernel, Path(__file__).read_text()), lay_out)


@test(topology=NO_GUESTS, cases={"native": "plain", "portable": "stock"}, timeout=1200)
def compiles_for_a_vendors_headers(bed: Bed, name: str) -> None:
    """Debian's kernel has IBT, so the build also checks the entry point's landing pad."""
    kernel = kernels.system(lustre=False, only=name).kernel
    if kernel.stack:
        raise Skip("the other tests compile for the real stack")
    module = builds.module(kernels.System(kernel), "standin", f"OFED={mock_stack(kernel)}")
    assert host("modinfo", "-F", "rdma_stack", module) == "vendor\n"
    # On the kernel's own stack this function is empty.
    code = host("objdump", "--disassemble=o2ib_conn_param_set_rnr_timer", module)
    assert re.search(r"mov +%\w+,0x\w+\(%rdi\)", code), code
