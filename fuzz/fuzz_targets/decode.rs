// SPDX-License-Identifier: GPL-2.0

//! The entry point for `cargo fuzz run decode`. Built by plain cargo, it replays the files named.

#![cfg_attr(fuzzing, no_main)]

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|input: &[u8]| ko2iblnd_fuzz::check(input));

#[cfg(not(fuzzing))]
fn main() -> std::io::Result<()> {
    for path in std::env::args_os().skip(1) {
        ko2iblnd_fuzz::check(&std::fs::read(path)?);
    }
    Ok(())
}
