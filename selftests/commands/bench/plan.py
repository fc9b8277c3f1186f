# SPDX-License-Identifier: GPL-2.0
"""What to measure, from the variables given to make."""

import os
from collections.abc import Mapping, Sequence

from bed import BedError, adapters, builds
from bed.kernels import System
from bed.util import choices, number, setting
from lustre import filesystem

from .operations import OPERATIONS
from .rigs import WORKLOADS, End
from .stalls import SCENES

# On rxe the C driver cannot connect at twice this depth.
C_TUNED = "peer_credits=64 peer_credits_hiw=32 credits=1024 ntx=2048 fmr_pool_size=2048"
# There are not 1,000 privileged ports.
UNPRIVILEGED = "use_privileged_port=0"


class Plan:
    def __init__(self, system: System) -> None:
        # Stalls take long and share no guests with the rest, so naming either leaves out the other.
        if any(setting(name, "") for name in ("ROWS", "WORKLOADS", "FOOTPRINT", "COSTS")):
            os.environ.setdefault("STALLS", "none")
        elif setting("STALLS", "none") != "none":
            os.environ.update(ROWS="none", FOOTPRINT="none")
        both = f"peer_credits=32 {setting('OPTIONS', '')}".strip()
        driver: builds.Driver = "rust" if system.lustre else "standin"
        ours = End(driver, f"{both} {setting('RUST_OPTIONS', '')}".strip())
        rows = {"rust-rust": (ours, ours)}
        self.ends = {
            "rust": ours,
            "rust-srq": End(driver, f"{ours.options} use_srq=1"),
            "rust-rq": End(driver, f"{ours.options} use_srq=0"),
            # All 1,000 come from one address, and on a busy host their handshakes overlap.
            "rust-1000": End(
                driver, f"{ours.options} {UNPRIVILEGED} max_peer_handshakes=1024", 1000
            ),
        }
        if system.lustre:
            c, tuned = End("c", both), End("c", setting("C_TUNED", C_TUNED))
            rows = {"c-c": (c, c), "control": (c, c), "c-tuned": (tuned, tuned), **rows}
            rows |= {"rust-c": (ours, c), "c-rust": (c, ours)}
            self.ends = {"c": c, **self.ends}
            # It takes guests of 8 GiB, so it runs only when named. Its handshakes take minutes.
            if "c-1000" in setting("FOOTPRINT", ""):
                self.ends["c-1000"] = End("c", f"{both} {UNPRIVILEGED} timeout=600", 1000)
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
        self.delay_ms = number("DELAY_MS", 0, least=0)
        self.rest_seconds = number("REST_S", 60, least=0)
        self.operations = choices("OPERATIONS", OPERATIONS)
        self.profile = setting("PROFILE", "0", ("0", "1")) == "1"
        # Stalls are measured at each driver's default depth.
        stalling = {"rust": End("rust", setting("RUST_OPTIONS", "")), "c": End("c", "")}
        possible = [f"{name}-{scene}" for name in stalling for scene in SCENES]
        wanted = choices("STALLS", possible if files and adapters.fits(system.kernel) else [])
        self.stalls = [
            (name, end, scene)
            for name, end in stalling.items()
            for scene in SCENES
            if f"{name}-{scene}" in wanted
        ]
        # Whoever names workloads is tuning them, and has no use for the rest.
        os.environ.setdefault("FOOTPRINT", "none" if setting("WORKLOADS", "") else "*")
        os.environ.setdefault("COSTS", "none" if setting("WORKLOADS", "") else "*")
        self.costs = choices("COSTS", ("instructions", "own", "crossings")) if self.rows else []
        self.ends = {name: self.ends[name] for name in choices("FOOTPRINT", self.ends)}
        self.footprint_mib = 8192 if "c-1000" in self.ends else 2048
        if not (self.workloads or self.ends or self.costs or self.stalls):
            raise BedError("ROWS, WORKLOADS, COSTS, FOOTPRINT and STALLS leave nothing to measure")

    def everyone(self) -> list[End]:
        return [*self.ends.values(), *(end for ends in self.rows.values() for end in ends)]
