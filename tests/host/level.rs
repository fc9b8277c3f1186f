// SPDX-License-Identifier: GPL-2.0

//! The depth of a shared receive queue.

use ko2iblnd::base::level::Level;

const FLOOR: u32 = 66;

#[test]
fn it_doubles_when_half_is_in_use_up_to_its_ceiling() {
    let mut level = Level::new(500);
    assert_eq!(
        [33, 32].map(|waiting| level.observe(FLOOR, waiting)),
        [false, true]
    );
    let raised = [(); 4].map(|()| {
        level.raise(FLOOR);
        level.get(FLOOR)
    });
    assert_eq!(raised, [132, 264, 500, 500]);
}

#[test]
fn it_falls_back_to_the_floor_only_while_little_is_in_use() {
    let mut level = Level::new(500);
    level.raise(FLOOR);
    level.observe(FLOOR, 99);
    level.relax(FLOOR);
    assert_eq!(level.get(FLOOR), 132);
    level.observe(FLOOR, 100);
    level.relax(FLOOR);
    assert_eq!(level.get(FLOOR), 99);
    (0..8).for_each(|_| level.relax(FLOOR));
    assert_eq!(level.get(FLOOR), FLOOR);
}

#[test]
fn it_covers_a_buffer_for_each_user_until_it_relaxes() {
    let mut level = Level::new(1536);
    level.cover(1000);
    level.cover(10);
    assert_eq!(level.get(FLOOR), 1066);
    level.relax(FLOOR);
    assert_eq!(level.get(FLOOR), 566);
}
