# SPDX-License-Identifier: GPL-2.0
"""The build names each wrong input, and its remedy, in one line and before compiling."""

import shutil

from bed import NO_GUESTS, host, test
from install import checkout, make, output, put, refusal

RELEASE = "6.12.0-site"


def inputs(top):
    """Lay out a kernel, a Lustre and an OFED, as far as the check looks at them."""
    rustc = host("rustc", "--version").strip()
    files = {
        "kernel/.config": "CONFIG_RUST=y\nCONFIG_INFINIBAND_ADDR_TRANS=y\n"
        f'CONFIG_RUSTC_VERSION_TEXT="{rustc}"\n',
        "kernel/Makefile": "modules:\n\t@echo compiling for $(LUSTRE) and $(OFED)\n",
        "kernel/Module.symvers": "0x0\tkmalloc\n",
        "kernel/include/generated/utsrelease.h": f'#define UTS_RELEASE "{RELEASE}"\n',
        "kernel/rust/libcore.rmeta": "",
        "kernel/rust/libkernel.rmeta": "",
        "kernel/rust/libmacros.so": "",
        "lustre/config.h": "",
        "lustre/config.status": f'S["LINUX_OBJ"]="{top}/original"\n',
        "lustre/Module.symvers": "0x0\tlnet_register_lnd\tlnet/lnet/lnet\n",
        "lustre/lnet/lnet/lnet.ko": f"\0vermagic={RELEASE} SMP\0",
        "ofed/include/rdma/ib_verbs.h": "",
        "ofed/Module.symvers": "0x0\trdma_resolve_addr\trdma_cm\n",
    }
    files["original/.config"] = files["kernel/.config"]
    for name, text in files.items():
        put(top / name, text)
    return {"KDIR": "kernel", "LUSTRE": "lustre", "OFED": "ofed"}


def remove(name):
    def change(top):
        path = top / name
        shutil.rmtree(path) if path.is_dir() else path.unlink()

    return change


def edit(name, old, new):
    return lambda top: put(top / name, (top / name).read_text().replace(old, new))


def given(**variables):
    return lambda _: variables


def without_rdma(top):
    edit("kernel/.config", "CONFIG_INFINIBAND_ADDR_TRANS=y", "")(top)
    return {"OFED": ""}


MISTAKES = {
    "no-headers": (remove("kernel"), "not a kernel build directory", "KDIR="),
    "no-rust": (edit("kernel/.config", "RUST=y", "RUST=n"), "without CONFIG_RUST", "use one"),
    "no-rdma": (without_rdma, "no RDMA connection manager", "INFINIBAND_ADDR_TRANS"),
    "kernel-unbuilt": (remove("kernel/Module.symvers"), "not built", "run make"),
    "no-metadata": (remove("kernel/rust"), "metadata", "scripts/rust-metadata"),
    "no-macros": (remove("kernel/rust/libmacros.so"), "libmacros.so", "scripts/rust-metadata"),
    "no-rustc": (given(RUSTC="absent-rustc"), "cannot run absent-rustc", "install"),
    "other-rustc": (edit("kernel/.config", "rustc 1.", "rustc 0."), "with 'rustc 0.", "RUSTC="),
    "no-bindgen": (given(BINDGEN="absent-bindgen"), "cannot run absent-bindgen", "install"),
    "no-lustre": (remove("lustre"), "no directory lustre", "LUSTRE="),
    "not-lustre": (given(LUSTRE="kernel"), "not a Lustre tree", "LUSTRE="),
    "two-lustres": (given(LUSTRE="lustre:lustre"), "colon", "one directory"),
    "space": (given(KDIR="my kernel"), "space", "one directory"),
    "lustre-unconfigured": (remove("lustre/config.h"), "not built", f"for Linux {RELEASE}"),
    "lustre-unbuilt": (remove("lustre/Module.symvers"), "not built", f"for Linux {RELEASE}"),
    "lustre-no-module": (remove("lustre/lnet/lnet"), "no lnet.ko", f"for Linux {RELEASE}"),
    "lustre-other-kernel": (
        edit("lustre/lnet/lnet/lnet.ko", RELEASE, "6.1.0"),
        f"built for Linux 6.1.0, not {RELEASE}",
        "rebuild",
    ),
    "lustre-other-config": (
        edit("original/.config", "CONFIG_RUST=y", "CONFIG_RUST=y\nCONFIG_LOCKDEP=y"),
        "another configuration",
        "rebuild",
    ),
    "ofed-no-headers": (remove("ofed/include"), "ib_verbs.h", "OFED="),
    "ofed-unbuilt": (remove("ofed/Module.symvers"), "Module.symvers", "build that OFED"),
}


@test(topology=NO_GUESTS)
def good_inputs_reach_kbuild_as_absolute_paths(bed):
    top = checkout(bed)
    assert f"compiling for {top}/lustre and {top}/ofed" in output(make(top, **inputs(top)))


@test(topology=NO_GUESTS, cases=MISTAKES)
def refused(bed, mistake):
    change, wrong, remedy = mistake
    top = checkout(bed)
    variables = inputs(top) | (change(top) or {})
    diagnosis, _, advice = refusal(make(top, **variables)).partition("; ")
    assert wrong in diagnosis
    assert remedy in advice
