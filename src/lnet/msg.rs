// SPDX-License-Identifier: GPL-2.0

//! An LNet message, which is finalised exactly once.

use super::log::log;
use super::Ni;
use crate::base::errno::Errno;
use crate::bindings as c;
use crate::os::{PageOwner, Pages, Result};
use crate::proto::outcome::{Failure, Health, Outcome};
use crate::proto::resume::Routes;
use core::ptr::NonNull;

const HEALTH: [(Health, c::o2ib_health); 11] = [
    (Health::Ok, c::O2IB_HEALTH_OK),
    (Health::LocalInterrupt, c::O2IB_HEALTH_LOCAL_INTERRUPT),
    (Health::LocalDropped, c::O2IB_HEALTH_LOCAL_DROPPED),
    (Health::LocalAborted, c::O2IB_HEALTH_LOCAL_ABORTED),
    (Health::LocalNoRoute, c::O2IB_HEALTH_LOCAL_NO_ROUTE),
    (Health::LocalError, c::O2IB_HEALTH_LOCAL_ERROR),
    (Health::LocalTimeout, c::O2IB_HEALTH_LOCAL_TIMEOUT),
    (Health::RemoteError, c::O2IB_HEALTH_REMOTE_ERROR),
    (Health::RemoteDropped, c::O2IB_HEALTH_REMOTE_DROPPED),
    (Health::RemoteTimeout, c::O2IB_HEALTH_REMOTE_TIMEOUT),
    (Health::NetworkTimeout, c::O2IB_HEALTH_NETWORK_TIMEOUT),
];

/// Consumed by [`Msg::finalize`]. Dropping it instead is a bug, which fails the message.
///
/// # Invariants
///
/// We must finalise `raw`, and then any `reply`, and `buf` describes its pages.
/// If `may_reply`, it is an unrouted GET that has no reply yet.
pub(crate) struct Msg {
    raw: NonNull<c::o2ib_msg>,
    reply: Option<NonNull<c::o2ib_msg>>,
    buf: c::o2ib_buf,
    may_reply: bool,
}

// SAFETY: Any thread may finalise a message.
unsafe impl Send for Msg {}

impl Msg {
    /// # Safety
    ///
    /// The caller must finalise `raw`, and passes that duty on. `buf` describes its pages. If
    /// `may_reply`, it is an unrouted GET that has no reply yet.
    pub(super) unsafe fn new(
        raw: NonNull<c::o2ib_msg>,
        buf: &c::o2ib_buf,
        may_reply: bool,
    ) -> Self {
        Self {
            raw,
            reply: None,
            buf: c::o2ib_buf { ..*buf },
            may_reply,
        }
    }

    /// Creates LNet's reply message for a direct GET, since no REPLY will arrive for one. It is
    /// finalised along with the GET.
    pub(crate) fn expect_reply(&mut self, ni: &Ni) -> Result {
        if !core::mem::take(&mut self.may_reply) {
            return Err(Errno::EINVAL);
        }
        // SAFETY: The interface is live, and `may_reply` said that the message is an unrouted GET
        // that has no reply yet.
        let reply = unsafe { c::o2ib_shim_create_reply(ni.raw(), self.raw.as_ptr()) };
        self.reply = NonNull::new(reply);
        self.reply.map(drop).ok_or(Errno::EIO)
    }

    /// The failure that one of LNet's drop rules wants for this send.
    #[inline(always)]
    pub(crate) fn injected_failure(&self) -> Option<Failure> {
        let mut code = c::O2IB_HEALTH_OK;
        // SAFETY: The message is live.
        let fails = unsafe { c::o2ib_shim_inject_error(self.raw.as_ptr(), &mut code) };
        let known = || HEALTH.iter().find(|(_, known)| *known == code);
        Some(Failure(Errno::EINVAL, fails.then(known)??.0))
    }

    /// The ways in which LNet could reach the next hop of a message that it has asked us to send.
    /// The caller must hold no spinlock.
    pub(crate) fn routes(&self) -> Routes {
        let mut raw = c::o2ib_routes {
            local_nis: 0,
            peer_nis: 0,
            routers: 0,
        };
        // SAFETY: The message is live, and the pointer is valid for the call.
        unsafe { c::o2ib_shim_routes(self.raw.as_ptr(), &mut raw) };
        Routes {
            local_interfaces: raw.local_nis,
            peer_interfaces: raw.peer_nis,
            routers: (raw.routers > 0).then_some(raw.routers),
        }
    }

    /// Gives the message and its pages back to LNet. May sleep, and may call the driver.
    #[inline(always)]
    pub(crate) fn finalize(self, ni: &Ni, outcome: Outcome) {
        let (raw, reply, sink) = (self.raw, self.reply, self.buf.len);
        core::mem::forget(self);
        // SAFETY: The message and its reply are ours to finalise, and `self` is gone, so this
        // happens once. A reply's sink is the GET's buffer.
        unsafe {
            match (reply, outcome) {
                (None, Ok(_)) => c::o2ib_shim_finalize(raw.as_ptr(), 0, c::O2IB_HEALTH_OK),
                (Some(reply), Ok(len)) if len <= sink => {
                    c::o2ib_shim_set_reply_len(ni.raw(), reply.as_ptr(), len);
                    c::o2ib_shim_finalize(raw.as_ptr(), 0, c::O2IB_HEALTH_OK);
                    c::o2ib_shim_finalize(reply.as_ptr(), 0, c::O2IB_HEALTH_OK);
                }
                (_, Ok(_)) => fail(raw, reply, Failure::blameless(Errno::EPROTO)),
                (_, Err(failure)) => fail(raw, reply, failure),
            }
        }
    }
}

/// # Safety
///
/// `raw` and any `reply` are the caller's to finalise, and are not used again.
#[cold]
unsafe fn fail(
    raw: NonNull<c::o2ib_msg>,
    reply: Option<NonNull<c::o2ib_msg>>,
    Failure(errno, health): Failure,
) {
    let known = HEALTH.iter().find(|(known, _)| *known == health);
    let code = known.map_or(c::O2IB_HEALTH_LOCAL_ERROR, |(_, code)| *code);
    // SAFETY: The caller gives up the message.
    unsafe { c::o2ib_shim_finalize(raw.as_ptr(), errno.status(), code) };
    if let Some(reply) = reply {
        // SAFETY: The caller gives up the reply. Only the GET carries health.
        unsafe { c::o2ib_shim_finalize(reply.as_ptr(), errno.status(), c::O2IB_HEALTH_OK) };
    }
}

impl Drop for Msg {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        fn report() {
            log!(Error, "BUG: a message was dropped unfinished");
        }

        report();
        // SAFETY: The message and its reply are ours to finalise, and `self` is not used again.
        unsafe { fail(self.raw, self.reply, Failure::blameless(Errno::EIO)) };
    }
}

// SAFETY: LNet keeps the pages until the message is finalised, which consumes or drops it.
// `buf` never changes, so `pages` always gives the same ones.
unsafe impl PageOwner for Msg {
    #[inline(always)]
    fn pages(&self) -> Pages<'_> {
        let c::o2ib_buf {
            vec,
            count,
            offset,
            len,
            gpu,
            sink,
        } = self.buf;
        if vec.is_null() || len == 0 {
            // SAFETY: The range is empty, so it refers to no page.
            return unsafe { Pages::new(&[], 0, 0, sink, gpu) };
        }
        // SAFETY: `buf` is from the shim, which keeps `vec`'s `count` entries and their pages valid
        // until the message is finalised. That consumes or drops `self`, which the result borrows.
        unsafe {
            Pages::new(
                core::slice::from_raw_parts(vec, count as usize),
                offset,
                len,
                sink,
                gpu,
            )
        }
    }

    unsafe fn map_gpu(
        device: *mut c::device,
        list: &mut [c::scatterlist],
        direction: c::dma_data_direction,
    ) -> i32 {
        // SAFETY: The caller guarantees that `device` is live or null, and that `list` is an
        // initialised table of a message's pages.
        unsafe { c::o2ib_shim_gpu_map(device, list.as_mut_ptr(), list.len() as i32, direction) }
    }

    unsafe fn unmap_gpu(
        device: *mut c::device,
        list: &mut [c::scatterlist],
        direction: c::dma_data_direction,
    ) {
        // SAFETY: The caller passes the arguments of a `map_gpu` that mapped something, and
        // guarantees that the device has finished with the pages.
        unsafe { c::o2ib_shim_gpu_unmap(device, list.as_mut_ptr(), list.len() as i32, direction) };
    }

    fn inject_short_map(&self) -> bool {
        // SAFETY: It has no preconditions.
        unsafe { c::o2ib_shim_inject_short_map() }
    }
}
