# SPDX-License-Identifier: GPL-2.0
"""A short run of `make soak`: each kind of fault, with a fixed seed."""

from bed import test
from commands.soak import soak


@test(cpus=2, timeout=900)
def over_standin(bed):
    soak(bed, "standin", seconds=20, seed=1)


@test(cpus=2, timeout=900, lustre=True)
def against_c(bed):
    soak(bed, "rust-c", seconds=20, seed=1)
