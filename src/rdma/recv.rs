// SPDX-License-Identifier: GPL-2.0

//! Receive buffers, and the work requests that post them.

use super::dma::LiveDma;
use super::{DmaBlock, Pd, Plain};
use crate::base::fifo::Fifo;
use crate::bindings as c;
use crate::os::alloc::NumaNode;
use crate::os::{check, fault, Node, Queue, Result};
use core::iter::successors;
use core::mem::ManuallyDrop;
use core::ptr;

/// Set in the `wr_id` of every receive, and of no send.
pub(super) const RECEIVE: u64 = 1 << 63;
pub(crate) const RECV_PAGE_SIZE: usize = 4096;
/// The most pages that one message takes.
pub(crate) const MAX_CHAIN: usize = 9;

/// One page of receive memory. It may be dropped under a spinlock.
///
/// # Invariants
///
/// The device writes the page only while a receive queue owns it, and that does not read it.
/// `block` has [`RECV_PAGE_SIZE`] bytes, and `len` is no more than that.
pub(crate) struct RecvPage<N> {
    block: DmaBlock<{ c::DMA_FROM_DEVICE }>,
    /// The bytes of the message that are in this page, and the page with those that follow.
    len: usize,
    pub(super) next: Option<RecvBuffer<N>>,
    /// The rkey that the message invalidated, if it was a SEND with invalidate.
    pub(super) invalidated: Option<u32>,
    /// For whoever has the message.
    pub(crate) context: N,
}

/// A received message: its first page, which leads to any others.
pub(crate) type RecvBuffer<N> = Node<RecvPage<N>>;

impl<N: Default> RecvPage<N> {
    /// May sleep.
    pub(crate) fn new(pd: &Pd, node: NumaNode) -> Result<RecvBuffer<N>> {
        let block = DmaBlock::new(pd.live_dma(), RECV_PAGE_SIZE, node)?;
        Node::with(|| Self {
            block,
            len: 0,
            next: None,
            invalidated: None,
            context: N::default(),
        })
    }
}

impl<N> RecvPage<N> {
    /// The part of the message that is in this page.
    #[inline(always)]
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: The block has `RECV_PAGE_SIZE` bytes, and `received` keeps `len` within that.
        // A queue owns the page while the device can write it, and does not call this.
        unsafe { self.block.bytes().get_unchecked(..self.len) }
    }

    /// The parts of the message that follow [`RecvPage::bytes`].
    #[inline(always)]
    pub(crate) fn more(&self) -> impl Iterator<Item = &[u8]> + Clone {
        successors(self.next.as_deref(), |page| page.next.as_deref()).map(Self::bytes)
    }

    /// The rkey that the message invalidated, if it was received in this protection domain.
    pub(super) fn take_invalidated(&mut self, live: LiveDma<'_>) -> Option<u32> {
        self.invalidated
            .take()
            .filter(|_| self.block.belongs_to(live))
    }

    /// Syncs the page for the device. Returns `None` if it is of another protection domain.
    #[inline(always)]
    pub(super) fn scatter_entry(&self, live: LiveDma<'_>) -> Option<c::ib_sge> {
        self.block.sync_for_device(live, 0, RECV_PAGE_SIZE)
    }

    /// Syncs the page for the CPU, now that `len` bytes have been received, starting in it.
    #[inline(always)]
    pub(super) fn received(&mut self, live: LiveDma<'_>, len: usize) {
        self.block.sync_for_cpu(live, 0, RECV_PAGE_SIZE);
        self.len = len.min(RECV_PAGE_SIZE);
    }
}

/// Builds the work request that receives into `scatter`, and passes it to `post`. If that fails,
/// the adapter does not have the request.
#[inline(always)]
pub(super) fn post(
    id: u64,
    scatter: &mut [c::ib_sge],
    post: impl FnOnce(&c::ib_recv_wr, &mut *const c::ib_recv_wr) -> i32,
) -> Result {
    let mut request = c::ib_recv_wr::zero();
    request.__bindgen_anon_1.wr_id = ManuallyDrop::new(RECEIVE | id);
    (request.sg_list, request.num_sge) = (scatter.as_mut_ptr(), scatter.len() as i32);
    fault::point()?;
    check(post(&request, &mut ptr::null()))
}

/// The pages of one receive on a shared queue, and their scatter list. A message takes only the
/// pages that it filled, so only their entries have to be replaced before the next post.
///
/// # Invariants
///
/// Each page that is present is described by its entry of `scatter`. Those in `missing..count` are.
pub(super) struct Receive<N> {
    pages: [Option<RecvBuffer<N>>; MAX_CHAIN],
    scatter: [c::ib_sge; MAX_CHAIN],
    missing: usize,
    count: usize,
}

impl<N> Receive<N> {
    /// A receive of `count` pages, all of which are missing. May sleep.
    pub(super) fn new(count: usize) -> Result<Node<Self>> {
        let count = count.clamp(1, MAX_CHAIN);
        Node::with(|| Self {
            pages: core::array::from_fn(|_| None),
            scatter: core::array::from_fn(|_| Plain::zero()),
            missing: count,
            count,
        })
    }

    pub(super) fn missing(&self) -> usize {
        self.missing
    }

    /// Replaces missing pages from `spares`, and returns `None` if any is still missing.
    #[inline(always)]
    pub(super) fn fill(
        &mut self,
        live: LiveDma<'_>,
        spares: &mut Queue<RecvPage<N>>,
    ) -> Option<()> {
        while let Some(index) = self.missing.checked_sub(1) {
            let page = spares.pop()?;
            *self.scatter.get_mut(index)? = page.scatter_entry(live)?;
            *self.pages.get_mut(index)? = Some(page);
            self.missing = index;
        }
        Some(())
    }

    /// The scatter list, which is empty while any page is missing.
    #[inline(always)]
    pub(super) fn scatter(&mut self) -> &mut [c::ib_sge] {
        let whole = self
            .scatter
            .get_mut(..self.count)
            .filter(|_| self.missing == 0);
        whole.unwrap_or_default()
    }

    /// Removes the pages of a message of `len` bytes, once the receive has completed.
    #[inline(always)]
    pub(super) fn take_message(&mut self, live: LiveDma<'_>, len: usize) -> Option<RecvBuffer<N>> {
        self.missing = len.div_ceil(RECV_PAGE_SIZE).max(1).min(self.count);
        let (mut index, mut message) = (self.missing, None);
        while index > 0 {
            index = index.wrapping_sub(1);
            let mut page = self.pages.get_mut(index)?.take()?;
            page.received(live, len.wrapping_sub(index.wrapping_mul(RECV_PAGE_SIZE)));
            page.next = message;
            message = Some(page);
        }
        message
    }

    /// Moves the remaining pages to `spares`.
    pub(super) fn strip(&mut self, spares: &mut Queue<RecvPage<N>>) {
        if self.missing < self.count {
            self.pages
                .iter_mut()
                .filter_map(Option::take)
                .for_each(|page| spares.push(page));
            self.missing = self.count;
        }
    }
}
