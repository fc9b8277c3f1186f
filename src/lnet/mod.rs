// SPDX-License-Identifier: GPL-2.0

//! Safe LNet, over the narrow interface of `bindings/lnet_shim.h`.
//!
//! Parsing, finalising and reporting a peer can sleep and can call the driver again, so no lock of
//! the driver's may be held across them.

pub(crate) mod cpt;
pub(crate) mod entry;
mod export;
pub(crate) mod log;
mod msg;
mod ni;
mod tunables;

use crate::os::{Arc, Foreign, Result};
use crate::proto::nid::Nid;
use crate::proto::tunables::{Key, Tunables};
use crate::proto::wire::LNET_HEADER_SIZE;

pub(crate) use entry::Registration;
pub(crate) use export::export;
pub(crate) use msg::Msg;
pub(crate) use ni::{device_priority, Ni, NiRequest, Startup};

/// A message to send.
pub(crate) struct Outbound<'a> {
    pub(crate) header: &'a [u8; LNET_HEADER_SIZE],
    /// Being forwarded, or bound for a router.
    pub(crate) routed: bool,
    /// Sent in order to free memory, by a task that may use the kernel's reserves.
    pub(crate) vmflush: bool,
    pub(crate) msg: Msg,
}

/// An LNet driver. Its methods may sleep unless they say otherwise.
pub(crate) trait Driver: Send + Sync + Sized + 'static {
    type Net: Send + Sync;
    /// The way to a message's next hop.
    type Route;
    /// A received message while LNet has it.
    type Rx: Foreign;

    fn startup(
        this: &Arc<Self>,
        startup: &Startup<'_>,
        ni: Ni,
        request: NiRequest<'_>,
    ) -> Result<Arc<Self::Net>>;

    /// Must cause the net's [`Ni`] to be dropped eventually. LNet's shutdown call waits until then.
    fn shutdown(&self, net: Arc<Self::Net>);

    /// Called after a failed start-up or a shutdown, once its [`Ni`] has been dropped.
    fn clean_up(&self);

    /// Finds the way to the next hop. The net can be shut down as soon as the message has been
    /// finalised, so the route must own whatever [`Driver::send`] will use.
    fn route(net: &Arc<Self::Net>, target: Nid) -> Self::Route;

    fn send(route: Self::Route, outbound: Outbound<'_>);

    /// `msg` is where the payload goes, or for a direct GET where it comes from.
    fn receive(rx: Self::Rx, msg: Option<Msg>);

    /// A peer's NID and reference count.
    fn peer_at(net: &Self::Net, index: u32) -> Result<(Nid, u32)>;

    /// A connection's peer and path MTU.
    fn conn_at(net: &Self::Net, index: u32) -> Result<(Nid, u32)>;

    /// Prints a peer's connections, and gives its reference count.
    fn debug_peer(net: &Self::Net, nid: Nid) -> Result<u32>;

    fn disconnect(net: &Self::Net, nid: Nid) -> Result;

    fn delete_peer(net: &Self::Net, nid: Nid) -> Result;

    /// Must not sleep.
    fn device_priority(net: &Self::Net, gpu: u32) -> u32;

    /// Seconds. Must not sleep.
    fn timeout() -> u32;

    fn default_tunables(given: Tunables) -> Tunables;

    /// Must not sleep.
    fn set_tunable(tunables: &mut Tunables, key: Key, value: i64) -> Result;
}

/// The driver that the shim calls.
///
/// # Safety
///
/// Only [`export!`] implements it. Its symbols can be defined once, so there is one such type.
pub(crate) unsafe trait Exported: Driver {}

/// The type that the shim's `rx` pointers stand for.
///
/// # Safety
///
/// It is the [`Exported`] driver's `Rx`.
pub(crate) unsafe trait ExportedRx: Foreign {}

/// LNet's LND timeout, in seconds. Any context.
pub(crate) fn timeout() -> i32 {
    // SAFETY: It has no preconditions.
    unsafe { crate::bindings::o2ib_shim_lnd_timeout() }
}
