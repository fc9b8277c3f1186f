// SPDX-License-Identifier: GPL-2.0

//! Receive buffers: building their scatter lists, and the intrusive lists that hold them.

use super::{Buffer, Purpose};
use crate::bindings as c;
use crate::rdma::{Pd, BUFFER_SIZE};

/// Marks a receive buffer. Holds a `context` for whoever has the buffer.
#[derive(Default)]
pub(crate) struct FromDevice<N> {
    context: N,
    /// The rkey that the received message invalidated, if it was a SEND with invalidate.
    invalidated: Option<u32>,
    /// The buffer was last synced for the CPU, so it must be synced for the device before it is
    /// posted.
    synced_for_cpu: bool,
    /// The next message in [`RecvStack`].
    below: Option<Buffer<Self>>,
}

impl<N: Default + Send> Purpose for FromDevice<N> {
    const FROM_DEVICE: bool = true;
}

impl<N> Buffer<FromDevice<N>> {
    pub(crate) fn context_mut(&mut self) -> &mut N {
        &mut self.purpose_mut().context
    }

    /// Syncs the whole chain for the device, and writes its scatter list to `list`. Returns the
    /// number of entries.
    pub(in crate::rdma) fn scatter(&mut self, pd: &Pd, list: &mut [c::ib_sge]) -> Option<usize> {
        let (mut next, mut count) = (Some(self), 0usize);
        while let Some(buffer) = next {
            // A buffer that the last message did not reach is still synced for the device.
            *list.get_mut(count)? = if core::mem::take(&mut buffer.purpose_mut().synced_for_cpu) {
                buffer.sync_for_device(pd, 0, BUFFER_SIZE)?
            } else {
                c::ib_sge {
                    addr: buffer.range(pd, 0, BUFFER_SIZE)?.0,
                    length: BUFFER_SIZE as u32,
                    lkey: pd.local_key(),
                }
            };
            buffer.set_len(0);
            (next, count) = (buffer.next_mut().as_mut(), count.saturating_add(1));
        }
        Some(count)
    }

    /// Sets the lengths for a received message of `len` bytes, and syncs for the CPU the buffers
    /// that it filled.
    pub(in crate::rdma) fn received(&mut self, pd: &Pd, len: usize) {
        let _ = self.spread(len, |buffer, _| {
            buffer.sync_for_cpu(pd, 0, BUFFER_SIZE);
            buffer.purpose_mut().synced_for_cpu = true;
            Ok(())
        });
    }

    /// Detaches and returns the buffers at the end of the chain that the message did not reach.
    pub(in crate::rdma) fn trim(&mut self) -> Option<Self> {
        let mut last = self;
        while last.next_used().is_some() {
            last = last.next_mut().as_mut()?;
        }
        last.next_mut().take()
    }
}

/// A list of unused receive buffers, from which new chains are built.
pub(in crate::rdma) struct Spares<N> {
    first: Option<Buffer<FromDevice<N>>>,
    count: usize,
}

impl<N> Spares<N> {
    pub(in crate::rdma) const EMPTY: Self = Self {
        first: None,
        count: 0,
    };

    pub(in crate::rdma) fn push(&mut self, chain: Buffer<FromDevice<N>>) {
        let rest = self.first.take();
        let mut end = &mut self.first;
        *end = Some(chain);
        while let Some(buffer) = end {
            self.count = self.count.saturating_add(1);
            end = buffer.next_mut();
        }
        *end = rest;
    }

    /// Removes a chain of `count` buffers, if there are that many.
    pub(in crate::rdma) fn pop(&mut self, count: usize) -> Option<Buffer<FromDevice<N>>> {
        self.count = self.count.checked_sub(count)?;
        let mut chain = self.first.take();
        let mut end = &mut chain;
        for _ in 0..count {
            end = end.as_mut()?.next_mut();
        }
        self.first = end.take();
        chain
    }
}

/// A stack of received messages, each with any rkey that it invalidated. It is linked through the
/// buffers, so it needs no allocation.
pub(in crate::rdma) struct RecvStack<N>(Option<Buffer<FromDevice<N>>>);

impl<N> RecvStack<N> {
    pub(in crate::rdma) const EMPTY: Self = Self(None);

    pub(in crate::rdma) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub(in crate::rdma) fn push(
        &mut self,
        mut buffer: Buffer<FromDevice<N>>,
        invalidated: Option<u32>,
    ) {
        let purpose = buffer.purpose_mut();
        (purpose.below, purpose.invalidated) = (self.0.take(), invalidated);
        self.0 = Some(buffer);
    }

    pub(in crate::rdma) fn pop(&mut self) -> Option<(Buffer<FromDevice<N>>, Option<u32>)> {
        let mut buffer = self.0.take()?;
        let purpose = buffer.purpose_mut();
        self.0 = purpose.below.take();
        let invalidated = purpose.invalidated;
        Some((buffer, invalidated))
    }

    pub(in crate::rdma) fn reversed(mut self) -> Self {
        let mut reversed = Self::EMPTY;
        while let Some((buffer, invalidated)) = self.pop() {
            reversed.push(buffer, invalidated);
        }
        reversed
    }
}

impl<N> Drop for RecvStack<N> {
    /// Frees the messages in a loop, since dropping them recursively could overflow the kernel's
    /// stack.
    fn drop(&mut self) {
        while self.pop().is_some() {}
    }
}
