// SPDX-License-Identifier: GPL-2.0

//! The module parameters with which a driver is loaded, so that it runs as the other one did.

use super::config::Ni;
use super::host::{Command, Host};
use super::lnetctl::Release;
use super::module::{Module, Parameters};
use anyhow::{ensure, Result};

/// The `options ko2iblnd` of modprobe.d and of the kernel's command line.
pub fn configured(host: &Host) -> Result<Parameters> {
    let text = host.run(&Command::new("modprobe --showconfig"))?;
    let lines = text
        .lines()
        .filter_map(|it| it.strip_prefix("options ko2iblnd "));
    let mut parameters = Parameters::new();
    for line in lines {
        // As in the kernel, only double quotes protect a space, and a backslash is itself.
        let mut quoted = false;
        let words = line.split(|it: char| {
            quoted ^= it == '"';
            it.is_whitespace() && !quoted
        });
        for word in words.map(|word| word.replace('"', "")) {
            if let Some((name, value)) = word.split_once('=') {
                parameters.insert(name.replace('-', "_"), value.into());
            }
        }
    }
    Ok(parameters)
}

/// The running driver's values, and the site's for parameters that only `module` has.
pub fn for_module(module: &Module, running: &Parameters, site: &Parameters) -> Parameters {
    let mut parameters = site.clone();
    parameters.extend(running.clone());
    // sysfs shows a string that was never set as "(null)".
    parameters.retain(|name, value| module.has_parameter(name) && value != "(null)");
    parameters
}

pub fn insmod(file: &str, parameters: &Parameters) -> Command {
    let word = |(name, value): (&String, &String)| match value.contains(char::is_whitespace) {
        true => format!("{name}=\"{value}\""),
        false => format!("{name}={value}"),
    };
    (parameters.iter().map(word)).fold(Command::new("insmod").arg(file), Command::arg)
}

/// What either driver makes of a parameter's `value`, for an interface that sets no such tunable.
fn in_force(tunable: &str, value: i64, ni: &Ni) -> i64 {
    let depth = ni.tunables.get("peer_credits").copied().unwrap_or_default();
    match tunable {
        "peercredits_hiw" => value.max(depth / 2).min(depth.saturating_sub(1)),
        "concurrent_sends" if value == 0 => depth,
        "concurrent_sends" => value.min(depth.saturating_mul(2)).max(depth / 2),
        _ => value,
    }
}

/// The parameters that must change for each of `nis` to get back a tunable that lnetctl cannot set.
pub fn for_tunables(release: Release, nis: &[&Ni], running: &Parameters) -> Result<Parameters> {
    let mut changes = Parameters::new();
    let module_only = release.module_only().iter().copied();
    for tunable in module_only.chain(["peer_buffer_credits", "peer_timeout"]) {
        let name = tunable.replace("peercredits", "peer_credits");
        let of = |ni: &Ni| {
            ni.lnd_tunables
                .get(tunable)
                .or(ni.tunables.get(tunable))
                .copied()
        };
        // Of these two, lnetctl can set any value but 0, in some releases.
        let needs_module = |value: i64| match tunable {
            "peer_buffer_credits" => value == 0 && release != Release::V2_15,
            "peer_timeout" => value == 0 && release == Release::V2_15,
            _ => true,
        };
        let wanted: Vec<_> = (nis.iter().filter_map(|ni| Some((*ni, of(ni)?))))
            .filter(|(_, value)| needs_module(*value))
            .collect();
        let suits = |value: &i64| (wanted.iter()).all(|it| in_force(tunable, *value, it.0) == it.1);
        let now = running.get(&name).and_then(|value| value.parse().ok());
        if wanted.is_empty() || now.as_ref().is_some_and(suits) {
            continue;
        }
        let value = wanted.iter().map(|(_, value)| *value).find(suits);
        ensure!(
            value.is_some(),
            "the interfaces differ in {tunable}, which this Lustre's lnetctl cannot set for each"
        );
        changes.extend(value.map(|value| (name, value.to_string())));
    }
    Ok(changes)
}
