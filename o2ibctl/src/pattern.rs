// SPDX-License-Identifier: GPL-2.0

//! How a user names peers: NIDs, addresses and host names, with ranges, in lists, or from a log.

use crate::{nid, ranges};
use anyhow::{bail, ensure, Context, Result};
use regex_lite::Regex;
use std::collections::BTreeSet;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::LazyLock;

/// The longest pattern, in bytes.
const LONGEST: usize = 1024;

/// A NID as Lustre logs it. Before it may be a PID, `MGC`, or a device or UUID and `@`. After it
/// may be `_UUID` or `_0`, a count in parentheses, or a colon and portals.
const LOGGED: &str = r"^(?:u?\d+-|mgc|[^@,:]+@)?(\d+\.\d+\.\d+\.\d+(?:@[a-z][a-z0-9]*)?)(?:_\w+|\(\d+\)?|:\d+(?:/\d+)?)?$";

pub enum Host {
    Any,
    /// The values that each part of an IPv4 address may have.
    Octets([BTreeSet<u8>; 4]),
    /// An address on a net that is not IPv4, which a peer's primary NID may be.
    Literal(String),
    /// Host names, in lower case.
    Names(BTreeSet<String>),
    /// A host name with `*`.
    Wildcard(Regex),
}

impl Host {
    /// Whether an address matches. That of a name must be looked up instead.
    pub fn has_address(&self, address: &str) -> bool {
        match self {
            Self::Any => true,
            Self::Octets(allowed) => address.parse().is_ok_and(|it: Ipv4Addr| {
                (allowed.iter().zip(it.octets())).all(|(allowed, it)| allowed.contains(&it))
            }),
            Self::Literal(text) => text == address,
            Self::Names(_) | Self::Wildcard(_) => false,
        }
    }
}

/// A type of net, and its numbers if not all will do.
struct Nets(&'static str, Option<BTreeSet<u16>>);

pub struct Pattern {
    /// What was typed, without what a log puts around it.
    pub text: String,
    pub host: Host,
    nets: Option<Nets>,
}

impl Pattern {
    pub fn has_net(&self, net: &str) -> bool {
        let Some(Nets(wanted, numbers)) = &self.nets else {
            return true;
        };
        nid::net(net).is_some_and(|(kind, number)| {
            kind == *wanted && numbers.as_ref().is_none_or(|it| it.contains(&number))
        })
    }
}

fn nets(text: &str) -> Result<Option<Nets>> {
    let no_net = || format!("\"{text}\" is not an LNet network such as o2ib or o2ib1");
    if text == "*" {
        return Ok(None);
    }
    let (kind, rest) = nid::split_net(text).with_context(no_net)?;
    if rest == "*" {
        return Ok(Some(Nets(kind, None)));
    }
    let names = ranges::expand(text)?;
    let numbers: Option<_> = names.iter().map(|it| Some(nid::net(it)?.1)).collect();
    Ok(Some(Nets(kind, Some(numbers.with_context(no_net)?))))
}

fn octet(text: &str) -> Result<BTreeSet<u8>> {
    if text == "*" {
        return Ok((0..=u8::MAX).collect());
    }
    let number = |it: &String| {
        (it.parse().ok()).with_context(|| format!("\"{it}\" is not a number from 0 to 255"))
    };
    ranges::expand(text)?.iter().map(number).collect()
}

fn is_host_name(name: &str) -> bool {
    let fits = |letter: char| letter.is_ascii_alphanumeric() || "-_.*".contains(letter);
    name.len() <= 253 && !name.starts_with(['-', '.']) && name.chars().all(fits)
}

fn host(text: &str, nets: Option<&Nets>) -> Result<Host> {
    ensure!(!text.is_empty(), "nothing stands before the @");
    if text == "*" {
        return Ok(Host::Any);
    }
    if let Ok(address) = text.parse::<Ipv6Addr>() {
        return Ok(Host::Literal(address.to_string()));
    }
    if !text.contains(char::is_alphabetic) {
        let is_ip = nets.is_none_or(|it| ["o2ib", "tcp"].contains(&it.0));
        return match (
            &text.split('.').collect::<Vec<_>>()[..],
            text.parse::<u32>(),
        ) {
            (&[a, b, c, d], _) => Ok(Host::Octets([octet(a)?, octet(b)?, octet(c)?, octet(d)?])),
            (_, Ok(number)) if !is_ip => Ok(Host::Literal(number.to_string())),
            _ => bail!("an address is four numbers with dots between them"),
        };
    }
    let names = ranges::expand(text)?;
    let fit = names.iter().all(|name| is_host_name(name));
    ensure!(
        fit,
        "a host name has only letters, digits, dots and hyphens"
    );
    if !text.contains('*') {
        return Ok(Host::Names(names.into_iter().collect()));
    }
    let choices = regex_lite::escape(&names.join(" ")).replace(' ', "|");
    let wildcard = Regex::new(&format!("^(?:{})$", choices.replace(r"\*", ".*")));
    Ok(Host::Wildcard(wildcard.context("it has too many members")?))
}

fn pattern(text: &str) -> Result<Pattern> {
    ensure!(text.len() <= LONGEST, "it is longer than {LONGEST} bytes");
    let (address, net) = text.split_once('@').unwrap_or((text, "*"));
    ensure!(
        !address.is_empty() || nid::net(net).is_some() || net.is_empty(),
        "for a group of clush, give $(nodeset -f {text})"
    );
    let nets = nets(net)?;
    Ok(Pattern {
        text: text.into(),
        host: host(address, nets.as_ref())?,
        nets,
    })
}

fn without_punctuation(word: &str) -> &str {
    let is_quote = |letter| "\"'`\u{2018}\u{2019}\u{201c}\u{201d}\u{feff}".contains(letter);
    (word.trim_start_matches(|letter| is_quote(letter) || "(<".contains(letter)))
        .trim_end_matches(|letter| is_quote(letter) || ")>:.".contains(letter))
}

/// The patterns in a word, which has several if it is a mount's source: `NID:NID:/name`.
fn pieces(word: &str) -> Vec<&str> {
    static LOG: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(LOGGED).ok());
    let logged = LOG.as_ref().and_then(|it| it.captures(word)?.get(1));
    match logged {
        Some(nid) => vec![nid.as_str()],
        None if nid::split(word).0.parse::<Ipv6Addr>().is_ok() => vec![word],
        None => {
            let (nids, _) = word.split_once(":/").unwrap_or((word, ""));
            ranges::split_outside(nids, |letter| letter == ':')
        }
    }
}

/// Parses arguments, each of which may be a list. Only no arguments give no patterns.
pub fn parse(arguments: &[String]) -> Result<Vec<Pattern>> {
    let (mut patterns, mut hosts) = (Vec::new(), 0);
    for argument in arguments {
        let (list, before) = (argument.to_lowercase(), patterns.len());
        let words = ranges::split_outside(&list, |it| it.is_whitespace() || ",;".contains(it));
        for text in words.into_iter().map(without_punctuation).flat_map(pieces) {
            let wrong = || format!("\"{text:.80}\" is not a NID, an address or a host name");
            let pattern = pattern(text).with_context(wrong)?;
            hosts += match &pattern.host {
                Host::Names(names) => names.len(),
                _ => 1,
            };
            ensure!(
                hosts <= ranges::MOST,
                "more than {} hosts are named",
                ranges::MOST
            );
            patterns.push(pattern);
        }
        let is_empty = patterns.len() == before;
        ensure!(
            !is_empty,
            "\"{argument:.80}\" is not a NID, an address or a host name"
        );
    }
    Ok(patterns)
}
