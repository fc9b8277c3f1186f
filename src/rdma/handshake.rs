// SPDX-License-Identifier: GPL-2.0

//! Connecting and accepting: the steps that need both an identifier and its queue pair.

use super::{Locked, Owner, Plain, Qp};
use crate::base::adapter::mtu_bytes;
use crate::base::errno::Errno;
use crate::bindings as c;
use crate::os::{check, fault, Result};
use core::net::Ipv6Addr;
use core::num::NonZeroU32;
use core::ptr::NonNull;

/// The code for the RNR timer, which is how long a peer waits to retry when we have no receive
/// posted: 0.64 ms.
const SHORT_RNR_TIMER: u8 = 12;

/// Transport settings for connecting and accepting.
#[derive(Clone, Copy)]
pub(crate) struct ConnParams {
    pub(crate) retries: u8,
    /// How many times the peer retries when we have no receive posted; 7 means for ever.
    pub(crate) rnr_retries: u8,
    /// Set a short RNR timer, since a shared receive queue refills quickly.
    pub(crate) short_rnr_wait: bool,
    /// RDMA reads that may be under way in each direction.
    pub(crate) reads: u8,
}

/// The numbers and addresses by which the fabric's tools know a connection.
#[derive(Clone, Copy, Default)]
pub(crate) struct FabricIds {
    pub(crate) qp: Option<NonZeroU32>,
    pub(crate) peer_qp: Option<NonZeroU32>,
    /// iWARP has no GIDs.
    pub(crate) peer_gid: Option<Ipv6Addr>,
    /// Only InfiniBand and Omni-Path have LIDs.
    pub(crate) peer_lid: Option<NonZeroU32>,
}

impl Locked<'_> {
    /// Returns the path's MTU in bytes, after overwriting it with any `forced` value. iWARP has no
    /// path MTU.
    pub(crate) fn path_mtu<H: Owner>(&self, qp: &Qp<H>, forced: Option<u32>) -> Option<u32> {
        // SAFETY: The identifier is live, and we hold its handler's lock.
        let mtu = NonNull::new(unsafe { c::o2ib_rdma_path_mtu(self.raw()) })
            .filter(|_| qp.belongs_to(self))?;
        if let Some(code) =
            (c::IB_MTU_256..=c::IB_MTU_4096).find(|code| Some(mtu_bytes(*code)) == forced)
        {
            // SAFETY: The path record lives as long as the identifier, and we hold the handler's
            // lock.
            unsafe { mtu.as_ptr().write(code as u8) };
        }
        // SAFETY: The path record lives as long as the identifier, and we hold the handler's lock.
        Some(mtu_bytes(unsafe { mtu.as_ptr().read() }.into()))
    }

    fn handshake<H: Owner>(
        &self,
        qp: &Qp<H>,
        params: ConnParams,
        data: &[u8],
        verb: unsafe extern "C" fn(*mut c::rdma_cm_id, *mut c::rdma_conn_param) -> i32,
    ) -> Result {
        if !qp.belongs_to(self) {
            return Err(Errno::EINVAL);
        }
        let mut raw = c::rdma_conn_param::zero();
        if params.short_rnr_wait {
            // SAFETY: The identifier is live and of a reliable connection, and we hold its
            // handler's lock.
            unsafe { c::o2ib_rdma_set_min_rnr_timer(self.raw(), SHORT_RNR_TIMER) };
            // SAFETY: It writes at most one field of `raw`.
            unsafe { c::o2ib_conn_param_set_rnr_timer(&mut raw, SHORT_RNR_TIMER) };
        }
        raw.private_data = data.as_ptr().cast();
        raw.private_data_len = data.len().try_into().map_err(|_| Errno::EINVAL)?;
        raw.flow_control = 1;
        (raw.initiator_depth, raw.responder_resources) = (params.reads, params.reads);
        raw.retry_count = params.retries;
        raw.rnr_retry_count = params.rnr_retries;
        fault::point()?;
        // SAFETY: The identifier is live, and we hold its handler's lock. The borrow keeps the
        // queue pair, and the data is copied.
        check(unsafe { verb(self.raw(), &mut raw) })
    }

    /// Queries any queue pair for the attributes in `mask`. Sleeps.
    fn query_qp(&self, mask: u32) -> Option<c::ib_qp_attr> {
        let qp = self.qp()?;
        let (mut attr, mut init) = (c::ib_qp_attr::zero(), c::ib_qp_init_attr::zero());
        // SAFETY: The queue pair is live while we hold the handler's lock.
        let status = unsafe { c::ib_query_qp(qp.as_ptr(), &mut attr, mask as i32, &mut init) };
        (status == 0).then_some(attr)
    }

    /// The identifier's queue pair, which is live for as long as we hold the handler's lock.
    fn qp(&self) -> Option<NonNull<c::ib_qp>> {
        // SAFETY: The identifier is live. `Qp::destroy` clears this field under the handler's lock,
        // which we hold, before it destroys the queue pair.
        NonNull::new(unsafe { (*self.raw()).qp })
    }

    /// Identifies an established connection. Sleeps.
    pub(crate) fn fabric_ids(&self) -> FabricIds {
        // SAFETY: The identifier is live, and we hold its handler's lock.
        let (gid, lid) = unsafe {
            (
                c::o2ib_rdma_path_dgid(self.raw()),
                c::o2ib_rdma_path_dlid(self.raw()),
            )
        };
        // SAFETY: The queue pair is live while we hold the handler's lock.
        let number = |qp: NonNull<c::ib_qp>| unsafe { c::o2ib_ib_qp_num(qp.as_ptr()) };
        let peer_qp = self.query_qp(c::IB_QP_DEST_QPN).map(|it| it.dest_qp_num);
        FabricIds {
            qp: self.qp().map(number).and_then(NonZeroU32::new),
            peer_qp: peer_qp.and_then(NonZeroU32::new),
            // SAFETY: A GID has 16 bytes, and the path record lives as long as the identifier.
            peer_gid: unsafe { gid.cast::<[u8; 16]>().as_ref() }.map(|bytes| (*bytes).into()),
            peer_lid: NonZeroU32::new(lid),
        }
    }

    /// Makes sure that an established queue pair has the RNR timer of
    /// [`ConnParams::short_rnr_wait`], which not every connection manager sets. Returns the timer's
    /// code, if the queue pair can be queried.
    pub(crate) fn confirm_short_rnr_wait(&self) -> Option<u8> {
        let (qp, mask) = (self.qp()?, c::IB_QP_MIN_RNR_TIMER);
        let query = || self.query_qp(mask).map(|attr| attr.min_rnr_timer);
        query().filter(|code| *code == SHORT_RNR_TIMER).or_else(|| {
            let mut attr = c::ib_qp_attr::zero();
            attr.min_rnr_timer = SHORT_RNR_TIMER;
            // SAFETY: The queue pair is live while we hold the handler's lock. The mask leaves its
            // state alone, so one that has stopped stays so.
            unsafe { c::ib_modify_qp(qp.as_ptr(), &mut attr, mask as i32) };
            query()
        })
    }

    /// Moves any queue pair to the error state, as a fault of the adapter would. Sleeps.
    pub(crate) fn fail_qp(&self) -> Result {
        let qp = self.qp().ok_or(Errno::ENOENT)?;
        let mut attr = c::ib_qp_attr::zero();
        attr.qp_state = c::IB_QPS_ERR;
        // SAFETY: The queue pair is live while we hold the handler's lock.
        check(unsafe { c::ib_modify_qp(qp.as_ptr(), &mut attr, c::IB_QP_STATE as i32) })
    }

    pub(crate) fn connect<H: Owner>(&self, qp: &Qp<H>, params: ConnParams, data: &[u8]) -> Result {
        self.handshake(qp, params, data, c::rdma_connect_locked)
    }

    pub(crate) fn accept<H: Owner>(&self, qp: &Qp<H>, params: ConnParams, data: &[u8]) -> Result {
        self.handshake(qp, params, data, c::rdma_accept)
    }
}
