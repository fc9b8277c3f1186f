// SPDX-License-Identifier: GPL-2.0

//! What the module's parameters mean. The writable ones are read each time they are needed.

use crate::base::errno::Errno;
use crate::base::text::Printable;
use crate::base::time::Duration;
use crate::lnet::{self, log::log};
use crate::os::{self, params, Result};
use crate::proto::channel::Clock;
use crate::proto::conn::EchoTimeout;
use crate::proto::dial;
use crate::proto::nid::Nid;
use crate::proto::resume;
use crate::proto::route::DirectGet;
use crate::proto::tunables::{self, BadValue, Tunables};
use crate::proto::wire::{Features, MAX_MESSAGE};
use crate::rdma::ConnParams;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

/// The longest sleep of the housekeeping threads. Within it a changed `timeout` or `keepalive`
/// takes effect, a lost listener is retried, and pools are maintained.
pub(super) const HOUSEKEEPING_PERIOD: Duration = Duration::secs(1);
const MAX_BUSY_POLL_MICROS: u32 = 1000;
/// The most that a retry count can be. For receiver-not-ready retries it means "for ever".
const MAX_RETRIES: u8 = 7;

pub(super) fn log_bad_value(bad: BadValue) -> Errno {
    log!(Error, "{bad}");
    bad.errno
}

pub(super) fn check_at_load() -> Result {
    tunables::check_tos(params::tos().into())
        .map(drop)
        .map_err(log_bad_value)
}

/// The module parameters that an interface inherits, before any clamping.
pub(super) fn module_tunables() -> Tunables {
    Tunables {
        peer_timeout: params::peer_timeout(),
        peer_credits: params::peer_credits(),
        peer_buffer_credits: params::peer_buffer_credits(),
        credits: params::credits(),
        peercredits_hiw: params::peer_credits_hiw() as u32,
        map_on_demand: params::map_on_demand() as u32,
        concurrent_sends: params::concurrent_sends() as u32,
        fmr_pool_size: params::fmr_pool_size() as u32,
        fmr_flush_trigger: params::fmr_flush_trigger() as u32,
        fmr_cache: params::fmr_cache() as u32,
        timeout: timeout_seconds(),
        conns_per_peer: params::conns_per_peer() as u16,
        ntx: params::ntx() as u16,
        tos: params::tos() as i16,
    }
}

pub(super) fn timeout_seconds() -> u32 {
    tunables::timeout(params::timeout(), lnet::timeout)
}

pub(super) fn timeout() -> Duration {
    Duration::secs(timeout_seconds().into())
}

pub(super) fn resolve_timeout() -> Duration {
    dial::resolve_timeout((params::timeout() == 0).then(timeout))
}

#[inline(always)]
pub(super) fn clock() -> Clock {
    Clock {
        now: os::now(),
        timeout: timeout(),
    }
}

pub(super) fn keepalive() -> Option<Duration> {
    u64::try_from(params::keepalive())
        .ok()
        .filter(|seconds| *seconds > 0)
        .map(Duration::secs)
}

pub(super) fn echo_timeout() -> EchoTimeout {
    let seconds = params::echo_timeout();
    EchoTimeout((seconds > 0).then(|| Duration::secs(seconds.into())))
}

/// The features to offer on a new connection.
pub(super) fn features() -> Features {
    let features = Features(params::features()).within(Features::ALL);
    match params::resume_timeout() {
        0 => features.without(Features::RESUME),
        _ => features,
    }
}

/// The longest that a broken connection's session is held.
pub(super) fn hold_limit() -> Duration {
    resume::hold_limit(params::resume_timeout(), timeout())
}

/// The largest message for a connection that offers `features`.
pub(super) fn max_message(features: Features) -> u32 {
    let eager = features.has(Features::EAGER.with(Features::VALUES));
    let least = MAX_MESSAGE as u32;
    if eager {
        params::max_eager().max(least)
    } else {
        least
    }
}

/// The `timeout` and `keepalive` last seen, and whether they have changed since `connd` asked.
static PERIODS: AtomicU64 = AtomicU64::new(0);
static PERIODS_CHANGED: AtomicBool = AtomicBool::new(false);

/// Records the present `timeout` and `keepalive`. Call it before setting a timer from them, so that
/// a value that is changed back before `connd` looks still counts as a change.
pub(super) fn note_periods() {
    let periods = (u64::from(timeout_seconds()) << 32) | u64::from(params::keepalive() as u32);
    if PERIODS.swap(periods, SeqCst) != periods {
        PERIODS_CHANGED.store(true, SeqCst);
    }
}

/// Whether, since the last call, a timer may have been set from a `timeout` or `keepalive` other
/// than the present ones.
pub(super) fn periods_changed() -> bool {
    note_periods();
    PERIODS_CHANGED.swap(false, SeqCst)
}

pub(super) fn service() -> u16 {
    params::service() as u16
}

pub(super) fn summed() -> bool {
    params::cksum() != 0
}

pub(super) fn direct_get() -> DirectGet {
    DirectGet::from_parameter(params::direct_get())
}

pub(super) fn busy_poll() -> Option<Duration> {
    let micros = params::busy_poll();
    (micros > 0).then(|| Duration::micros(micros.min(MAX_BUSY_POLL_MICROS).into()))
}

/// The transport settings for a connection. An SRQ may be empty for a moment, so with one the peer
/// is told to retry soon and without limit.
pub(super) fn conn_params(shared_queue: bool, reads: u8) -> ConnParams {
    let retries = |count: i32| count.clamp(0, MAX_RETRIES.into()) as u8;
    ConnParams {
        retries: retries(params::retry_count()),
        rnr_retries: if shared_queue {
            MAX_RETRIES
        } else {
            retries(params::rnr_retry_count())
        },
        short_rnr_wait: shared_queue,
        reads,
    }
}

/// The NIDs in `persistent_peers`. An error holds the word that is not a NID.
pub(super) fn persistent_peers(
) -> impl Iterator<Item = core::result::Result<Nid, Printable<'static>>> {
    let raw = params::persistent_peers();
    let text = core::str::from_utf8(raw);
    let words = Nid::parse_list(text.unwrap_or_default());
    let words = words.map(|word| word.map_err(|word| Printable(word.as_bytes())));
    words.chain(text.is_err().then_some(Err(Printable(raw))))
}
