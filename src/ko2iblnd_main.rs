// SPDX-License-Identifier: GPL-2.0

//! LNet's driver for InfiniBand, RoCE and iWARP. `Documentation/architecture.md` is the map.

#![deny(clippy::arithmetic_side_effects, clippy::indexing_slicing)]

#[path = "../bindings/mod.rs"]
mod bindings;
mod driver;
mod lnet;
mod os;
// The host tests use it as a library, and so use more of it.
#[allow(unreachable_pub, unused_imports)]
mod proto;
mod rdma;

use driver::Lnd;

kernel::macros::module! {
    type: Ko2iblnd,
    name: "ko2iblnd",
    description: "LNet driver for InfiniBand, RoCE and iWARP",
    license: "GPL",
}

/// The fields are dropped in order: first whatever can call in.
struct Ko2iblnd {
    _registration: lnet::Registration,
    _loaded: driver::Loaded,
}

impl kernel::Module for Ko2iblnd {
    fn init(_: &'static kernel::ThisModule) -> kernel::error::Result<Self> {
        let loaded = driver::Loaded::new().map_err(os::load_error)?;
        Ok(Self {
            _registration: lnet::Registration::new(loaded.lnd.clone()).map_err(os::load_error)?,
            _loaded: loaded,
        })
    }
}
