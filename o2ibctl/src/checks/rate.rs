// SPDX-License-Identifier: GPL-2.0

//! Links that run below their own rate, below this node's other rails, or below the site's rate.
//!
//! A fast adapter on a slower switch or a split cable is common, so that alone is a notice.

use super::rails::{attribute, ports_of, Port, Rail};
use super::{Finding, Severity};
use crate::node::{Node, Query};

const REMEDY: &str = "reseat or replace the cable, and check the settings of the switch's port";
const MODEL: &str = "board_id";
/// The speed and the width of the adapter's PCIe link: now, and at best.
const PCIE: [[&str; 2]; 2] = [
    ["device/current_link_speed", "device/current_link_width"],
    ["device/max_link_speed", "device/max_link_width"],
];

pub(super) fn files(port: &Port) -> Vec<String> {
    let adapters = PCIE.as_flattened().iter().chain([&MODEL]);
    let files = adapters.map(|name| port.adapter_path(name));
    files.chain([port.path("rate")]).collect()
}

/// The command that tells what a port could do. It sends nothing to the fabric.
pub(super) fn query(node: &Node, port: &Port) -> Option<Query> {
    let Port { adapter, number } = port;
    if port.is_infiniband(node) {
        let line = format!("smpquery -C {adapter} -P {number} -D portinfo 0 {number}");
        return Some(super::query(&format!("portinfo-{adapter}-{number}"), line));
    }
    let netdev = port.ethernet(node).filter(|it| !it.starts_with('-'))?;
    let line = format!("ethtool {netdev}");
    Some(super::query(&format!("ethtool-{netdev}"), line))
}

/// The number with which a text begins.
fn leading(text: &str) -> Option<f64> {
    let is_part = |it: char| it.is_ascii_digit() || it == '.';
    text.trim().split(|it| !is_part(it)).next()?.parse().ok()
}

fn greatest<'a>(words: impl Iterator<Item = &'a str>) -> Option<f64> {
    words.filter_map(leading).reduce(f64::max)
}

/// The rate in Gb/s, from a line such as `100 Gb/sec (4X EDR)`. A port that is down has none.
fn gigabits(node: &Node, port: &Port) -> Option<f64> {
    let rate = leading(&attribute(node, &port.path("rate"))?)?;
    (rate > 0.0 && port.inactive_state(node).is_none()).then_some(rate)
}

fn infiniband(node: &Node, port: &Port, portinfo: &str) -> Option<(Severity, String)> {
    let best = |name: &str| {
        let mut fields = portinfo.lines().filter_map(|line| line.split_once(':'));
        let (_, values) = fields.find(|(key, _)| *key == name)?;
        greatest(values.trim_start_matches('.').split(" or "))
    };
    let rate = attribute(node, &port.path("rate"))?;
    let (lanes, widest) = (leading(rate.split_once('(')?.1)?, best("LinkWidthEnabled"));
    // No cable is made for one lane, so the others have failed.
    if lanes == 1.0 && widest != Some(1.0) {
        return Some((Severity::Warning, format!("runs on one lane: {rate}")));
    }
    let speed = best("LinkSpeedExtActive").or(best("LinkSpeedActive"));
    let fastest = best("LinkSpeedExtEnabled").or(best("LinkSpeedEnabled"));
    let is_below = widest > Some(lanes) || (speed.is_some() && fastest > speed);
    is_below.then(|| (Severity::Notice, format!("could run faster than {rate}")))
}

fn ethernet(settings: &str) -> Option<(Severity, String)> {
    // A list of modes goes on over the lines below its title, which have no colon.
    let modes = |title: &str| {
        let mut lines = settings.lines().map(str::trim);
        let first = lines.find_map(|line| line.strip_prefix(title));
        let rest = lines.take_while(|line| !line.contains(':'));
        let words = first
            .into_iter()
            .chain(rest)
            .flat_map(str::split_whitespace);
        words.collect::<Vec<_>>()
    };
    let speed = greatest(modes("Speed:").into_iter())?;
    let ours = modes("Advertised link modes:");
    let shared = modes("Link partner advertised link modes:").into_iter();
    let shared = greatest(shared.filter(|mode| ours.contains(mode)));
    let own = greatest(modes("Supported link modes:").into_iter());
    let (severity, who, best) = match shared.filter(|shared| *shared > speed) {
        Some(shared) => (Severity::Warning, "both ends offer", shared),
        None => (Severity::Notice, "the adapter can do", own?),
    };
    let (now, could) = (speed / 1000.0, best / 1000.0);
    (best > speed).then(|| (severity, format!("runs at {now} Gb/s, but {who} {could}")))
}

fn own_rate(node: &Node, port: &Port) -> Option<(Severity, String)> {
    // These tools are optional.
    let answer = query(node, port).and_then(|query| node.ask(query).ok());
    match port.is_infiniband(node) {
        true => infiniband(node, port, &answer.unwrap_or_default()),
        false => ethernet(&answer?),
    }
}

/// LNet shares traffic among the rails of a net whatever their rates, so a slow one holds it back.
fn beside_others(node: &Node, rails: &[Rail], port: &Port) -> Option<(Severity, String)> {
    let on_port = rails.iter().filter(|rail| rail.port.as_ref() == Some(port));
    let nets: Vec<_> = on_port.filter_map(Rail::net).collect();
    let model = |port: &Port| attribute(node, &port.adapter_path(MODEL));
    let rate = gigabits(node, port)?;
    let (is_alike, best, other) = (rails.iter())
        .filter(|rail| rail.net().is_some_and(|net| nets.contains(&net)))
        .filter_map(|rail| rail.port.as_ref())
        .filter_map(|other| Some((model(other) == model(port), gigabits(node, other)?, other)))
        .filter(|(_, best, _)| *best > rate)
        .max_by_key(|(is_alike, ..)| *is_alike)?;
    let problem = format!("runs at {rate} Gb/s, but {other}, on the same net, at {best}");
    Some((Severity::warning_if(is_alike), problem))
}

/// A PCIe link that has trained below the adapter's best, and is too slow for the port.
fn slot(node: &Node, port: &Port, rate: f64) -> Option<Finding> {
    let read = |name| leading(&attribute(node, &port.adapter_path(name))?);
    let [now, best] = PCIE.map(|[speed, width]| read(speed).zip(read(width)));
    let ((speed, width), (top_speed, top_width)) = (now?, best?);
    let problem = format!(
        "{port} is held back by its PCIe link, at {speed} GT/s x{width} of {top_speed} GT/s x{top_width}"
    );
    let remedy = "reseat the adapter, or move it to a faster slot";
    let is_short = speed * width > 0.0 && speed * width < rate.min(top_speed * top_width);
    is_short.then(|| Severity::Notice.of("rate", problem, remedy))
}

/// `expected` is the site's rate, in Gb/s. A port that has it is not held to its own best.
pub(super) fn check(node: &Node, rails: &[Rail], expected: Option<u32>) -> Vec<Finding> {
    let mut found = Vec::new();
    for port in ports_of(rails) {
        let Some(rate) = gigabits(node, port) else {
            continue;
        };
        let reasons = match expected {
            Some(expected) => {
                let problem = format!("runs at {rate} Gb/s, but {expected} are expected");
                vec![(rate < expected.into()).then_some((Severity::Warning, problem))]
            }
            None => vec![own_rate(node, port), beside_others(node, rails, port)],
        };
        let gravest = reasons.into_iter().flatten().max_by_key(|it| it.0);
        found.extend(gravest.map(|(it, why)| it.of("rate", format!("{port} {why}"), REMEDY)));
        found.extend(slot(node, port, rate));
    }
    found
}
