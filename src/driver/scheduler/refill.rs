// SPDX-License-Identifier: GPL-2.0

//! The thread that keeps a net's shared receive queues (SRQs) at their targets.
//!
//! It never calls LNet, so peers find buffers even while every scheduler is held up there.

use super::cq_pool::Group;
use super::{Connection, NetCpt};
use crate::base::time::{Duration, Instant};
use crate::driver::settings::HOUSEKEEPING_PERIOD;
use crate::os::{self, Arc, Fifo, Running, Wakeup};

/// How long an SRQ must be little used before its target shrinks.
const SHRINK_PERIOD: Duration = Duration::secs(10);
/// The time between rounds of echoes that use up an SRQ's excess receives, and the most in a round.
/// More at once would look like a burst to a peer's SRQ, and make that grow.
const ECHO_PERIOD: Duration = Duration::millis(10);
const ECHOES_PER_ROUND: u32 = 4;

impl<C: Connection> NetCpt<C> {
    /// Refills each of the partition's SRQs, after lowering its target if `shrink`. Whatever fails
    /// is left to the next call. Returns whether echoes were asked for. Sleeps.
    fn refill(&self, shrink: bool) -> bool {
        let mut asked = false;
        for group in Group::each(&self.cqs.lock()) {
            // Only a message frees a posted receive. If traffic has left an excess since the last
            // call, the connections are idle, so have their peers send some.
            let mut wanted = group.srq.excess().min(ECHOES_PER_ROUND);
            if wanted > 0 {
                group.any_conn(|conn| {
                    if conn.ask_echo() {
                        (wanted, asked) = (wanted.wrapping_sub(1), true);
                    }
                    wanted == 0
                });
            }
            if group.srq.take_error() {
                group.any_conn(|conn| {
                    conn.probe();
                    false
                });
            }
            if shrink {
                group.srq.shrink();
            }
            let _ = group.refill();
        }
        asked
    }

    /// The number of the partition's CQs, and of the receives posted to its SRQs. Sleeps.
    pub(crate) fn queue_counts(&self) -> (usize, usize) {
        let cqs = self.cqs.lock();
        let waiting = Group::each(&cqs).map(|group| group.srq.waiting() as usize);
        (cqs.len(), waiting.fold(0, usize::saturating_add))
    }
}

/// The body of a net's `kiblnd_refill` thread. The net's SRQs signal `wakeup` when they run low.
pub(crate) fn run_refiller<C: Connection>(
    cpts: &[Arc<NetCpt<C>>],
    wakeup: &Wakeup,
    running: &Running,
) {
    let mut shrink_at = Instant::PAST;
    while !running.should_stop() {
        let shrink = os::now() >= shrink_at;
        if shrink {
            shrink_at = os::now().after(SHRINK_PERIOD);
        }
        let asked = cpts.iter().filter(|net_cpt| net_cpt.refill(shrink)).count() > 0;
        wakeup.wait(
            running,
            if asked {
                ECHO_PERIOD
            } else {
                HOUSEKEEPING_PERIOD
            },
        );
    }
}
