// SPDX-License-Identifier: GPL-2.0

//! `o2ibctl switch` on a made-up node, whose programs are all the script `mock`.

mod failures;
mod node;
mod refusals;
mod settings;
