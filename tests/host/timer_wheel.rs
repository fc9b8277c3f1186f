// SPDX-License-Identifier: GPL-2.0

//! The timer wheel, against a plain list.

use crate::counted::{accesses_during, Counted};
use crate::support::{seconds, storage};
use ko2iblnd::base::time::{Duration, Instant};
use ko2iblnd::base::timer_wheel::{Entry, TimerId, TimerWheel, TICK};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

/// A timer nearer than this never fires early, provided that the wheel is kept turning.
const REACH: Duration = Duration::secs(30);

#[derive(Clone, Debug)]
enum Step {
    Insert,
    Remove(Index),
    WakeBy(Index, Duration),
    Pass(Duration),
}

fn step() -> impl Strategy<Value = Step> {
    let duration = || prop_oneof![0..500u64, 0..5000u64, 0..100_000u64].prop_map(Duration::millis);
    prop_oneof![
        3 => Just(Step::Insert),
        1 => any::<Index>().prop_map(Step::Remove),
        4 => (any::<Index>(), duration()).prop_map(|(which, delay)| Step::WakeBy(which, delay)),
        1 => duration().prop_map(Step::Pass),
    ]
}

struct Member {
    id: usize,
    timer_id: TimerId,
    /// The earliest that its timer may fire, and the time that was asked for.
    timer: Option<(Instant, Instant)>,
}

fn fire(wheel: &mut TimerWheel<Vec<Entry<usize>>>, model: &mut [Member], now: Instant) {
    while let Some(&id) = wheel.pop_due(now) {
        let member = model.iter_mut().find(|it| it.id == id).expect("a member");
        let (earliest, _) = member.timer.take().expect("a timer that is set");
        assert!(earliest <= now, "fired early");
    }
    let first = model.iter().filter_map(|it| Some(it.timer?.1)).min();
    assert_eq!(wheel.next_due().is_some(), first.is_some());
    if let (Some(next), Some(first)) = (wheel.next_due(), first) {
        assert!(now < next && next <= first.after(TICK), "fires late");
    }
}

proptest! {
    #[test]
    fn members_are_listed_once_and_timers_fire_on_time(steps in vec(step(), 0..200)) {
        let mut now = seconds(1000);
        let (mut wheel, mut model) = (TimerWheel::new(Vec::new(), now), Vec::new());
        for (id, step) in steps.into_iter().enumerate() {
            match step {
                Step::Insert => {
                    if let Some(len) = wheel.wants() {
                        prop_assert_eq!(wheel.insert(id), Err(id));
                        wheel.grow(storage(len));
                    }
                    model.push(Member { id, timer_id: wheel.insert(id).unwrap(), timer: None });
                }
                Step::Pass(duration) => {
                    now = now.after(duration);
                    fire(&mut wheel, &mut model, now);
                }
                _ if model.is_empty() => {}
                Step::Remove(which) => {
                    let member = model.remove(which.index(model.len()));
                    prop_assert_eq!(wheel.remove(member.timer_id), Some(member.id));
                    prop_assert_eq!(wheel.remove(member.timer_id), None);
                }
                Step::WakeBy(which, delay) => {
                    let member = which.get_mut(&mut model);
                    let (earliest, at) = (now.after(delay.min(REACH)), now.after(delay));
                    wheel.wake_by(member.timer_id, at);
                    let old = member.timer.unwrap_or((earliest, at));
                    member.timer = Some((old.0.min(earliest), old.1.min(at)));
                }
            }
        }
        let walk = std::iter::successors(wheel.from(0), |(_, next)| wheel.from(*next));
        let mut listed: Vec<_> = walk.map(|(id, _)| *id).collect();
        listed.sort();
        prop_assert!(model.iter().map(|it| it.id).eq(listed));
    }
}

#[test]
fn a_stall_is_noticed_within_a_second() {
    assert!(TICK < Duration::secs(1));
}

#[test]
fn after_a_long_sleep_a_timer_fires_early_at_most_once() {
    let (mut wheel, now) = (TimerWheel::new(storage(1), seconds(0)), seconds(86_400));
    let timer_id = wheel.insert(()).unwrap();
    wheel.wake_by(timer_id, seconds(86_405));
    let mut early = 0;
    while wheel.pop_due(now).is_some() {
        early += 1;
        wheel.wake_by(timer_id, seconds(86_405));
    }
    assert!(early <= 1, "fired early {early} times");
}

/// Storage accesses per timer that is set and then fires.
fn timer_cost(peers: u64) -> f64 {
    let mut wheel = TimerWheel::new(Counted::new(peers as usize), seconds(0));
    let timer_ids: Vec<_> = (0..peers).map(|n| wheel.insert(n).unwrap()).collect();
    let accesses = accesses_during(|| {
        for (n, timer_id) in (0..).zip(timer_ids) {
            wheel.wake_by(timer_id, seconds(n * 7 % 30));
        }
        let fired = std::iter::from_fn(|| wheel.pop_due(seconds(31)).copied());
        assert_eq!(fired.count() as u64, peers);
    });
    accesses as f64 / peers as f64
}

#[test]
fn a_deadline_takes_no_more_than_twice_the_steps_among_100_000_peers() {
    let (few, many) = (timer_cost(1000), timer_cost(100_000));
    println!("{few:.2} and {many:.2} steps");
    assert!(many <= 2.0 * few && few < 20.0);
}
