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
/// A send queue is sized for at least this depth, so that it has room for the transfers of both
/// directions at the default one.
const MIN_SEND_DEPTH: u16 = 16;
/// A completion queue of this size serves about a hundred connections at the usual depths.
const COMPLETIONS: u32 = 8191;
/// The fewest receives on a shared receive queue.
const MIN_SHARED_RECEIVES: u32 = 32;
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

/// The send-queue slots for each credit, and the gather entries of each slot. Either shape takes
/// 1 KiB a credit on mlx5 and soft-RoCE.
///
/// Hardware registers a scattered source, which then takes four narrow slots however large it is:
/// an invalidation, the registration, one write and the DONE. So a MiB for each credit is in
/// flight. A software adapter gathers instead. It gets half as many wide slots, which hold more
/// than its own window of unacknowledged packets.
fn send_shape(adapter: &AdapterLimits) -> (u32, u32) {
    if adapter.software {
        (2, 16)
    } else {
        (4, 4)
    }
}

/// The size of the send queue, rounded up to one less than a power of two to fill the adapter's
/// ring.
fn send_queue(depth: u16, adapter: &AdapterLimits) -> u32 {
    let slots = u32::from(depth.max(MIN_SEND_DEPTH)).saturating_mul(send_shape(adapter).0);
    slots
        .next_power_of_two()
        .saturating_sub(1)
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
        width: wrq_sge.max(send_shape(adapter).1).min(adapter.max_sge),
    }
}

/// The fewest receives to keep posted on a shared receive queue: one for each of a peer's credits.
/// A burst beyond that waits for the adapter's retry, while the queue grows.
///
/// On iWARP a message that finds no receive ends its connection. So there it is twice all that one
/// peer may fill, and one more for each connection.
pub fn shared_receives(depth: u16, connections: u32, iwarp: bool) -> u32 {
    if iwarp {
        return receives(depth)
            .max(64)
            .saturating_mul(2)
            .saturating_add(connections);
    }
    u32::from(depth).max(MIN_SHARED_RECEIVES)
}

/// The size to try after the adapter has refused a completion queue of `entries`, if a smaller one
/// would do. irdma needs contiguous memory for the whole queue.
pub fn fewer_completions(entries: u32, needed: u32) -> Option<u32> {
    (entries > needed).then(|| (entries / 2).max(needed))
}

/// The size of a new completion queue for queue pairs that need `own` entries each, besides the
/// `shared` ones of their receive queue. It serves at least 16 if the adapter allows. A size is one
/// less than a power of two, to which adapters round.
pub fn completions(own: u32, shared: u32, adapter: &AdapterLimits) -> u32 {
    let wanted = own
        .saturating_mul(16)
        .saturating_add(shared)
        .max(COMPLETIONS);
    let ring = wanted.saturating_add(1).checked_next_power_of_two();
    ring.map_or(wanted, |ring| ring.saturating_sub(1))
        .min(adapter.max_cqe)
}

/// How many buffers of [`MAX_MESSAGE`] bytes to use for a `message` of this size, limited by the
/// protocol and by the adapter's scatter `entries` in a work request.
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

/// The memory regions to make ahead of need: one for each credit, and at least 32.
pub fn regions(depth: u16) -> usize {
    usize::from(depth).max(32)
}
