// SPDX-License-Identifier: GPL-2.0

//! The field `features` of a peer or a connection, which names the agreed extensions.

pub fn has_feature(features: Option<&str>, wanted: &str) -> bool {
    features.is_some_and(|names| names.split(", ").any(|name| name == wanted))
}
