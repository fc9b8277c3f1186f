# SPDX-License-Identifier: GPL-2.0
"""The check of the finished module fails for each protection that is missing."""

import subprocess

from bed import NO_GUESTS, TOP, BedError, builds, kernels, test
from install import put, scratch

X86 = (
    "X86_64 MITIGATION_RETPOLINE MITIGATION_RETHUNK MITIGATION_SLS X86_KERNEL_IBT CALL_PADDING "
    "UNWINDER_ORC UNWINDER_FRAME_POINTER"
)
HARDENED_X86 = """
    .fill 16, 1, 0x90
    .type f, @function
f:  endbr64
1:  push %rbp
    mov %rsp, %rbp
    mov $f, %r11
2:  call __x86_indirect_thunk_r11
    pop %rbp
3:  jmp __x86_return_thunk
    .fill 16, 1, 0x90
    .type init_module, @function
init_module: endbr64 # init
    int3
    .section .ibt_endbr_seal
    .section .orc_unwind_ip; .long 1b - .
    .section .retpoline_sites; .long 2b - .
    .section .return_sites; .long 3b - .
"""
ARM64 = "ARM64 ARM64_PTR_AUTH_KERNEL ARM64_BTI_KERNEL SHADOW_CALL_STACK"
HARDENED_ARM64 = """
    .arch armv8.5-a
    .type f, @function
f:  bti c
    str x30, [x18], #8
    paciasp
    stp x29, x30, [sp, #-16]!
    ret
    .data; .quad f
"""
ON_X86 = ("x86_64", X86, HARDENED_X86)
ON_ARM64 = ("aarch64", ARM64, HARDENED_ARM64)
DAMAGE = {
    "retpolines": (ON_X86, "call __x86_indirect_thunk_r11", "call *%r11"),
    "return thunks": (ON_X86, "jmp __x86_return_thunk", "ret; int3"),
    "straight-line": (ON_X86, "jmp __x86_return_thunk", "ret; nop"),
    "IBT": (ON_X86, "endbr64", "nop"),
    "IBT landing": (ON_X86, "endbr64 # init", "nop"),
    "unsealed IBT": (ON_X86, ".ibt_endbr_seal", ".ibt_endbr_seal; .long init_module - ."),
    "padding": (ON_X86, ".fill 16", ".fill 15"),
    "unwind data": (ON_X86, ".long 1b - .", ""),
    "frame pointers": (ON_X86, "mov %rsp, %rbp", ""),
    "list of returns": (ON_X86, ".long 3b - .", ""),
    "list of retpolines": (ON_X86, ".long 2b - .", ".long 1b - ."),
    "vector registers": (ON_X86, "pop %rbp", "movaps %xmm0, (%rdi)"),
    "red zone": (ON_X86, "pop %rbp", "mov %rdi, -8(%rsp)"),
    "code model": (ON_X86, "mov $f, %r11", "mov g@GOTPCREL(%rip), %r11"),
    "any code": (ON_X86, ", @function", ", @object"),
    "signed return": (ON_ARM64, "paciasp", ""),
    "BTI": (ON_ARM64, "bti c", ""),
    "shadow call stack": (ON_ARM64, "str x30, [x18], #8", ""),
    "from vector": (ON_ARM64, "ret", "ldr q0, [x0]"),
}


def check(kdir, module):
    command = (TOP / "scripts/check-hardening", kdir, module)
    return subprocess.run(command, text=True, capture_output=True, check=False)


@test(topology=NO_GUESTS, cases={name.replace(" ", "-"): name for name in DAMAGE})
def missing(bed, name):
    """Code that passes is refused, in a line that names the protection, once that is taken out."""
    (machine, options, hardened), old, new = DAMAGE[name]
    top = scratch(bed)
    config = "".join(f"CONFIG_{option}=y\n" for option in options.split())
    put(top / ".config", config + "CONFIG_FUNCTION_PADDING_BYTES=16\n")

    def verdict(source):
        assemble = ("llvm-mc", f"--arch={machine.replace('_', '-')}", "--filetype=obj", "-o")
        subprocess.run((*assemble, top / "m.ko"), input=source, text=True, check=True)
        return check(top, top / "m.ko")

    assert not verdict(hardened).stderr
    refused = verdict(hardened.replace(old, new))
    assert refused.returncode
    (line,) = refused.stderr.splitlines()
    assert name in line


@test(topology=NO_GUESTS, on_request=True, timeout=1200)
def compiler_that_ignores_the_options_fails_the_build(bed):
    """The real module, compiled without two of the kernel's options, does not get built."""
    system = kernels.System(kernels.kernel("stock"))
    undo = "KRUSTFLAGS=-Zfunction-return=keep -Zcf-protection=none"
    try:
        builds.module(system, "standin", undo)
    except BedError as error:
        assert "return thunks" in str(error)
        assert "IBT landing pads" in str(error)
    else:
        raise AssertionError("the module was built")
