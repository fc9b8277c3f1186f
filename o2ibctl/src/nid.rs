// SPDX-License-Identifier: GPL-2.0

//! The parts of a NID, such as `192.0.2.2@o2ib1`, as LNet and the driver print it.

use std::net::Ipv4Addr;

/// The kinds of network that LNet has.
const NET_TYPES: [&str; 9] = [
    "o2ib", "tcp", "lo", "gni", "gip", "ptlf", "kfi", "efa", "bxi3f",
];

/// The address and the net.
pub fn split(nid: &str) -> (&str, &str) {
    nid.split_once('@').unwrap_or((nid, ""))
}

pub fn net_of(nid: &str) -> &str {
    split(nid).1
}

pub fn is_o2ib(net: &str) -> bool {
    net.starts_with("o2ib")
}

pub fn ipv4(nid: &str) -> Option<Ipv4Addr> {
    split(nid).0.parse().ok()
}

/// A net's type, and the text that follows it.
pub fn split_net(net: &str) -> Option<(&'static str, &str)> {
    (NET_TYPES.into_iter()).find_map(|kind| Some((kind, net.strip_prefix(kind)?)))
}

/// A net's type and number. `o2ib`, `o2ib0` and `o2ib00` are the same.
pub fn net(net: &str) -> Option<(&'static str, u16)> {
    match split_net(net)? {
        (kind, "") => Some((kind, 0)),
        (kind, number) if number.bytes().all(|it| it.is_ascii_digit()) => {
            Some((kind, number.parse().ok()?))
        }
        _ => None,
    }
}

/// A key that sorts NIDs by net and then by address, as numbers.
pub fn order(nid: &str) -> impl Ord + '_ {
    (net(net_of(nid)), ipv4(nid), nid)
}
