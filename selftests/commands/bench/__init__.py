# SPDX-License-Identifier: GPL-2.0
"""This driver and the C driver, side by side in interleaved rounds."""

import os
import re
from pathlib import Path

from bed import Bed, builds, kernels, qemu
from bed.guest import Hardware
from bed.runner import session, sessions
from bed.util import number, say

from . import costs, own, plot, rates, stalls
from .footprint import depth, footprint
from .plan import Plan
from .results import Results

DEPTHS = (128, 255)
FOOTPRINT_ROUNDS = 3


def _footprints(bed: Bed, plan: Plan, results: Results) -> None:
    for _ in range(min(plan.rounds, FOOTPRINT_ROUNDS)):
        for name, end in plan.ends.items():
            say(f"footprint of {name}")
            results.add(results.footprint, name, footprint(bed, end, plan.rest_seconds))
    for name in sorted(plan.ends.keys() & {"c", "rust"}):
        say(f"deep queues of {name}")
        results.depths[name] = {credits: depth(bed, plan.ends[name], credits) for credits in DEPTHS}


def _costs(system: kernels.System, plan: Plan, results: Results) -> None:
    measures = {"instructions": costs.instructions, "crossings": costs.crossings}
    for name in plan.costs:
        hardware = Hardware(counted=name == "instructions", profiled=name == "own")
        with session("bench", system, hardware) as bed:
            for row in (row for row in plan.rows if row != "c-tuned"):
                say(f"counting for {row}: {name}")
                ends = plan.rows[row]
                if name == "own":
                    results.add_own(row, own.measure(bed, ends, plan.operations))
                else:
                    found = measures[name](bed, ends, plan.operations)
                    results.costs.setdefault(name, {})[row] = found


def _stalls(system: kernels.System, plan: Plan, results: Results, out: Path) -> None:
    for name, end, scene in plan.stalls:
        say(f"stalls of {name}: {scene}")
        results.setup["stalls"] = f"1-CPU guests, strict adapter {stalls.adapter()}"
        results.setup[f"options of stalls {name}"] = end.options or "none"
        results.stalls.setdefault(name, {})[scene] = stalls.measure(system, name, end, scene)
        results.save(out)


def _setup(bed: Bed, plan: Plan) -> dict[str, object]:
    system, cpus = bed[0].system, bed[0].hardware.cpus
    how = "emulated" if qemu.accelerator(system.kernel) == "tcg" else "KVM"
    model = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    core = "the stand-in core: with no Lustre (LUSTRE=), this driver is measured alone"
    if system.lustre:
        core = f"Lustre {system.lustre_version}"
    fabric = f"strict adapter {bed.adapter}" if bed[0].adapter else bed.fabric
    setup: dict[str, object] = {
        "host": f"{model}, {os.process_cpu_count()} CPUs",
        "guests": f"two {how} {cpus}-CPU guests, Linux {system.kernel.release}, {fabric}",
        "core": core,
        **{
            f"options of {row}": " | ".join(dict.fromkeys(end.options for end in ends))
            for row, ends in plan.rows.items()
        },
        **{f"options of footprint {name}": end.options for name, end in plan.ends.items()},
    }
    if plan.ends and plan.rest_seconds:
        setup["rest after load"] = f"{plan.rest_seconds} s"
    if plan.workloads and plan.delay_ms:
        setup["delay for rates"] = f"{plan.delay_ms} ms each way"
    return setup


def main() -> None:
    kernel = kernels.chosen("plain")
    system = kernels.best_system(kernel, only=kernel)
    plan = Plan(system)
    for end in plan.everyone():
        builds.modules_directory(system, end.driver)
    cpus = number("CPUS", 1)
    with session("bench", system, Hardware(cpus, memory=plan.footprint_mib)) as bed:
        results = Results(_setup(bed, plan))
        _footprints(bed, plan, results)
    out = bed.logs
    _costs(system, plan, results)
    results.save(out)
    if plan.workloads:
        say(f"results so far are kept in {out}")
        with (
            sessions("bench", system, Hardware(cpus), len(plan.rows)) as beds,
            rates.delayed(beds, plan.delay_ms),
        ):
            for done in rates.measure(beds, plan, results):
                results.setup["samples"] = f"{done} rounds of {plan.milliseconds} ms"
                results.save(out)
    _stalls(system, plan, results, out)
    print(results.text())
    if results.rates or results.footprint:
        plot.draw(results, out / "bench.png")
    print(f"\nThe results are in {out}")
