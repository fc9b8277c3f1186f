# SPDX-License-Identifier: GPL-2.0
"""Verified traffic under seeded random faults."""

import itertools
import time
from collections import Counter
from collections.abc import Sequence
from random import Random, SystemRandom

from bed import Bed, BedError, Driver, adapters, builds, kernels
from bed.guest import Hardware
from bed.runner import session
from bed.util import choices, number

from .breaks import breaks_alone
from .faults import ANYWHERE, OURS_ONLY, STRICT_ONLY
from .members import OverLnet, OverStandin, Pair

PAIRS: dict[str, Sequence[Driver]] = {
    "standin": ("standin", "standin"),
    "rust-c": ("rust", "c"),
    "rust-rust": ("rust", "rust"),
}
BRIEF = (0, 0.2, 1, 2)


def soak(bed: Bed, name: str, seconds: float, seed: int) -> None:
    """Deal each fault once in random order, and go on dealing until `seconds` have passed."""
    random = Random(f"{name} {seed}")
    pair: Pair = OverStandin(bed, seed) if name == "standin" else OverLnet(bed, PAIRS[name], seed)
    pair.recover()
    start = time.monotonic()
    deck = [*ANYWHERE, *OURS_ONLY, *(STRICT_ONLY if bed[0].adapter else ())]
    dealt: Counter[str] = Counter()
    slowest = 0.0
    durations = (*BRIEF, *BRIEF, 5, pair.timeout + 3)

    def announce(what: str) -> None:
        bed.note(f"{name} {time.monotonic() - start:6.1f} s: {what}")
        for each in bed:
            each.write("/dev/kmsg", f"soak: {what}\n")

    for turn in itertools.count():
        first_round = turn < len(deck)
        if not first_round and time.monotonic() - start > seconds:
            break
        if turn % len(deck) == 0:
            random.shuffle(deck)
        if turn % len(deck) == len(deck) // 2 and isinstance(pair, OverLnet) and pair.resumes:
            dealt += breaks_alone(pair, random, announce)
        fault = deck[turn % len(deck)]
        guest = random.choice(bed.guests if fault in ANYWHERE else pair.ours)
        lasting = random.choice(BRIEF if first_round else durations)
        what = f"{fault.__name__} in {guest.name} for {lasting:g} s"
        announce(what)
        fault(pair, guest, lasting, random)
        dealt[fault.__name__] += 1
        if fault in OURS_ONLY and guest.revive_soft_roce():
            dealt["revivals of soft-RoCE"] += 1
        # Now and then the next fault lands in the middle of the recovery.
        if random.random() < 3 / 4:
            repaired = time.monotonic()
            pair.recover()
            slowest = max(slowest, time.monotonic() - repaired)
        if reports := [line for each in bed for line in each.reports()]:
            raise BedError(f"after {what}: {reports[0]}")
    pair.recover()
    moved = pair.finish()
    counts = ", ".join(f"{count} {fault}" for fault, count in sorted(dealt.items()))
    bed.note(
        f"{name}: {moved >> 20} MiB moved in {time.monotonic() - start:.0f} s with no wrong data; "
        f"slowest recovery {slowest:.1f} s\n{name}: {counts}"
    )


def main() -> None:
    duration = number("DURATION", 1800)
    seed = number("SEED", SystemRandom().randrange(10**6), least=0)
    system = kernels.best_system(kernels.chosen(), only=kernels.chosen())
    names = choices("PAIRS", PAIRS if system.lustre else ["standin"])
    if not system.lustre:
        print("No Lustre for this kernel (LUSTRE=): soaking over the stand-in core only.")
    for name in names:
        builds.module(system, PAIRS[name][0])
    adapter = f" ADAPTER={profile}" if (profile := adapters.chosen()) else ""
    print(f"make soak SEED={seed} DURATION={duration}{adapter}", flush=True)
    with session("soak", system, Hardware(cpus=2)) as bed:
        for name in names:
            soak(bed, name, duration / len(names), seed)
            bed.clean()
            bed.start(bed.fabric)
    print(f"Passed with SEED={seed}: no wrong data, hang or kernel report. Consoles: {bed.logs}")
