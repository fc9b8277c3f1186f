// SPDX-License-Identifier: GPL-2.0

//! The number of receives to keep posted on a shared receive queue.

use ko2iblnd::base::srq_target::SrqTarget;

const FLOOR: u32 = 66;

#[test]
fn it_doubles_when_half_is_in_use_up_to_its_ceiling() {
    let mut target = SrqTarget::new(500);
    assert_eq!(
        [33, 32].map(|waiting| target.observe(FLOOR, waiting)),
        [false, true]
    );
    let raised = [(); 4].map(|()| {
        target.raise(FLOOR);
        target.get(FLOOR)
    });
    assert_eq!(raised, [132, 264, 500, 500]);
}

#[test]
fn it_falls_back_to_the_floor_only_while_little_is_in_use() {
    let mut target = SrqTarget::new(500);
    target.raise(FLOOR);
    target.observe(FLOOR, 99);
    target.shrink(FLOOR);
    assert_eq!(target.get(FLOOR), 132);
    target.observe(FLOOR, 100);
    target.shrink(FLOOR);
    assert_eq!(target.get(FLOOR), 99);
    (0..8).for_each(|_| target.shrink(FLOOR));
    assert_eq!(target.get(FLOOR), FLOOR);
}

#[test]
fn it_covers_a_buffer_for_each_user_until_it_relaxes() {
    let mut target = SrqTarget::new(1536);
    target.cover_queue_pairs(1000);
    target.cover_queue_pairs(10);
    assert_eq!(target.get(FLOOR), 1066);
    target.shrink(FLOOR);
    assert_eq!(target.get(FLOOR), 566);
}
