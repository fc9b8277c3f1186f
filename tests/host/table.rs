// SPDX-License-Identifier: GPL-2.0

//! The peer table, against the standard library's map.

use crate::counted::{accesses_during, Counted};
use crate::support::{storage, A};
use ko2iblnd::proto::nid::Nid;
use ko2iblnd::proto::table::Table;
use proptest::collection::vec;
use proptest::prelude::*;
use std::collections::HashMap;

const NIDS: u64 = 96;

proptest! {
    #[test]
    fn it_behaves_as_a_map(seed: u64, steps in vec((0..NIDS, prop::bool::weighted(0.6)), 0..300)) {
        let (mut table, mut model) = (Table::new(Vec::new(), seed), HashMap::new());
        for (value, (key, insert)) in steps.into_iter().enumerate() {
            if insert {
                if let Some(len) = table.wants() {
                    prop_assert_eq!(table.insert(Nid(key), value), Err(value));
                    prop_assert!(table.grow(storage(len)).iter().all(Option::is_none));
                }
                let fresh = *model.entry(key).or_insert(value) == value;
                prop_assert_eq!(table.insert(Nid(key), value).is_ok(), fresh);
            } else {
                prop_assert_eq!(table.remove(Nid(key)), model.remove(&key));
            }
            prop_assert_eq!(table.get(Nid(key)), model.get(&key));
        }
        prop_assert!((0..NIDS).all(|key| table.get(Nid(key)) == model.get(&key)));
    }
}

#[test]
fn storage_that_is_no_longer_wanted_comes_back() {
    let mut table = Table::new(storage(128), 0);
    table.insert(A.nid, 'a').unwrap();
    assert_eq!(
        [64, 128, 200].map(|len| table.grow(storage(len)).len()),
        [64, 128, 200]
    );
    assert_eq!(table.get(A.nid), Some(&'a'));
}

/// Storage accesses per look-up, half of which miss, among NIDs that are `stride` apart.
fn lookup_cost(peers: u64, stride: u64) -> f64 {
    let nid = |n| Nid(A.nid.0 + n * stride);
    let mut table = Table::new(Counted::new(0), 0x5eed);
    for n in 0..peers {
        if let Some(len) = table.wants() {
            table.grow(Counted::new(len));
        }
        table.insert(nid(n), ()).unwrap();
    }
    let accesses = accesses_during(|| {
        assert!((0..2 * peers).all(|n| table.get(nid(n)).is_some() == (n < peers)));
    });
    accesses as f64 / (2 * peers) as f64
}

#[test]
fn a_lookup_takes_no_more_than_twice_the_steps_among_100_000_peers() {
    for stride in [1, 256] {
        let (few, many) = (lookup_cost(1000, stride), lookup_cost(100_000, stride));
        println!("stride {stride}: {few:.2} and {many:.2} steps");
        assert!(many <= 2.0 * few && few < 10.0);
    }
}
