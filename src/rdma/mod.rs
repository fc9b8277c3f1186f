// SPDX-License-Identifier: GPL-2.0

//! Safe verbs and connection management. Nothing here knows of LNet.
//!
//! Whatever a posted work request names is owned by its queue, and comes back with its completion
//! or when the queue pair is destroyed. Pages that a peer can reach stay in their [`Bulk`] until
//! their key is dead. Objects hold references to those that must
//! outlive them, and dropping one waits for its callbacks.

mod bulk;
mod cm;
mod completions;
mod cq;
mod deferred;
mod device;
mod dma;
mod events;
mod handshake;
mod listener;
mod mapping;
mod pd;
mod qp;
mod recv;
mod region;
mod requests;
mod send;
mod send_buffer;
mod srq;

pub(crate) use bulk::{Bulk, RemoteInvalidation};
pub(crate) use cm::{CmId, Handler, Locked};
pub(crate) use cq::{Cq, CqReservation, Notify, BATCH};
pub(crate) use device::{Client, Device, DeviceRef, DeviceWatcher, Resources, CM_IDS};
use dma::{Dma, DmaBlock};
pub(crate) use events::Owner;
pub(crate) use handshake::{ConnParams, FabricIds};
pub(crate) use listener::{Acceptor, ConnRequest, Listener, Location};
pub(crate) use pd::Pd;
pub(crate) use qp::Qp;
pub(crate) use recv::{RecvBuffer, RecvPage, MAX_CHAIN, RECV_PAGE_SIZE};
pub(crate) use region::{Access, Region};
pub(crate) use requests::{Direction, Remote};
use send::CELL_SIZE;
pub(crate) use send::{SendOptions, TxMemory};
pub(crate) use send_buffer::SendBuffer;
pub(crate) use srq::Srq;

use crate::os::alloc::BoxedSlice;
use crate::os::{reclaim, Result};

/// A C structure for which all zeroes is a value.
///
/// # Safety
///
/// The type holds only integers, raw pointers, optional functions and aggregates of those.
unsafe trait Plain: Sized {
    fn zero() -> Self {
        // SAFETY: The type holds only integers, raw pointers and optional functions, for which zero
        // is valid.
        unsafe { core::mem::zeroed() }
    }

    /// Makes `list` at least `len` long. If it must grow, which may sleep, its contents are lost.
    #[inline(always)]
    fn reserve(list: &mut BoxedSlice<Self>, len: usize) -> Result {
        #[cold]
        fn zeroes<T: Plain>(len: usize) -> Result<BoxedSlice<T>> {
            let len = len.checked_next_power_of_two().unwrap_or(len);
            reclaim::with_reserves(|| BoxedSlice::try_new(len, || Ok(T::zero())))
        }

        if list.len() < len {
            *list = zeroes(len)?;
        }
        Ok(())
    }
}

macro_rules! plain {
    ($($name:ident)*) => {$(
        // SAFETY: bindgen builds these C structures only from integers, raw pointers, optional
        // functions and aggregates of those.
        unsafe impl Plain for crate::bindings::$name {}
    )*};
}

plain! {
    ib_client ib_cq_init_attr ib_event_handler ib_port_attr ib_qp_attr ib_qp_init_attr ib_rdma_wr
    ib_recv_wr ib_reg_wr ib_send_wr ib_sge ib_srq_attr ib_srq_init_attr ib_wc rdma_cm_event rdma_conn_param
    scatterlist sockaddr_in
}
