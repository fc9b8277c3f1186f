// SPDX-License-Identifier: GPL-2.0

//! The count of users that keeps a device or an interface until its users have gone.

use ko2iblnd::base::closable_count::ClosableCount;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::Barrier;

#[test]
fn an_open_count_is_never_drained() {
    let count = ClosableCount::default();
    assert!(count.enter() && !count.leave());
    assert!(!count.is_closed() && !count.is_drained() && count.enter());
}

#[test]
fn a_closed_count_admits_nobody_and_drains_with_its_last_user() {
    let count = ClosableCount::default();
    assert!(count.enter() && count.enter());
    (0..2).for_each(|_| count.close());
    assert!(count.is_closed() && !count.enter());
    assert_eq!((count.leave(), count.is_drained()), (false, false));
    assert_eq!((count.leave(), count.is_drained()), (true, true));
    assert!(!count.enter());
}

#[test]
fn among_racing_users_exactly_one_drains_it_and_is_then_alone() {
    for _ in 0..50 {
        let (count, start) = (ClosableCount::default(), Barrier::new(4));
        let (inside, drains) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let leave = || {
            if count.leave() {
                assert_eq!(inside.load(SeqCst), 0);
                drains.fetch_add(1, SeqCst);
            }
        };
        let user = || {
            start.wait();
            for _ in (0..1000).take_while(|_| count.enter()) {
                inside.fetch_add(1, SeqCst);
                assert!(!count.is_drained());
                inside.fetch_sub(1, SeqCst);
                leave();
            }
        };
        assert!(count.enter());
        std::thread::scope(|scope| {
            (0..3).for_each(|_| _ = scope.spawn(user));
            start.wait();
            count.close();
            leave();
        });
        assert_eq!((drains.into_inner(), count.is_drained()), (1, true));
    }
}
