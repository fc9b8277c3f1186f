# SPDX-License-Identifier: GPL-2.0
"""The part of the scripted peer that runs in a guest."""
