// SPDX-License-Identifier: GPL-2.0

//! The number of receives to keep posted on a shared receive queue.

use ko2iblnd::base::srq_target::SrqTarget;

const FLOOR: u32 = 66;

fn at_floor(ceiling: u32) -> SrqTarget {
    let mut target = SrqTarget::new(ceiling);
    target.set_floor(FLOOR);
    target
}

/// The target after a period in which the SRQ was at worst this many receives short.
fn after_period(target: &mut SrqTarget, in_use: u32) -> u32 {
    for in_use in [0, in_use, 0] {
        target.observe(target.get() - in_use);
    }
    target.shrink();
    target.get()
}

#[test]
fn it_doubles_when_half_is_in_use_up_to_its_ceiling() {
    let mut target = at_floor(500);
    assert_eq!(
        [33, 32].map(|waiting| target.observe(waiting)),
        [false, true]
    );
    let raised = [(); 4].map(|()| {
        target.raise();
        target.get()
    });
    assert_eq!(raised, [132, 264, 500, 500]);
}

#[test]
fn it_shrinks_to_four_times_what_was_in_use_but_never_below_the_floor() {
    let mut target = at_floor(500);
    (0..2).for_each(|_| target.raise());
    let targets = [200, 66, 65, 25, 90, 16, 0].map(|in_use| after_period(&mut target, in_use));
    assert_eq!(targets, [264, 264, 260, 100, 100, FLOOR, FLOOR]);
}

#[test]
fn it_covers_a_buffer_for_each_user_until_it_relaxes() {
    let mut target = at_floor(1536);
    target.cover_queue_pairs(1000);
    target.cover_queue_pairs(10);
    assert_eq!(target.get(), 1066);
    assert_eq!(after_period(&mut target, 0), FLOOR);
    target.cover_queue_pairs(u32::MAX);
    assert_eq!(target.get(), 1536);
}

#[test]
fn a_higher_floor_applies_at_once_and_a_lower_one_at_the_next_shrink() {
    let mut target = SrqTarget::new(500);
    assert_eq!(target.get(), 0);
    for (floor, at_once, later) in [(200, 200, 200), (32, 200, 32), (900, 500, 500)] {
        target.set_floor(floor);
        assert_eq!((target.floor(), target.get()), (floor, at_once));
        assert_eq!(after_period(&mut target, 0), later);
    }
}
