// SPDX-License-Identifier: GPL-2.0

//! An LNet message, which is finalised exactly once.

use super::log::log;
use super::Ni;
use crate::base::errno::Errno;
use crate::bindings as c;
use crate::os::{PageOwner, Pages, Result};
use crate::proto::outcome::{Failure, Health, Outcome};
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
/// While `raw` is `Some` we must finalise it, and then any `reply`, and `buf` describes its pages.
/// If `may_reply`, it is an unrouted GET that has no reply yet.
pub(crate) struct Msg {
    raw: Option<NonNull<c::o2ib_msg>>,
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
            raw: Some(raw),
            reply: None,
            buf: c::o2ib_buf { ..*buf },
            may_reply,
        }
    }

    /// Creates LNet's reply message for a direct GET, since no REPLY will arrive for one. It is
    /// finalised along with the GET.
    pub(crate) fn expect_reply(&mut self, ni: &Ni) -> Result {
        let raw = self
            .raw
            .filter(|_| core::mem::take(&mut self.may_reply))
            .ok_or(Errno::EINVAL)?;
        // SAFETY: The interface is live, and the message is an unrouted GET.
        self.reply = NonNull::new(unsafe { c::o2ib_shim_create_reply(ni.raw(), raw.as_ptr()) });
        self.reply.map(drop).ok_or(Errno::EIO)
    }

    /// The failure that one of LNet's drop rules wants for this send.
    pub(crate) fn injected_failure(&self) -> Option<Failure> {
        let mut code = c::O2IB_HEALTH_OK;
        // SAFETY: The message is live.
        let fails = unsafe { c::o2ib_shim_inject_error(self.raw?.as_ptr(), &mut code) };
        let (health, _) = HEALTH
            .into_iter()
            .find(|(_, known)| fails && *known == code)?;
        Some(Failure(Errno::EINVAL, health))
    }

    /// Gives the message and its pages back to LNet. May sleep, and may call the driver.
    pub(crate) fn finalize(mut self, ni: &Ni, mut outcome: Outcome) {
        match (self.reply, outcome) {
            (Some(_), Ok(len)) if len > self.buf.len => {
                outcome = Err(Failure::blameless(Errno::EPROTO))
            }
            // SAFETY: The interface and the reply are live, and the length fits the sink.
            (Some(reply), Ok(len)) => unsafe {
                c::o2ib_shim_set_reply_len(ni.raw(), reply.as_ptr(), len)
            },
            _ => {}
        }
        self.finish(outcome.err());
    }

    fn finish(&mut self, failure: Option<Failure>) {
        let (status, health) = failure.map_or((0, Health::Ok), |Failure(errno, health)| {
            (errno.status(), health)
        });
        let code = HEALTH.into_iter().find(|(known, _)| *known == health);
        let code = code.map_or(c::O2IB_HEALTH_LOCAL_ERROR, |(_, code)| code);
        // Only the GET carries health, not its reply.
        for (msg, code) in [
            (self.raw.take(), code),
            (self.reply.take(), c::O2IB_HEALTH_OK),
        ] {
            if let Some(msg) = msg {
                // SAFETY: The message is ours to finalise, and `take` has cleared our pointer, so
                // this happens once.
                unsafe { c::o2ib_shim_finalize(msg.as_ptr(), status, code) };
            }
        }
    }
}

impl Drop for Msg {
    fn drop(&mut self) {
        if self.raw.is_some() {
            log!(Error, "BUG: a message was dropped unfinished");
            self.finish(Some(Failure::blameless(Errno::EIO)));
        }
    }
}

// SAFETY: LNet keeps the pages until the message is finalised, which consumes or drops it.
unsafe impl PageOwner for Msg {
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
