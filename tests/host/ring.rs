// SPDX-License-Identifier: GPL-2.0

//! The ring of a send queue. An operation that left it early would be freed under the device.

use crate::support::storage;
use ko2iblnd::base::queues::PostError::{Full, Invalid};
use ko2iblnd::base::ring::{slots_for, Operation, Ring};
use std::collections::VecDeque;

/// Its identifier and its requests.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Op(u64, u32);

impl Operation for Op {
    fn requests(&self) -> u32 {
        self.1
    }
}

/// A ring of 7 with operations of these sizes staged.
fn staged(sizes: &[u32]) -> Ring<Vec<Option<Op>>> {
    let mut ring = Ring::new(storage(slots_for(7)), 7);
    for size in sizes {
        ring.push(Op(ring.next_id(), *size)).unwrap();
    }
    ring
}

fn retired(ring: &mut Ring<Vec<Option<Op>>>) -> Vec<u64> {
    std::iter::from_fn(|| ring.retire())
        .map(|op| op.0)
        .collect()
}

#[test]
fn what_must_wait_is_full_and_what_can_never_fit_is_invalid() {
    let mut ring = staged(&[3, 2]);
    let verdicts = [0, 1, 2, 3, 7, 8].map(|requests| ring.admits(requests));
    assert_eq!(
        verdicts,
        [
            Err(Invalid),
            Ok(()),
            Ok(()),
            Err(Full),
            Err(Full),
            Err(Invalid)
        ]
    );
    assert_eq!(
        (ring.push(Op(2, 3)), ring.room(), ring.next_id()),
        (Err(Op(2, 3)), 2, 2)
    );
}

#[test]
fn one_completion_retires_every_earlier_operation_and_frees_their_room() {
    let mut ring = staged(&[1, 3, 2]);
    ring.mark_posted();
    assert_eq!(retired(&mut ring), []);
    ring.completed(1);
    assert_eq!(
        (ring.room(), retired(&mut ring), ring.room()),
        (1, vec![0, 1], 5)
    );
}

#[test]
fn a_completion_for_nothing_in_flight_retires_nothing() {
    let mut ring = staged(&[1, 1, 1]);
    ring.mark_posted();
    ring.push(Op(3, 1)).unwrap();
    for id in [3, 4, u64::MAX >> 1, u64::MAX] {
        ring.completed(id);
        assert_eq!(retired(&mut ring), [], "{id}");
    }
    [1, 0, 1].into_iter().for_each(|id| ring.completed(id));
    assert_eq!(retired(&mut ring), [0, 1]);
}

#[test]
fn abandoning_gives_back_the_completed_the_posted_and_the_staged() {
    let mut ring = staged(&[1, 1]);
    ring.mark_posted();
    ring.completed(0);
    ring.push(Op(2, 5)).unwrap();
    let all: Vec<_> = std::iter::from_fn(|| ring.abandon()).collect();
    assert_eq!(all, [Op(0, 1), Op(1, 1), Op(2, 5)]);
}

#[test]
fn it_agrees_with_a_plain_queue_over_many_turns() {
    let (mut ring, mut rng) = (staged(&[]), fastrand::Rng::with_seed(0));
    let mut model = VecDeque::<Op>::new();
    for _ in 0..5000 {
        let op = Op(ring.next_id(), rng.u32(1..=3));
        let room = 7 - model.iter().map(|op| op.1).sum::<u32>();
        assert_eq!((ring.room(), ring.push(op).is_ok()), (room, op.1 <= room));
        model.extend((op.1 <= room).then_some(op));
        if rng.u8(..3) == 0 {
            let last = rng.usize(..model.len());
            ring.mark_posted();
            ring.completed(model[last].0);
            assert!(model.drain(..=last).map(|op| op.0).eq(retired(&mut ring)));
        }
    }
    assert!(ring.next_id() > 1000);
}

#[test]
fn a_ring_of_any_capacity_holds_that_many_operations_and_no_more() {
    for capacity in 1..=33 {
        let mut ring = Ring::new(storage(slots_for(capacity)), capacity);
        for _ in 0..3 {
            let first = ring.next_id();
            while ring.push(Op(ring.next_id(), 1)).is_ok() {}
            ring.mark_posted();
            ring.completed(ring.next_id() - 1);
            assert!((first..first + u64::from(capacity)).eq(retired(&mut ring)));
        }
    }
}
