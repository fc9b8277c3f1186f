// SPDX-License-Identifier: GPL-2.0

//! The shim's form of the tunables.

use crate::bindings as c;
use crate::proto::tunables::{Key, Tunables};

macro_rules! conversions {
    ($($field:ident)*) => {
        pub(super) fn from_c(raw: &c::o2ib_tunables) -> Tunables {
            Tunables { $($field: raw.$field,)* }
        }

        pub(super) fn to_c(tunables: &Tunables) -> c::o2ib_tunables {
            c::o2ib_tunables { $($field: tunables.$field,)* }
        }
    };
}

conversions! {
    peer_timeout peer_credits peer_buffer_credits credits peercredits_hiw map_on_demand
    concurrent_sends fmr_pool_size fmr_flush_trigger fmr_cache timeout conns_per_peer ntx tos
}

/// Gives `None` for a key that is unknown, obsolete or read-only.
pub(super) fn key(raw: u32) -> Option<Key> {
    Some(match raw {
        c::O2IB_KEY_PEERCREDITS_HIW => Key::PeercreditsHiw,
        c::O2IB_KEY_CONCURRENT_SENDS => Key::ConcurrentSends,
        c::O2IB_KEY_FMR_POOL_SIZE => Key::FmrPoolSize,
        c::O2IB_KEY_FMR_FLUSH_TRIGGER => Key::FmrFlushTrigger,
        c::O2IB_KEY_FMR_CACHE => Key::FmrCache,
        c::O2IB_KEY_NTX => Key::Ntx,
        c::O2IB_KEY_CONNS_PER_PEER => Key::ConnsPerPeer,
        c::O2IB_KEY_TOS => Key::Tos,
        _ => return None,
    })
}
