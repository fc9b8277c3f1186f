// SPDX-License-Identifier: GPL-2.0

//! LNet's driver for InfiniBand, RoCE and iWARP. `Documentation/developer/architecture.md` is the map.

#![cfg_attr(o2ib_portable, no_std, feature(coerce_unsized, unsize))]
#![deny(clippy::arithmetic_side_effects, clippy::indexing_slicing)]

// The host tests use `base` and `proto` as a library, and so use more of them.
#[allow(unreachable_pub)]
mod base;
#[path = "../bindings/mod.rs"]
mod bindings;
mod driver;
mod lnet;
mod os;
#[allow(unreachable_pub, unused_imports)]
mod proto;
mod rdma;

use driver::Lnd;

os::module!(Ko2iblnd);
lnet::export!(Lnd);

/// The module. Its fields are dropped in order, so LNet stops calling the driver before the rest is
/// torn down.
struct Ko2iblnd {
    _registration: lnet::Registration<Lnd>,
    _loaded: driver::Loaded,
}

impl os::Module for Ko2iblnd {
    fn init() -> os::Result<Self> {
        os::check_linkage()?;
        let loaded = driver::Loaded::new()?;
        Ok(Self {
            _registration: lnet::Registration::new(loaded.lnd.clone())?,
            _loaded: loaded,
        })
    }
}
