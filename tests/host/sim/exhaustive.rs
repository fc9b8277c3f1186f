// SPDX-License-Identifier: GPL-2.0

//! A short exchange of each kind of message, with a break after each of its steps, and with a second
//! break after each step that follows. No message may fail.

use super::faults::Break;
use super::lnet::Fate;
use super::node::{Dialect, Settings};
use super::{replayable, seen, setting, Tally, World};
use crate::support::FULL;
use ko2iblnd::base::time::Duration;
use ko2iblnd::proto::wire::{Features, LnetType, Trailer};

const BULK: u32 = 128 << 10;

#[derive(Clone, Copy, Debug)]
struct Exchange {
    kind: LnetType,
    len: u32,
    fate: Fate,
    /// The features that the nodes do not offer.
    without: Features,
    /// Node 0 is the initiator.
    sender: usize,
    /// This fixes the order of the steps.
    seed: u64,
}

fn exchanges(seed: u64) -> impl Iterator<Item = Exchange> {
    use LnetType::{Ack, Get, Put};
    let (all, pull, whole) = (Features::NONE, Features::PULL, Fate::Wants(BULK));
    let kinds = [
        (Ack, 0, Fate::Wants(0), all),
        (Put, 20 << 10, Fate::Wants(20 << 10), all),
        // A GET and its REPLY, as IMMEDIATEs.
        (Get, 20, Fate::Wants(20), all),
        (Put, BULK, whole, all),
        (Put, BULK, Fate::Refused, all),
        (Put, BULK, whole, pull),
        (Put, BULK, Fate::Refused, pull),
        (Put, BULK, Fate::Unsendable, pull),
        (Get, BULK, whole, all),
        (Get, BULK, whole, Features::REMOTE_INVALIDATE),
        (Get, BULK, Fate::Refused, all),
    ];
    let both_ways = kinds.into_iter().flat_map(|it| [(it, 0), (it, 1)]);
    both_ways
        .zip(seed * 100..)
        .map(|(((kind, len, fate, without), sender), seed)| Exchange {
            kind,
            len,
            fate,
            without,
            sender,
            seed,
        })
}

impl Exchange {
    /// Runs it with each of `breaks` after so many further steps. Returns whether the last one could
    /// be inflicted, or `None` if everything had ended before its turn.
    fn run(&self, breaks: &[(u64, Break)], tally: &mut Tally) -> Option<bool> {
        let mut world = World::new(self.seed, false);
        let features = FULL.features.without(self.without);
        for node in &mut world.nodes {
            node.configure(Settings::plain(Dialect::Extended(Trailer {
                features,
                ..FULL
            })));
        }
        (world.iwarp, world.retries_for_ever) = (false, false);
        world.post_letter(0, LnetType::Ack, 0, Fate::Wants(0));
        world.run_until_idle();
        (world.lossless, world.faulty) = (true, true);
        world.post_letter(self.sender, self.kind, self.len, self.fate);
        for &(steps, what) in breaks {
            for _ in 0..steps {
                (!world.is_idle()).then(|| world.step())?;
            }
            if !world.inflict(what) {
                return Some(false);
            }
        }
        world.run_until_idle();
        assert!(!world.excused, "a break before the exchange");
        world.assert_lossless();
        world.add_to(tally);
        Some(true)
    }

    /// Tries each of `choices[0]` at every point after `breaks`, each time followed by the rest.
    fn explore(&self, breaks: &mut Vec<(u64, Break)>, choices: &[&[Break]], tally: &mut Tally) {
        let Some((first, rest)) = choices.split_first() else {
            return;
        };
        for what in *first {
            for steps in 0.. {
                breaks.push((steps, *what));
                let ran = replayable(
                    || self.run(breaks, tally),
                    || format!("{self:?}, {breaks:?}"),
                );
                if ran == Some(true) {
                    self.explore(breaks, rest, tally);
                }
                breaks.pop();
                if ran.is_none() {
                    break;
                }
            }
        }
    }
}

const QUEUE_PAIRS: [Break; 2] = [Break::QueuePair(0), Break::QueuePair(1)];

/// A failed queue pair on either node, and an outage in both directions or in either.
fn every_break(seconds: u64) -> Vec<Break> {
    let outages = [[true; 2], [true, false], [false, true]];
    let outages = outages.map(|sides| Break::Outage(sides, Duration::secs(seconds)));
    [&QUEUE_PAIRS[..], &outages].concat()
}

fn explore(seeds: u64, choices: &[&[Break]]) -> Tally {
    let mut tally = Tally::default();
    for exchange in (0..seeds).flat_map(exchanges) {
        exchange.explore(&mut Vec::new(), choices, &mut tally);
    }
    println!("{} runs, {} steps", tally.schedules, tally.steps);
    tally
}

#[test]
fn one_break_at_any_point_fails_no_message() {
    let tally = explore(4, &[&every_break(8)]);
    let cells = seen::while_resuming().filter(|it| match it {
        seen::Seen::Interrupted(name, _) => *name != "NOOP",
        _ => false,
    });
    seen::assert_reached(&tally.seen, cells);
}

/// `SIM_ORDERS=N` also tries outages, and N orders of each exchange's steps.
#[test]
fn two_breaks_at_any_pair_of_points_fail_no_message() {
    let tally = match setting("SIM_ORDERS") {
        Some(seeds) => explore(seeds, &[&every_break(4), &every_break(4)]),
        None => explore(1, &[&QUEUE_PAIRS, &QUEUE_PAIRS]),
    };
    assert!(tally
        .seen
        .contains_key(&seen::Seen::BrokeWhile(seen::Recovery::Claimed)));
}
