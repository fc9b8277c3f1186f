# SPDX-License-Identifier: GPL-2.0
"""What to measure, from the variables given to make."""

import os
from collections.abc import Mapping, Sequence

from bed import BedError, builds
from bed.kernels import System
from bed.util import choices, number, setting
from lustre import filesystem

from .rigs import WORKLOADS, End

# On rxe the C driver cannot connect at twice this depth.
C_TUNED = "peer_credits=64 peer_credits_hiw=32 credits=1024 ntx=2048 fmr_pool_size=2048"


class Plan:
    def __init__(self, system: System) -> None:
        both = f"peer_credits=32 {setting('OPTIONS', '')}".strip()
        driver: builds.Driver = "rust" if system.lustre else "standin"
        ours = End(driver, f"{both} {setting('RUST_OPTIONS', '')}".strip())
        rows = {"rust-rust": (ours, ours)}
        self.ends = {
            "rust": ours,
            "rust-srq": End(driver, f"{ours.options} use_srq=1"),
            "rust-rq": End(driver, f"{ours.options} use_srq=0"),
            # There are not that many privileged ports.
            "rust-1000": End(driver, f"{ours.options} use_privileged_port=0", 1000),
        }
        if system.lustre:
            c, tuned = End("c", both), End("c", setting("C_TUNED", C_TUNED))
            rows = {"c-c": (c, c), "control": (c, c), "c-tuned": (tuned, tuned), **rows}
            rows |= {"rust-c": (ours, c), "c-rust": (c, ours)}
            self.ends = {"c": c, **self.ends}
            # It costs a build and a pair of guests, so it runs only when named.
            if "portable" in setting("ROWS", ""):
                rows["portable"] = (End("rust-portable", ours.options),) * 2
        if variant := setting("VARIANT", ""):
            rows["variant"] = (End(driver, f"{ours.options} {variant}"),) * 2
        self.rows: Mapping[str, Sequence[End]] = {row: rows[row] for row in choices("ROWS", rows)}
        files = system.lustre and filesystem.has_servers(system.lustre)
        possible = [name for name, each in WORKLOADS.items() if files or not each.files]
        self.workloads = choices("WORKLOADS", possible) if self.rows else []
        self.rounds = number("ROUNDS", 16)
        self.milliseconds = number("SAMPLE_MS", 1000)
        self.profile = setting("PROFILE", "0", ("0", "1")) == "1"
        # Whoever names workloads is tuning them, and has no use for the rest.
        os.environ.setdefault("FOOTPRINT", "none" if setting("WORKLOADS", "") else "*")
        os.environ.setdefault("COSTS", "none" if setting("WORKLOADS", "") else "*")
        self.costs = choices("COSTS", ("instructions", "own", "crossings")) if self.rows else []
        self.ends = {name: self.ends[name] for name in choices("FOOTPRINT", self.ends)}
        if not (self.workloads or self.ends or self.costs):
            raise BedError("ROWS, WORKLOADS, COSTS and FOOTPRINT leave nothing to measure")

    def everyone(self) -> list[End]:
        return [*self.ends.values(), *(end for ends in self.rows.values() for end in ends)]
