# SPDX-License-Identifier: GPL-2.0
"""The finished module: its symbols, its stack traces, and what it refuses to load beside."""

import lzma
import re
import shutil
from dataclasses import replace

import lustre
import standin
from bed import NO_GUESTS, TOP, Skip, host, test, wait_for
from install import put, scratch

from ._standin import TRACING

NEIGHBOUR = """//! Another Rust module.
kernel::macros::module! { type: Neighbour, name: "neighbour", description: "", license: "GPL", }
struct Neighbour;
impl kernel::Module for Neighbour {
    fn init(_: &'static kernel::ThisModule) -> kernel::error::Result<Self> {
        kernel::pr_info!("formatted by the kernel's core: {:5}\\n", 42);
        Ok(Self)
    }
}
"""


def is_portable(module):
    return host("modinfo", "-F", "rust_build", module).strip() == "portable"


@test()
def exports_nothing(bed):
    """No symbol of ours can clash with another module's."""
    module = bed[0].module()
    symbols = host("nm", module)
    assert " o2ib_drv_send\n" in symbols
    assert "__ksymtab_" not in symbols
    if is_portable(module):
        assert not re.findall(r" [A-Z] _[RZ]\w+", symbols)


@test()
def leaves_no_file_behind(bed):
    """On RHEL 8 the usual call removes only an empty directory from debugfs."""
    guest = bed[0]
    before = guest.sh("ls /sys/kernel/debug")
    guest.load()
    assert "ko2iblnd" in guest.sh("ls /sys/kernel/debug")
    guest.unload()
    assert guest.sh("ls /sys/kernel/debug") == before


@test()
def stack_trace_is_readable(bed):
    """The kernel unwinds from a sleep inside our code to the thread's start."""
    guest = bed[0]
    standin.start(bed)
    pid = guest.sh("pgrep -x kiblnd_connd")
    if not guest.run(f"test -e /proc/{pid}/stack", check=False).ok:
        raise Skip("the kernel has no CONFIG_STACKTRACE")
    trace = wait_for(lambda: guest.read(f"/proc/{pid}/stack"), "connd to sleep")
    bed.note(trace)
    frames = re.findall(r"\] (\S+)\+0x\S+( \[ko2iblnd\])?", trace)
    ours = [name for name, module in frames if module]
    assert ours
    assert "kthread" in [name for name, _ in frames[len(ours) :]]
    if is_portable(guest.module()):
        assert re.fullmatch(r"os::thread::Thread::spawn::run(\.\d+)?", ours[-1])


@test(timeout=1200, kernel="plain")
def portable_build_loads_beside_other_rust(bed):
    """Our own core works while a module that uses the kernel's is loaded."""
    system, top = bed[0].system, scratch(bed)
    if is_portable(bed[0].module()):
        raise Skip("this kernel runs no Rust of its own")
    put(top / "Kbuild", "obj-m := neighbour.o\n")
    put(top / "neighbour.rs", NEIGHBOUR)
    host("make", "-C", system.kernel.build, f"M={top}")
    shutil.copy(top / "neighbour.ko", bed[0].share)
    bed[0].sh("insmod /share/neighbour.ko")
    bed[0].wait_log("core:    42")
    bed[0].system = replace(system, variables=("PORTABLE=1",))
    assert is_portable(bed[0].module())
    a, b = standin.start(bed)
    a.put(b.nid, 1 << 20).check()
    b.put(a.nid, 1 << 20).check()


@test()
def unload_waits_for_senders(bed):
    """LNet does not pin the module for a send, so unloading waits for every preempted task."""
    guest = bed[0]
    if "CONFIG_TASKS_RCU=y" not in (guest.system.kernel.build / ".config").read_text():
        raise Skip("this kernel preempts no task, and its own unloading waits for the running ones")
    guest.load()
    guest.write(f"{TRACING}/kprobe_events", "p:unload/waits synchronize_rcu_tasks\n")
    guest.write(f"{TRACING}/events/unload/enable", "1")
    guest.sh("rmmod ko2iblnd")
    assert " rmmod-" in guest.read(f"{TRACING}/trace")
    guest.write(f"{TRACING}/events/unload/enable", "0")
    guest.write(f"{TRACING}/kprobe_events", "")


def load_edited(guest, name, old, new):
    """Load a copy of a module in which one field of its information differs."""
    path = guest.sh(f"readlink -f $(modinfo -n {name})")
    if not path.startswith("/"):
        raise Skip(f"{name} is built into this kernel")
    with (lzma.open if path.endswith(".xz") else open)(path, "rb") as file:
        data = file.read()
    assert old in data
    copy = guest.share / f"{name}.ko"
    copy.write_bytes(data.replace(old, new))
    host("strip", "--strip-debug", copy)  # This drops any signature.
    needs = guest.sh(f"modinfo -F depends {name}").replace(",", " ")
    guest.sh(f"{f'modprobe -a {needs} && ' if needs else ''}insmod /share/{copy.name}")


def assert_refused(guest, line):
    assert not guest.run("modprobe ko2iblnd", check=False).ok
    guest.wait_log(f"ko2iblnd: not loading: {line}")
    assert "ko2iblnd" not in guest.read("/proc/modules")


@test(spoils=True)
def refuses_another_rdma_stack(bed):
    """An rdma_cm from outside the kernel's tree is refused by name, though its symbols match."""
    guest = bed[0]
    guest.use("standin")
    if "rdma_cm" not in guest.read("/proc/modules"):
        raise Skip("rdma_cm is built into this kernel")
    guest.sh("rmmod rdma_ucm rdma_cm")
    load_edited(guest, "rdma_cm", b"intree=Y", b"vendor=Y")
    assert_refused(guest, "built for in-tree rdma_cm, but this kernel runs out-of-tree rdma_cm")


@test(lustre=True, cases={"version": "version", "sources": "srcversion"})
def refuses_another_lnet(bed, field):
    """An LNet of another version or source is refused by name, though its symbols match."""
    guest = lustre.Node(bed[0], "rust").guest
    right = guest.sh(f"modinfo -F {field} lnet")
    wrong = "9" * len(right)
    load_edited(guest, "lnet", f"{field}={right}".encode(), f"{field}={wrong}".encode())
    assert_refused(guest, f"built for .*lnet.*{right}.*, but this kernel runs .*lnet.*{wrong}")


@test(topology=NO_GUESTS)
def header_probes_suit_gcc_8(_bed):
    """RHEL 8's compiler expands macros, such as `linux`, in `__has_include(<...>)`."""
    sources = "".join(path.read_text() for path in (TOP / "bindings").glob("*.[ch]"))
    assert set(re.findall(r"__has_include\s*\(\s*(.)", sources)) == {'"'}
