// SPDX-License-Identifier: GPL-2.0

//! The logic of `o2ibctl check`. The check itself loads modules, so only the guest tests run it.

mod connections;
mod figures;
mod logs;
mod progress;
mod resume;
mod shell;
mod workloads;
