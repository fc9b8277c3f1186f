// SPDX-License-Identifier: GPL-2.0

//! Binding an address to its RDMA adapter and listening on it, and releasing both again.

use super::{Address, Binding};
use crate::base::errno::Errno;
use crate::driver::dev::Adapter;
use crate::driver::settings;
use crate::os::{Arc, Fifo, Result};
use crate::proto::reason::Reason;
use crate::rdma::{Listener, Location};
use core::net::SocketAddrV4;

impl Address {
    /// If no net is left, releases the listener and the adapter permanently. Returns whether it
    /// did.
    pub(super) fn close_if_unused(&self) -> bool {
        let mut binding = self.binding.lock();
        binding.closed = self.nets.lock().is_empty();
        if binding.closed {
            self.detach(&mut binding);
        }
        binding.closed
    }

    /// Makes sure that there is a listener, and gives its adapter. Sleeps.
    pub(crate) fn listen(this: &Arc<Self>) -> Result<Arc<Adapter>> {
        Self::attach(this, &mut this.binding.lock())?;
        this.dev.adapter().ok_or(Errno::ENODEV)
    }

    pub(super) fn bind(this: &Arc<Self>, port: u16) -> Result<(Listener<Self>, Location)> {
        Listener::bind(
            &this.monitor.client,
            &this.dev.namespace,
            SocketAddrV4::new(this.dev.addr, port),
            this,
        )
    }

    pub(super) fn is_at(&self, location: &Location) -> bool {
        self.dev.adapter().is_some_and(|adapter| {
            Arc::ptr_eq(adapter.pd.open.device(), &location.device) && adapter.port == location.port
        })
    }

    pub(super) fn attach(this: &Arc<Self>, binding: &mut Binding) -> Result {
        if binding.listener.is_some() {
            return Ok(());
        }
        let (mut listener, location) = Self::bind(this, settings::service())?;
        if !this.is_at(&location) {
            this.detach(binding);
            let adapter = Adapter::open(&location, this.quota)?;
            this.dev.replace_adapter(Some(adapter));
            // If the adapter's removal has begun, its handler may have searched the addresses
            // before we stored it.
            if this.release_if_removed(binding) {
                return Err(Errno::ENODEV);
            }
        }
        listener.listen()?;
        binding.listener = Some(listener);
        Ok(())
    }

    pub(super) fn detach(&self, binding: &mut Binding) {
        (binding.listener, binding.port) = (None, (false, 0));
        let adapter = self.dev.replace_adapter(None);
        self.close_connections();
        drop(adapter);
    }

    pub(super) fn close_connections(&self) {
        for net in self.nets() {
            net.conns
                .iter()
                .for_each(|conn| conn.close(Reason::DeviceGone));
            for peer in net.peer_timers.iter() {
                peer.end_holds(&net, Reason::DeviceGone);
            }
        }
    }

    /// Releases the adapter if it is being removed, and returns whether it did. Nothing may take
    /// RTNL with `binding` locked, since the removing thread may hold RTNL.
    pub(super) fn release_if_removed(&self, binding: &mut Binding) -> bool {
        if !self.dev.is_being_removed() {
            return false;
        }
        // Close the connections before marking the link as down, which LNet announces to its peers.
        // If that message were sent on a connection that is about to close, LNet would hold its
        // configuration lock until the answer timed out.
        let adapter = self.dev.replace_adapter(None);
        self.close_connections();
        self.nets()
            .for_each(|net| net.set_link(Err("its RDMA device is being removed")));
        self.detach(binding);
        drop(adapter);
        true
    }

    #[cfg(o2ib_faults)]
    pub(crate) fn inject(&self, code: u32) {
        self.binding
            .lock()
            .listener
            .as_ref()
            .inspect(|listener| listener.inject(code));
    }
}
