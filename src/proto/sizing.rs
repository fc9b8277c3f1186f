// SPDX-License-Identifier: GPL-2.0

//! Every queue size, derived in one place from the depth and the adapter's limits.

use super::channel::Limits;
use super::credits::SPARE_BUFFERS;
use super::tunables::Tunables;
use super::wire::{MAX_EAGER, MAX_MESSAGE};
use crate::base::queues::{AdapterLimits, Queues};

/// The least queue depth to offer. With less, a C peer's high-water mark can round to zero, and it
/// sends NOOPs without end.
const MIN_OFFER: u16 = 3;
/// The smallest send queue. It has room for the transfers of both directions at the least queue
/// depth.
const MIN_SEND_QUEUE: u32 = 63;
/// Gather entries per write. It keeps a send-queue slot within 512 bytes on mlx5 and soft-RoCE.
const WIDTH: u32 = 16;
/// A completion queue of this size serves about a hundred connections.
const MAX_COMPLETIONS: u32 = 16383;
/// Extra buffers in a private receive queue. While a connection's scheduler is held up in LNet, a
/// peer with the default settings fills three: its ECHO_REQ, its answer to ours, and a NOOP. A peer
/// that has set `echo_timeout` fills another each time half of that has passed.
const ECHO_BUFFERS: u32 = 8;

/// The receive buffers that a peer may fill at this queue depth.
pub fn receives(depth: u16) -> u32 {
    u32::from(depth)
        .saturating_mul(2)
        .saturating_add(SPARE_BUFFERS.into())
}

/// The size of the send queue: four work requests for each credit, as a registered source needs,
/// rounded up to one less than a power of two to fill the adapter's ring.
fn send_queue(depth: u16, adapter: &AdapterLimits) -> u32 {
    let ring = u32::from(depth).saturating_mul(4).next_power_of_two();
    ring.saturating_sub(1)
        .max(MIN_SEND_QUEUE)
        .min(adapter.max_wr)
}

/// The depth to offer: `peer_credits`, or as near as the adapter allows.
pub fn max_depth(tunables: &Tunables, adapter: &AdapterLimits) -> u16 {
    let fits = |depth: &u16| {
        let recv = receives(*depth).saturating_add(ECHO_BUFFERS);
        recv <= adapter.max_wr
            && recv.saturating_add(send_queue(*depth, adapter)) <= adapter.max_cqe
    };
    (MIN_OFFER..=tunables.depth())
        .rev()
        .find(fits)
        .unwrap_or(MIN_OFFER)
}

pub fn limits(depth: u16, tunables: &Tunables) -> Limits {
    let scaled = u32::from(depth).saturating_mul(tunables.peercredits_hiw);
    let mark = scaled
        .checked_div(tunables.depth().into())
        .unwrap_or_default();
    let sends = tunables
        .concurrent_sends
        .min(u32::from(depth).saturating_mul(2));
    Limits {
        mark: mark as u16,
        sends: sends.max(1) as u16,
        requests: tunables.depth().max(depth),
    }
}

/// The sizes of a queue pair's queues. `wrq_sge` can only add gather entries to a write, and
/// `concurrent_sends` can only shorten the send queue.
pub fn queues(depth: u16, tunables: &Tunables, wrq_sge: u32, adapter: &AdapterLimits) -> Queues {
    let sends = limits(depth, tunables).sends;
    Queues {
        send: send_queue(depth.min(sends), adapter),
        recv: receives(depth).saturating_add(ECHO_BUFFERS),
        messages: u32::from(sends).saturating_add(SPARE_BUFFERS.into()),
        width: wrq_sge.max(WIDTH).min(adapter.max_sge),
    }
}

/// The fewest receives to keep posted on a shared receive queue: as many as one peer may fill.
///
/// On iWARP a message that finds no receive ends its connection, so there the number is doubled,
/// and one is added for each connection.
pub fn shared_receives(depth: u16, connections: u32, iwarp: bool) -> u32 {
    let promise = receives(depth).max(64);
    if iwarp {
        return promise.saturating_mul(2).saturating_add(connections);
    }
    promise
}

/// The size to try after the adapter has refused a completion queue of `entries`, if a smaller one
/// would do. irdma needs contiguous memory for the whole queue.
pub fn fewer_completions(entries: u32, needed: u32) -> Option<u32> {
    (entries > needed).then(|| (entries / 2).max(needed))
}

/// The size of a new completion queue that must have `needed` entries, when the others have
/// `existing` in all. The total doubles up to a limit. A size is one less than a power of two, to
/// which adapters round.
pub fn completions(needed: u32, existing: u32, adapter: &AdapterLimits) -> u32 {
    let wanted = needed.max(existing.min(MAX_COMPLETIONS));
    let ring = wanted.saturating_add(1).checked_next_power_of_two();
    ring.map_or(wanted, |ring| ring.saturating_sub(1))
        .min(adapter.max_cqe)
}

/// How many buffers of [`MAX_MESSAGE`] bytes to use for a `message` of this size, limited by the
/// protocol and by the adapter's gather or scatter `entries` in a work request.
pub fn pages(message: u32, entries: u32) -> u32 {
    let most = message.min(MAX_EAGER as u32).div_ceil(MAX_MESSAGE as u32);
    most.min(entries).max(1)
}

/// The number of scheduler threads for a CPU partition that has `cpus` and serves `devices`
/// interfaces.
pub fn schedulers(nscheds: i32, cpus: u32, devices: u32) -> u32 {
    let half = (cpus / 2).max(2);
    let wanted = match u32::try_from(nscheds) {
        Ok(nscheds @ 1..) => nscheds,
        _ => half
            .min(4)
            .saturating_add(devices.saturating_sub(1))
            .min(half),
    };
    wanted.min(cpus)
}

/// The memory regions that one connection can use at once: for each credit, one for a source, one
/// for a PUT's sink and one for a GET's.
pub fn regions(depth: u16) -> usize {
    usize::from(depth).saturating_mul(3)
}
