// SPDX-License-Identifier: GPL-2.0

//! An address's link state, and failover to another adapter.
//!
//! An event only triggers a fresh query of the state, so it does not matter if events are lost or
//! reordered.

use super::Address;
use crate::base::interface::Interface;
use crate::driver::dev::Adapter;
use crate::lnet::log::log;
use crate::os::{params, Arc};
use core::sync::atomic::Ordering::Relaxed;

impl Address {
    /// Whether the address may move to another adapter while its listener lives.
    fn may_move(interface: &Interface) -> bool {
        params::dev_failover() > 1 || (params::dev_failover() == 1 && interface.bond)
    }

    /// Brings the listener, the adapter and the nets' link state up to date. Returns `true` if it
    /// should be called again soon, because there is no listener or the port query failed. Sleeps,
    /// and takes RTNL.
    pub(crate) fn refresh(this: &Arc<Self>) -> bool {
        let mut interface = None;
        this.dev.namespace.interfaces(|candidate| {
            if candidate.addr == Some(this.dev.addr)
                && !interface.is_some_and(|best: Interface| best.running)
            {
                interface = Some(candidate);
            }
        });

        let mut binding = this.binding.lock();
        if binding.closed {
            return false;
        }
        if this
            .dev
            .adapter()
            .is_some_and(|adapter| adapter.pd.is_sealed())
        {
            this.detach(&mut binding);
        }
        match &interface {
            // The address may come back on another network device, whose requests this listener
            // would not get.
            None => binding.listener = None,
            Some(interface) => {
                if Self::may_move(interface)
                    && Self::bind(this, 0).is_ok_and(|(_, location)| !this.is_at(&location))
                {
                    log!(
                        Warning,
                        "{}: the address has moved to another RDMA port",
                        this.dev.addr
                    );
                    this.detach(&mut binding);
                }
                // A failure shows in the link state, and is tried again.
                let _ = Self::attach(this, &mut binding);
            }
        }

        drop(binding);

        // Query the port with `binding` unlocked, since some adapters take RTNL for it.
        let ask = |adapter: Arc<Adapter>| {
            let (device, port) = (&adapter.pd.open, adapter.port);
            // RoCE paths take their MTU from the address's own network device. That may be a VLAN
            // with a smaller MTU than its port.
            let limit = interface.and_then(|it| device.roce_mtu(port, it.mtu));
            let limited = |(active, mtu): (bool, u32)| (active, mtu.min(limit.unwrap_or(mtu)));
            device.port(port).map(limited)
        };
        let answer = this.dev.adapter().map(ask);

        let mut binding = this.binding.lock();
        // A query can fail for want of memory, and then says nothing about the port.
        if let Some(Ok(port)) = answer {
            binding.port = port;
        }
        let (active, mtu) = binding.port;
        this.dev.port_mtu.store(mtu, Relaxed);
        let adapter = this.dev.adapter();
        let failed = adapter
            .as_ref()
            .is_some_and(|adapter| adapter.device().has_failed());
        let link = match (interface, adapter) {
            (None, _) => Err("its address is gone"),
            (Some(interface), _) if !interface.enabled => Err("its interface is down"),
            (Some(interface), _) if !interface.running => Err("its interface has no carrier"),
            (_, None) => Err("it has no RDMA device"),
            _ if failed => Err("its RDMA device has failed"),
            _ if !active => Err("its RDMA port is down"),
            _ if binding.listener.is_none() => Err("it cannot listen"),
            _ => Ok(()),
        };
        this.nets().for_each(|net| net.set_link(link));
        if !core::mem::replace(&mut binding.failed, failed) && failed {
            this.close_connections();
        }
        (interface.is_some() && binding.listener.is_none()) || matches!(answer, Some(Err(_)))
    }
}
