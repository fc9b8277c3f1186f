// SPDX-License-Identifier: GPL-2.0

//! A hash table with 64-bit keys, in storage that the caller provides and can replace.
//!
//! It is open-addressed and at most half full, so a look-up usually reads one cache line whatever
//! its size.

use core::ops::DerefMut;

pub type Bucket<T> = Option<(u64, T)>;

pub struct Table<S> {
    /// The length is zero or a power of two.
    buckets: S,
    len: usize,
    /// Secret, if peers choose the keys, so that they cannot make them collide.
    seed: u64,
}

impl<T, S: DerefMut<Target = [Bucket<T>]>> Table<S> {
    pub fn new(buckets: S, seed: u64) -> Self {
        Self {
            buckets,
            len: 0,
            seed,
        }
    }

    fn wrap(&self, at: usize) -> usize {
        at & self.buckets.len().wrapping_sub(1)
    }

    fn home(&self, key: u64) -> usize {
        let mix = |x: u64| {
            let product = u128::from(x).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            (product ^ (product >> 64)) as u64
        };
        self.wrap(mix(mix(key ^ self.seed)) as usize)
    }

    /// The bucket that holds `key`, or else the empty one where it belongs.
    fn probe(&self, key: u64) -> usize {
        let mut at = self.home(key);
        while matches!(self.buckets.get(at), Some(Some((other, _))) if *other != key) {
            at = self.wrap(at.wrapping_add(1));
        }
        at
    }

    #[inline(always)]
    pub fn get(&self, key: u64) -> Option<&T> {
        let mut at = self.home(key);
        loop {
            match self.buckets.get(at)?.as_ref()? {
                (other, item) if *other == key => return Some(item),
                _ => at = self.wrap(at.wrapping_add(1)),
            }
        }
    }

    pub fn iter<'a>(&'a self) -> impl Iterator<Item = &'a (u64, T)>
    where
        T: 'a,
    {
        self.buckets.iter().flatten()
    }

    /// If the table is half full, the number of buckets to pass to [`Table::grow`] before the next
    /// insertion.
    pub fn wants(&self) -> Option<usize> {
        (self.len >= self.buckets.len() / 2).then(|| self.buckets.len().saturating_mul(2).max(8))
    }

    /// Rehashes the table into `buckets`, which must be empty, if that is larger than its present
    /// storage. Returns whichever storage is now unused.
    pub fn grow(&mut self, mut buckets: S) -> S {
        if buckets.len() > self.buckets.len() && buckets.len().is_power_of_two() {
            core::mem::swap(&mut self.buckets, &mut buckets);
            for (key, item) in buckets.iter_mut().filter_map(Option::take) {
                let at = self.probe(key);
                if let Some(bucket) = self.buckets.get_mut(at) {
                    *bucket = Some((key, item));
                }
            }
        }
        buckets
    }

    /// Returns `item` as the error if `key` is present or the table must grow first: see
    /// [`Table::wants`].
    pub fn insert(&mut self, key: u64, item: T) -> Result<(), T> {
        let (at, has_room) = (self.probe(key), self.wants().is_none());
        match self.buckets.get_mut(at) {
            Some(bucket @ None) if has_room => *bucket = Some((key, item)),
            _ => return Err(item),
        }
        self.len = self.len.saturating_add(1);
        Ok(())
    }

    pub fn remove(&mut self, key: u64) -> Option<T> {
        let mut hole = self.probe(key);
        let (_, item) = self.buckets.get_mut(hole)?.take()?;
        self.len = self.len.saturating_sub(1);

        // Move back each later entry that the hole would make unreachable from its home bucket.
        let mut at = self.wrap(hole.wrapping_add(1));
        while let Some(Some((other, _))) = self.buckets.get(at) {
            if self.wrap(at.wrapping_sub(self.home(*other))) >= self.wrap(at.wrapping_sub(hole)) {
                self.buckets.swap(hole, at);
                hole = at;
            }
            at = self.wrap(at.wrapping_add(1));
        }
        Some(item)
    }
}
