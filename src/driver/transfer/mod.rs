// SPDX-License-Identifier: GPL-2.0

//! One LNet message in progress, with the buffer and the mapping through which the adapter accesses
//! its data.

mod idle;
mod pools;

pub(crate) use idle::Age;
pub(crate) use pools::{Pools, Quota};

use crate::base::errno::Errno;
use crate::base::frags::RemoteKey;
use crate::base::time::Instant;
use crate::lnet::log::log;
use crate::lnet::{Msg, Ni, Outbound};
use crate::os::alloc::{Block, BoxedSlice};
use crate::os::{self, reclaim, Counted, Node, PageOwner, Result, StripedGauge};
use crate::proto::channel::{Renew, Request, Role, Tx, TxState};
use crate::proto::negotiated::Negotiated;
use crate::proto::outcome::{Failure, Outcome};
use crate::proto::route::{self, DirectGet, LOOPBACK_HEADER};
use crate::proto::wire::{Descriptor, LnetHeader, LNET_HEADER_SIZE};
use crate::proto::wire::{MAX_EAGER, MAX_MESSAGE, PAYLOAD_AT};
use crate::rdma::{Access, Bulk, Direction, Remote, RemoteInvalidation, SendBuffer, TxMemory};
use crate::rdma::{MAX_CHAIN, RECV_PAGE_SIZE};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

const _: () = assert!(MAX_MESSAGE == RECV_PAGE_SIZE && MAX_EAGER == MAX_CHAIN * RECV_PAGE_SIZE);

static IN_USE: StripedGauge = StripedGauge::new();

/// The number of transfers that hold a message.
pub(super) fn in_use() -> usize {
    IN_USE.get()
}

/// Up to this many transfers may allocate from the kernel's reserves. Each needs 4 KiB for its buffer,
/// and up to 68 KiB for the lists of a 1 MiB transfer in many fragments.
/// With more, the node is a busy server or router, and the next fails if memory has run out.
const RESERVED_TRANSFERS: usize = 512;

/// Decides whether one more message may allocate. Up to [`RESERVED_TRANSFERS`] always may, from the
/// kernel's reserves: if all memory is dirty, sending them is what frees some. So may one that LNet
/// marks `vmflush`. Others wait for memory, and fail if the shortage lasts.
pub(super) fn admit(vmflush: bool) -> Result {
    if !vmflush && in_use() > RESERVED_TRANSFERS {
        reclaim::admit_message()?;
    }
    Ok(())
}

/// The size of a transfer's send buffer, as an index into [`Class::SIZES`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Class(u8);

impl Class {
    /// The two largest hold a power of two of data, plus an RPC's header.
    const SIZES: [usize; 6] = [0, MAX_MESSAGE, 8 << 10, 16 << 10, 20 << 10, MAX_EAGER];
    const COUNT: usize = Self::SIZES.len();
    /// No buffer, for answering a peer's request.
    pub(super) const NONE: Self = Self(0);
    pub(super) const SMALL: Self = Self(1);

    /// The class for sending `request`, which moves `len` bytes.
    #[inline(always)]
    pub(super) fn of(request: Request, len: u32) -> Self {
        let size = PAYLOAD_AT.saturating_add(len as usize);
        if request != Request::Immediate || size <= MAX_MESSAGE {
            return Self::SMALL;
        }
        Self(Self::SIZES.iter().filter(|other| **other < size).count() as u8)
    }
}

/// The driver's descriptor of an LNet message, which ends in [`Transfer::finish`]. The methods that
/// take a [`Pools`] may sleep.
pub(crate) struct Transfer {
    state: TxState,
    /// LNet's header, for a message that we send.
    pub(super) header: [u8; LNET_HEADER_SIZE],
    routed: bool,
    vmflush: bool,
    /// The transfer carries a payload that has already been received to its sink in GPU memory.
    loopback: bool,
    /// That payload, until `memory` has it.
    loopback_payload: Option<BoxedSlice<Block>>,
    /// LNet's message. `None` while the bulk transfer in `memory` holds it.
    msg: Option<Msg>,
    /// Each part is `None` until it is first needed, and while the send queue holds it.
    pub(super) memory: TxMemory<Msg>,
    /// The class of the buffer that `memory` has or last had.
    class: Class,
    /// The rkey of the peer's memory that the transfer writes or reads.
    pub(super) peer_key: Option<RemoteKey>,
    /// The peer has invalidated our key.
    pub(super) invalidation: Option<RemoteInvalidation>,
    counted: Option<Counted>,
}

impl Tx for Transfer {
    fn state(&self) -> &TxState {
        &self.state
    }

    fn state_mut(&mut self) -> &mut TxState {
        &mut self.state
    }
}

#[inline(always)]
pub(super) fn describe<'a>(
    header: &'a [u8; LNET_HEADER_SIZE],
    routed: bool,
    msg: &Msg,
) -> route::Send<'a> {
    let pages = msg.pages();
    route::Send {
        header: LnetHeader(header),
        len: pages.len(),
        gpu: pages.is_gpu(),
        routed,
    }
}

/// Fails a message whose pages the adapter can no longer access. May sleep, and may call the driver.
#[cold]
pub(super) fn fail(outbound: Outbound<'_>, ni: &Ni, failure: Failure) {
    let Outbound {
        header,
        routed,
        mut msg,
        ..
    } = outbound;
    if describe(header, routed, &msg).fails_with_reply(failure) {
        // Ignore a failure: the GET may have its reply already, or LNet may refuse to create one.
        let _ = reclaim::with_reserves_if_short(|| msg.expect_reply(ni));
    }
    msg.finalize(ni, Err(failure));
}

/// Fails a received message whose sink is in GPU memory. That is no peer's fault, and is logged at
/// most once a second. May sleep, and may call the driver.
#[cold]
pub(super) fn fail_loopback(msg: Msg, ni: &Ni, errno: Errno) {
    static LOGGED: AtomicU64 = AtomicU64::new(0);
    let (second, len) = (os::now().since(Instant::PAST).as_secs(), msg.pages().len());
    if LOGGED.swap(second, Relaxed) != second {
        log!(Error, "cannot deliver {len} bytes to GPU memory: they came inside a message, and the adapter could not write them over a connection to this node itself ({errno})");
    }
    msg.finalize(ni, Err(Failure::blameless(errno)));
}

impl Transfer {
    /// Allocates a transfer, when the pools have none or there is no connection. May sleep.
    #[cold]
    pub(super) fn new(vmflush: bool) -> Result<Node<Self>> {
        admit(vmflush)?;
        reclaim::with_reserves(|| {
            Node::with(|| Self {
                state: TxState::new(Role::Immediate, 0),
                header: [0; LNET_HEADER_SIZE],
                routed: false,
                vmflush,
                loopback: false,
                loopback_payload: None,
                msg: None,
                memory: TxMemory::NONE,
                class: Class::NONE,
                peer_key: None,
                invalidation: None,
                counted: Some(IN_USE.stripe(0).count()),
            })
        })
    }

    fn class(&self) -> Class {
        self.memory
            .buffer
            .as_ref()
            .map_or(Class::NONE, |_| self.class)
    }

    /// Gives an unused transfer a message to send.
    #[inline(always)]
    pub(super) fn load(&mut self, outbound: Outbound<'_>) {
        (self.header, self.routed, self.vmflush) =
            (*outbound.header, outbound.routed, outbound.vmflush);
        self.msg = Some(outbound.msg);
    }

    /// Gives an unused transfer the pages for a peer's request, and returns their length. Its header
    /// of zeroes reads as an ACK's, and so it never fails with a reply.
    pub(super) fn load_answer(&mut self, msg: Msg) -> u32 {
        self.state = TxState::new(Role::PutSink, msg.pages().len());
        (self.header, self.vmflush, self.msg) = ([0; LNET_HEADER_SIZE], false, Some(msg));
        self.state.len
    }

    /// Has an unused transfer make the adapter write `payload` to the pages of a received message,
    /// over a connection to ourselves.
    pub(super) fn load_loopback(&mut self, payload: BoxedSlice<Block>, msg: Msg) {
        self.state = TxState::new(Role::GetSink, msg.pages().len());
        (self.header, self.msg) = (LOOPBACK_HEADER, Some(msg));
        (self.loopback, self.loopback_payload) = (true, Some(payload));
    }

    /// Chooses how the message is sent, given the connection's `negotiated` features, and makes it
    /// ready for that. `width` is the most gather entries in a work request.
    pub(super) fn prepare(
        &mut self,
        ni: &Ni,
        pools: &Pools,
        negotiated: &Negotiated,
        direct_get: DirectGet,
        width: u32,
    ) -> core::result::Result<(), Failure> {
        if let Some(payload) = self.loopback_payload.take() {
            let prepared = self
                .attach_buffer(pools, Class::SMALL)
                .and_then(|()| self.expose_sink(pools)?.write_from(payload, width));
            return prepared.map_err(Failure::blameless);
        }
        let msg = self.msg.as_ref().ok_or(Failure::blameless(Errno::EINVAL))?;
        let send = describe(&self.header, self.routed, msg);
        let request = send.route(negotiated, direct_get);
        let mut request = request.ok_or(Failure::blameless(Errno::EMSGSIZE))?;
        let len = send.len_as(request);
        // A large buffer needs contiguous memory, and is not worth waiting for: RDMA will do.
        let class = Class::of(request, len);
        if class != Class::SMALL && self.attach_buffer(pools, class).is_err() {
            request = Request::Put;
        }
        self.attach_buffer(pools, Class::of(request, len))
            .map_err(Failure::blameless)?;
        self.begin(request, len)?;
        match (request, &mut self.msg) {
            (Request::Get, Some(msg)) => reclaim::with_reserves_if_short(|| msg.expect_reply(ni))
                .and_then(|()| self.expose_sink(pools).map(drop))
                .map_err(Failure::blameless)?,
            (Request::Pull, _) => self.expose_source(pools),
            _ => {}
        }
        Ok(())
    }

    /// Makes the message a `request` of `len` bytes, and copies an immediate one's payload to the
    /// buffer. That is all that an IMMEDIATE or a PUT_REQ needs.
    #[inline(always)]
    pub(super) fn begin(
        &mut self,
        request: Request,
        len: u32,
    ) -> core::result::Result<(), Failure> {
        self.state = TxState::new(request.into(), len);
        let (Some(msg), Some(buffer)) = (&self.msg, &mut self.memory.buffer) else {
            return Err(Failure::blameless(Errno::EINVAL));
        };
        if let Some(failure) = msg.injected_failure() {
            return Err(failure);
        }
        if request == Request::Immediate && len > 0 {
            let parts = buffer.split::<PAYLOAD_AT>().ok_or(Errno::EINVAL);
            let copied = parts.and_then(|(_, payload)| msg.pages().read(payload));
            copied.map_err(Failure::blameless)?;
        }
        Ok(())
    }

    /// Allocates a send buffer of this class, unless the transfer has one.
    fn attach_buffer(&mut self, pools: &Pools, class: Class) -> Result {
        if self.class() == class {
            return Ok(());
        }
        if class != Class::SMALL && reclaim::is_short() {
            return Err(Errno::ENOMEM);
        }
        admit(self.vmflush)?;
        let size = Class::SIZES.get(class.0 as usize).ok_or(Errno::EMSGSIZE)?;
        let buffer = reclaim::with_reserves(|| SendBuffer::new(&pools.pd, *size, pools.node))?;
        (self.memory.buffer, self.class) = (Some(buffer), class);
        Ok(())
    }

    /// The transfer's [`Bulk`], which takes its message.
    fn bulk(&mut self, pools: &Pools) -> Result<&mut Bulk<Msg>> {
        let bulk = match &mut self.memory.bulk {
            Some(bulk) => bulk,
            none => {
                // A PUT's source was admitted with its request, and its peer is now waiting.
                if self.state.role != Role::PutSource {
                    admit(self.vmflush)?;
                }
                none.insert(reclaim::with_reserves(|| Bulk::new(&pools.pd))?)
            }
        };
        bulk.load(&mut self.msg);
        Ok(bulk)
    }

    /// Registers the message's pages for the peer to write.
    pub(super) fn expose_sink(&mut self, pools: &Pools) -> Result<&mut Bulk<Msg>> {
        let bulk = self.bulk(pools)?;
        bulk.expose(Access::RemoteWrite, |has_gaps| pools.region(has_gaps))?;
        Ok(bulk)
    }

    /// Registers the message's pages for the peer to read, if they have no gaps and a region is
    /// idle. Otherwise the message becomes a PUT_REQ.
    fn expose_source(&mut self, pools: &Pools) {
        let region = |has_gaps: bool| {
            (!has_gaps)
                .then(|| pools.spare_region())
                .flatten()
                .ok_or(Errno::EMSGSIZE)
        };
        if self
            .bulk(pools)
            .and_then(|bulk| bulk.expose(Access::RemoteRead, region))
            .is_err()
        {
            self.state.role = Role::PutSource;
        }
    }

    /// Readies the first `len` of the message's bytes to be written to the peer's `memory`, or read
    /// from it, with up to `width` entries in a request.
    pub(super) fn initiate(
        &mut self,
        pools: &Pools,
        len: u32,
        direction: Direction,
        memory: &Descriptor<'_>,
        width: u32,
    ) -> Result {
        let (attrs, reads) = (&pools.pd.device().attrs, direction == Direction::Read);
        let remote = Remote {
            key: memory.key,
            frags: memory.frags(),
            width: if reads {
                width.min(attrs.max_read_sge).max(1)
            } else {
                width
            },
        };
        if reads && attrs.iwarp {
            self.expose_sink(pools)?.read_from(remote)?;
        } else {
            self.bulk(pools)?
                .initiate(len, direction, remote, || pools.spare_region())?;
        }
        self.peer_key = Some(memory.key);
        Ok(())
    }

    /// Revokes the transfer's key, if it has a live one. Returns whether no peer can now access its
    /// pages. May sleep.
    pub(super) fn revoke_key(&mut self) -> bool {
        self.memory
            .bulk
            .as_mut()
            .map_or(true, |bulk| bulk.revoke_key())
    }

    /// Readies the transfer's memory to go on over a new queue pair.
    pub(super) fn renew(&mut self, pools: &Pools, what: Renew) -> Result {
        let region = |gaps| pools.region(gaps);
        match (what, &mut self.memory.bulk) {
            (Renew::Revoke, _) => self.revoke_key().then_some(()).ok_or(Errno::EIO),
            (Renew::Key, Some(bulk)) => bulk.renew_key(region),
            (Renew::Data, Some(bulk)) => bulk.rewind(region),
            (_, None) => Err(Errno::EINVAL),
        }
    }

    /// Whether LNet could send this message, which is one of its own, another way. The caller must
    /// hold no spinlock.
    pub(super) fn has_other_route(&self) -> bool {
        let msg = self
            .msg
            .as_ref()
            .or_else(|| self.memory.bulk.as_ref()?.owner());
        !self.loopback && msg.is_some_and(|msg| msg.routes().has_another())
    }

    /// Takes the message back from the [`Bulk`], which unmaps its pages, and returns any region to
    /// `pools`.
    #[inline(never)]
    fn unload_bulk(&mut self, pools: Option<&Pools>) {
        (self.peer_key, self.invalidation) = (None, None);
        let Some(bulk) = &mut self.memory.bulk else {
            return;
        };
        let outcome = &mut self.state.outcome;
        let (copied, region) = bulk.unload(outcome.unwrap_or(0), &mut self.msg);
        if let (Ok(_), Err(errno)) = (*outcome, copied) {
            *outcome = Err(Failure::blameless(errno));
        }
        match (pools, region) {
            (Some(pools), Some(region)) => pools.keep_region(region),
            // Its region was destroyed to revoke the key.
            (Some(pools), None) if self.state.role.is_target() => pools.note_missing_region(),
            _ => {}
        }
    }

    /// Finalises the message with its [`TxState::outcome`], once its pages are unmapped. A transfer
    /// that has succeeded goes back to `pools`. May sleep, and may call the driver.
    #[inline(always)]
    pub(super) fn finish(mut this: Node<Self>, ni: &Ni, pools: Option<&Pools>) {
        if this.msg.is_none() {
            this.unload_bulk(pools);
        }
        let outcome = this.state.outcome;
        let Some(pools) = pools.filter(|_| outcome.is_ok() && !this.loopback && this.msg.is_some())
        else {
            return Self::free(this, ni, outcome);
        };
        let msg = this.msg.take();
        // Do this first, so that a message that LNet sends in response can use the transfer.
        pools.keep(this);
        if let Some(msg) = msg {
            msg.finalize(ni, outcome);
        }
    }

    /// Ends a transfer that has failed with this `failure`. See [`Transfer::finish`].
    #[cold]
    pub(super) fn fail(mut this: Node<Self>, ni: &Ni, pools: Option<&Pools>, failure: Failure) {
        this.state.outcome = Err(failure);
        Self::finish(this, ni, pools);
    }

    /// Frees a transfer whose pages are unmapped, and finalises its message.
    #[cold]
    fn free(mut this: Node<Self>, ni: &Ni, outcome: Outcome) {
        let (header, routed, loopback, msg) =
            (this.header, this.routed, this.loopback, this.msg.take());
        drop(this);
        let (header, vmflush) = (&header, false);
        match (msg, outcome) {
            (Some(msg), Ok(_)) => msg.finalize(ni, outcome),
            (Some(msg), Err(Failure(errno, _))) if loopback => fail_loopback(msg, ni, errno),
            (Some(msg), Err(failure)) => fail(Outbound { header, routed, vmflush, msg }, ni, failure),
            (None, _) => log!(Error, "the RDMA device will not let go of a message's pages, so the message can never end"),
        }
    }
}
