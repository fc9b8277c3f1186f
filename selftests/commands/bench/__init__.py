# SPDX-License-Identifier: GPL-2.0
"""This driver and the C driver, side by side in interleaved rounds."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from random import Random

from bed import Bed, BedError, builds, kernels, qemu
from bed.guest import Hardware
from bed.kernels import System
from bed.runner import session
from bed.util import choices, number, say, setting

from . import plot
from .footprint import depth, footprint
from .results import Results
from .rigs import MIB, WORKLOADS, End, Workload, rig
from .sampling import DRIVER_COUNTERS, MESSAGE_COUNTERS, Sample, sample

# On rxe the C driver cannot connect at twice this depth.
C_TUNED = "peer_credits=64 peer_credits_hiw=32 credits=1024 ntx=2048 fmr_pool_size=2048"
DEPTHS = (128, 255)
FOOTPRINT_ROUNDS = 3


def _figures(workload: Workload, rate: float, samples: Sequence[Sample]) -> dict[str, float]:
    def total(*names: str) -> float:
        return sum(each.get(name, 0) for each in samples for name in names)

    if not rate:
        raise BedError(f"no traffic flowed in {workload}")
    figures = {
        "rpcs_per_second": rate,
        "context_switches_per_rpc": total("context_switches") / rate,
    }
    if workload.size:
        figures["mib_per_second"] = rate * workload.size / MIB
    if messages := total(*MESSAGE_COUNTERS):
        figures["messages_per_rpc"] = (
            messages / rate / sum(MESSAGE_COUNTERS[0] in s for s in samples)
        )
        figures |= {f"{name}_per_message": total(name) / messages for name in DRIVER_COUNTERS}
    return figures


class Plan:
    """What to measure, from the variables given to make."""

    def __init__(self, system: System) -> None:
        both = f"peer_credits=32 {setting('OPTIONS', '')}".strip()
        driver: builds.Driver = "rust" if system.lustre else "standin"
        ours = End(driver, f"{both} {setting('RUST_OPTIONS', '')}".strip())
        rows = {"rust-rust": (ours, ours)}
        self.ends = {"rust": ours, "rust-srq": End(driver, f"{ours.options} use_srq=1")}
        if system.lustre:
            c, tuned = End("c", both), End("c", setting("C_TUNED", C_TUNED))
            rows = {"c-c": (c, c), "control": (c, c), "c-tuned": (tuned, tuned), **rows}
            rows |= {"rust-c": (ours, c), "c-rust": (c, ours)}
            self.ends = {"c": c, **self.ends}
        if variant := setting("VARIANT", ""):
            rows["variant"] = (End(driver, f"{ours.options} {variant}"),) * 2
        self.rows: Mapping[str, Sequence[End]] = {row: rows[row] for row in choices("ROWS", rows)}
        self.workloads = choices("WORKLOADS", WORKLOADS) if self.rows else []
        self.rounds = number("ROUNDS", 5)
        self.milliseconds = number("SAMPLE_MS", 1000)
        # Whoever names workloads is tuning them, and has no use for the rest.
        os.environ.setdefault("FOOTPRINT", "none" if setting("WORKLOADS", "") else "*")
        self.ends = {name: self.ends[name] for name in choices("FOOTPRINT", self.ends)}
        if not self.workloads and not self.ends:
            raise BedError("ROWS, WORKLOADS and FOOTPRINT leave nothing to measure")

    def everyone(self) -> list[End]:
        return [*self.ends.values(), *(end for ends in self.rows.values() for end in ends)]


def _one_row(bed: Bed, plan: Plan, row: str, results: Results) -> None:
    def watch(seconds: float) -> list[Sample]:
        return bed.each(lambda guest: sample(guest, seconds))

    pair = rig(bed, plan.rows[row])
    pair.up()
    if not pair.connect():
        raise BedError(f"the nodes of row {row} cannot connect")
    for name in plan.workloads:
        workload = WORKLOADS[name]
        # A second holds too few of the largest transfers.
        seconds = plan.milliseconds / 1000 * (2 if workload.size == MIB else 1)
        rate, samples = pair.measure(workload, partial(watch, seconds))
        results.add(results.rates[name], row, _figures(workload, rate, samples))
    pair.close()


def _rates(bed: Bed, plan: Plan, results: Results) -> None:
    results.rates = {name: {row: {} for row in plan.rows} for name in plan.workloads}
    random = Random(0)
    for done in range(plan.rounds if plan.workloads else 0):
        for row in random.sample(list(plan.rows), len(plan.rows)):
            start = time.monotonic()
            _one_row(bed, plan, row, results)
            rates = [series[row]["rpcs_per_second"][-1] for series in results.rates.values()]
            shown = " ".join(f"{rate:6.0f}" for rate in rates)
            took = time.monotonic() - start
            say(f"round {done + 1}/{plan.rounds} {row:<10}{shown} RPC/s ({took:.0f} s)")


def _footprints(bed: Bed, plan: Plan, results: Results) -> None:
    for _ in range(min(plan.rounds, FOOTPRINT_ROUNDS)):
        for name, end in plan.ends.items():
            say(f"footprint of {name}")
            results.add(results.footprint, name, footprint(bed, end))
    for name in sorted(plan.ends.keys() - {"rust-srq"}):
        say(f"deep queues of {name}")
        results.depths[name] = {credits: depth(bed, plan.ends[name], credits) for credits in DEPTHS}


def _setup(bed: Bed, plan: Plan) -> dict[str, object]:
    system, cpus = bed[0].system, bed[0].hardware.cpus
    how = "emulated" if qemu.accelerator(system.kernel) == "tcg" else "KVM"
    model = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    core = "the stand-in core: with no Lustre (LUSTRE=), this driver is measured alone"
    if system.lustre:
        config = (system.lustre / "config.h").read_text()
        core = " ".join(["Lustre", *re.findall(r'LUSTRE_VERSION_STRING "(.*)"', config)])
    return {
        "host": f"{model}, {os.process_cpu_count()} CPUs",
        "guests": f"two {how} {cpus}-CPU guests, Linux {system.kernel.release}, {bed.fabric}",
        "core": core,
        "samples": f"{plan.rounds} rounds of {plan.milliseconds} ms",
        **{
            f"options of {row}": " | ".join(dict.fromkeys(end.options for end in ends))
            for row, ends in plan.rows.items()
        },
    }


def main() -> None:
    kernel = kernels.chosen("plain")
    system = kernels.best_system(kernel, only=kernel)
    plan = Plan(system)
    for end in plan.everyone():
        builds.modules_directory(system, end.driver)
    results = Results({})
    with session("bench", system, Hardware(number("CPUS", 1), memory=2048)) as bed:
        _rates(bed, plan, results)
        _footprints(bed, plan, results)
        results.setup = _setup(bed, plan)
    out = bed.logs
    results.save(out)
    print(results.text())
    plot.draw(results, out / "bench.png")
    print(f"\nbench.txt, bench.json and bench.png are in {out}")
