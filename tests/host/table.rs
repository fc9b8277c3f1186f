// SPDX-License-Identifier: GPL-2.0

//! The hash table, against the standard library's map.

use crate::counted::{accesses_during, Counted};
use crate::support::{seeded, storage, A};
use ko2iblnd::base::table::Table;
use proptest::collection::vec;
use proptest::prelude::*;
use std::collections::HashMap;

const KEYS: u64 = 96;

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn it_behaves_as_a_map(seed: u64, steps in vec((0..KEYS, prop::bool::weighted(0.6)), 0..300)) {
        let (mut table, mut model) = (Table::new(Vec::new(), seed), HashMap::new());
        for (value, (key, insert)) in steps.into_iter().enumerate() {
            if insert {
                if let Some(len) = table.wants() {
                    prop_assert_eq!(table.insert(key, value), Err(value));
                    prop_assert!(table.grow(storage(len)).iter().all(Option::is_none));
                }
                let fresh = *model.entry(key).or_insert(value) == value;
                prop_assert_eq!(table.insert(key, value).is_ok(), fresh);
            } else {
                prop_assert_eq!(table.remove(key), model.remove(&key));
            }
            prop_assert_eq!(table.get(key), model.get(&key));
        }
        prop_assert!((0..KEYS).all(|key| table.get(key) == model.get(&key)));
        prop_assert_eq!(table.iter().count(), model.len());
        prop_assert_eq!(table.iter().copied().collect::<HashMap<_, _>>(), model);
    }
}

#[test]
fn storage_that_is_no_longer_wanted_comes_back() {
    let mut table = Table::new(storage(128), 0);
    table.insert(A.nid.0, 'a').unwrap();
    assert_eq!(
        [64, 128, 200].map(|len| table.grow(storage(len)).len()),
        [64, 128, 200]
    );
    assert_eq!(table.get(A.nid.0), Some(&'a'));
}

#[test]
fn a_table_without_storage_is_empty_and_asks_for_some() {
    let mut table = Table::new(Vec::new(), 0);
    assert_eq!((table.get(0), table.wants()), (None, Some(8)));
    assert_eq!((table.insert(0, 'a'), table.remove(0)), (Err('a'), None));
}

#[test]
fn every_bit_of_a_key_counts() {
    let keys = || (0..64).map(|bit| 1 << bit).chain([0, u64::MAX]);
    let mut table = Table::new(storage(256), 0x5eed);
    keys().for_each(|key| table.insert(key, key).unwrap());
    assert!(keys().all(|key| table.remove(key) == Some(key) && table.get(key).is_none()));
}

/// Storage accesses per look-up, half of which miss, among NIDs that are `stride` apart.
fn lookup_cost(peers: u64, stride: u64) -> f64 {
    let nid = |n| A.nid.0.wrapping_add(n * stride);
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
    for stride in [1, 256, 1 << 32] {
        let (few, many) = (lookup_cost(1000, stride), lookup_cost(100_000, stride));
        println!("stride {stride}: {few:.2} and {many:.2} steps");
        assert!(many <= 2.0 * few && few < 10.0);
    }
}
