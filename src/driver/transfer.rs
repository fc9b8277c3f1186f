// SPDX-License-Identifier: GPL-2.0

//! One LNet message in progress, with the buffer, mapping or region through which the adapter
//! accesses its data.

use super::dev::Pools;
use crate::base::errno::Errno;
use crate::base::frags::RemoteKey;
use crate::base::time::Instant;
use crate::lnet::log::log;
use crate::lnet::{Msg, Ni};
use crate::os::{self, reclaim, Counted, Gauge, Node, PageOwner, Result};
use crate::proto::channel::Request;
use crate::proto::conn::Tx;
use crate::proto::negotiated::Negotiated;
use crate::proto::outcome::{Failure, Outcome};
use crate::proto::route::{self, DirectGet, LOOPBACK_HEADER};
use crate::proto::wire::{Descriptor, LnetHeader, LnetType, LNET_HEADER_SIZE};
use crate::rdma::{Access, Buffer, Direction, Initiator, Region, Remote, RemoteInvalidation};
use crate::rdma::{Target, ToDevice, TxData};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(super) static TRANSFERS: Gauge = Gauge::new();

/// Up to this many transfers may allocate from the kernel's reserves. Each needs at most 17 KiB.
/// With more, the node is a busy server or router, and the next fails if memory has run out.
const RESERVED_TRANSFERS: usize = 512;
/// The same limit for a payload of over 12 KiB, which may need 40 KiB.
const RESERVED_LARGE_TRANSFERS: usize = 128;
const LARGE: usize = 12 << 10;

/// Decides whether one more message may allocate. Up to `reserved` transfers always may, from the
/// kernel's reserves: if all memory is dirty, sending them is what frees some. So may one that LNet
/// marks `vmflush`. Others wait for memory, and fail if the shortage lasts.
fn admit(reserved: usize, vmflush: bool) -> Result {
    if !vmflush && TRANSFERS.get() > reserved {
        reclaim::admit_message()?;
    }
    Ok(())
}

/// Memory for a payload of `len` bytes that travels inside a message. May sleep.
pub(super) fn payload_buffer(pools: &Pools, len: usize, vmflush: bool) -> Result<Buffer<ToDevice>> {
    let reserved = if len > LARGE {
        RESERVED_LARGE_TRANSFERS
    } else {
        RESERVED_TRANSFERS
    };
    pools.buffer(len, || admit(reserved, vmflush))
}

/// The driver's descriptor of an LNet message, which ends in [`Transfer::finish`]. The methods that
/// take a [`Pools`] may sleep.
pub(crate) struct Transfer {
    /// LNet's header, for a message that we send.
    pub(super) header: [u8; LNET_HEADER_SIZE],
    routed: bool,
    vmflush: bool,
    /// The transfer carries a payload that has already been received to its sink in GPU memory.
    loopback: bool,
    request: (Request, u32),
    queued: Instant,
    /// LNet's message. `None` while an initiator or a target holds it.
    msg: Option<Msg>,
    /// The payload buffer, initiator or target. `None` while the send queue holds it.
    pub(super) data: TxData<Msg>,
    /// The rkey of the peer's memory that the transfer writes or reads.
    pub(super) peer_key: Option<RemoteKey>,
    /// The peer has invalidated our target's key.
    pub(super) invalidation: Option<RemoteInvalidation>,
    _counted: Counted,
}

impl Tx for Transfer {
    fn request(&self) -> (Request, u32) {
        self.request
    }

    fn queued(&self) -> Instant {
        self.queued
    }

    fn set_queued(&mut self, now: Instant) {
        self.queued = now;
    }
}

fn describe<'a>(header: &'a [u8; LNET_HEADER_SIZE], routed: bool, msg: &Msg) -> route::Send<'a> {
    let pages = msg.pages();
    route::Send {
        header: LnetHeader(header),
        len: pages.len(),
        gpu: pages.is_gpu(),
        routed,
    }
}

/// Finalises a message whose pages the adapter can no longer access. May sleep, and may call the
/// driver.
pub(super) fn finalize(
    header: &[u8; LNET_HEADER_SIZE],
    routed: bool,
    mut msg: Msg,
    ni: &Ni,
    outcome: Outcome,
) {
    if outcome.is_err_and(|failure| describe(header, routed, &msg).fails_with_reply(failure)) {
        // Ignore a failure: the GET may have its reply already, or LNet may refuse to create one.
        let _ = reclaim::with_reserves_if_short(|| msg.expect_reply(ni));
    }
    msg.finalize(ni, outcome);
}

/// Gives LNet back a received message whose sink is in GPU memory. A failure is no peer's fault,
/// and is logged at most once a second. May sleep, and may call the driver.
pub(super) fn finalize_loopback(msg: Msg, ni: &Ni, outcome: Outcome) {
    static LOGGED: AtomicU64 = AtomicU64::new(0);
    let outcome = outcome.map_err(|Failure(errno, _)| {
        let (second, len) = (os::now().since(Instant::PAST).as_secs(), msg.pages().len());
        if LOGGED.swap(second, Relaxed) != second {
            log!(Error, "cannot deliver {len} bytes to GPU memory: they came inside a message, and the adapter could not write them over a connection to this node itself ({errno})");
        }
        Failure::blameless(errno)
    });
    msg.finalize(ni, outcome);
}

impl Transfer {
    /// Gives the message back if there is no memory. May sleep.
    pub(super) fn new(
        header: [u8; LNET_HEADER_SIZE],
        routed: bool,
        vmflush: bool,
        msg: Msg,
    ) -> core::result::Result<Node<Self>, Msg> {
        if admit(RESERVED_TRANSFERS, vmflush).is_err() {
            return Err(msg);
        }
        let empty = reclaim::with_reserves(|| {
            Node::with(|| Self {
                header,
                routed,
                vmflush,
                loopback: false,
                request: (Request::Immediate, 0),
                queued: Instant::PAST,
                msg: None,
                data: TxData::None,
                peer_key: None,
                invalidation: None,
                _counted: TRANSFERS.count(),
            })
        });
        let Ok(mut transfer) = empty else {
            return Err(msg);
        };
        transfer.msg = Some(msg);
        Ok(transfer)
    }

    /// A transfer in which the adapter writes `payload` to the pages of a received message, over a
    /// connection to ourselves. Gives the message back if there is no memory. May sleep.
    pub(super) fn for_loopback(
        payload: Buffer<ToDevice>,
        msg: Msg,
    ) -> core::result::Result<Node<Self>, Msg> {
        let (routed, vmflush) = (false, false);
        let mut transfer = Self::new(LOOPBACK_HEADER, routed, vmflush, msg)?;
        (transfer.loopback, transfer.data) = (true, TxData::Payload(payload));
        Ok(transfer)
    }

    pub(super) fn is_loopback(&self) -> bool {
        self.loopback
    }

    /// Registers the sink of a loopback transfer, and prepares its RDMA writes of up to `width`
    /// gather entries.
    pub(super) fn prepare_loopback(
        &mut self,
        pools: &Pools,
        width: u32,
    ) -> core::result::Result<(), Failure> {
        let payload = core::mem::take(&mut self.data);
        let registered = self.register_sink(pools);
        match (registered, payload, &mut self.data) {
            (Ok(()), TxData::Payload(payload), TxData::Target(sink)) => {
                self.request = (Request::Get, sink.describe().1.len);
                reclaim::with_reserves(|| sink.write_from(payload, width))
            }
            (registered, ..) => registered.and(Err(Errno::EINVAL)),
        }
        .map_err(Failure::blameless)
    }

    /// Chooses how the message is sent, given the connection's `negotiated` features, and copies or
    /// registers its pages for that.
    pub(super) fn prepare(
        &mut self,
        ni: &Ni,
        pools: &Pools,
        negotiated: &Negotiated,
        direct_get: DirectGet,
    ) -> core::result::Result<(), Failure> {
        let msg = self.msg.as_mut().ok_or(Failure::blameless(Errno::EINVAL))?;
        if let Some(failure) = msg.injected_failure() {
            return Err(failure);
        }
        let send = describe(&self.header, self.routed, msg);
        let request = send
            .route(negotiated, direct_get)
            .ok_or(Failure::blameless(Errno::EMSGSIZE))?;
        let carries_data = request != Request::Immediate
            || matches!(send.header.kind(), Some(LnetType::Put | LnetType::Reply));
        let len = if carries_data { send.len } else { 0 };
        self.request = (request, len);
        let vmflush = self.vmflush;
        let admitted = || admit(RESERVED_TRANSFERS, vmflush);
        match request {
            Request::Immediate if len > 0 => self.copy_payload(pools),
            Request::Get => admitted()
                .and_then(|()| reclaim::with_reserves_if_short(|| msg.expect_reply(ni)))
                .and_then(|()| self.register_sink(pools)),
            Request::Pull => {
                if admitted().is_err() || !self.register_source(pools) {
                    self.request.0 = Request::Put;
                }
                Ok(())
            }
            _ => Ok(()),
        }
        .map_err(Failure::blameless)
    }

    fn copy_payload(&mut self, pools: &Pools) -> Result {
        let pages = self.msg.as_ref().ok_or(Errno::EINVAL)?.pages();
        let len = pages.len() as usize;
        let mut buffer = payload_buffer(pools, len, self.vmflush)?;
        buffer.fill(len, |at, part| pages.read(at, part))?;
        self.data = TxData::Payload(buffer);
        Ok(())
    }

    fn has_gaps(&self) -> bool {
        self.msg.as_ref().map_or(true, |msg| msg.pages().has_gaps())
    }

    /// Registers the message's pages for the peer to write.
    pub(super) fn register_sink(&mut self, pools: &Pools) -> Result {
        let has_gaps = self.has_gaps();
        let region = pools.region(has_gaps)?;
        self.register(pools, region, Access::RemoteWrite, has_gaps)
    }

    /// Registers the message's pages for the peer to read, if they have no gaps and a region is
    /// idle. Returns whether it did.
    fn register_source(&mut self, pools: &Pools) -> bool {
        let region = (!self.has_gaps()).then(|| pools.spare_region()).flatten();
        region.is_some_and(|region| {
            self.register(pools, region, Access::RemoteRead, false)
                .is_ok()
        })
    }

    fn register(
        &mut self,
        pools: &Pools,
        region: Region,
        access: Access,
        has_gaps: bool,
    ) -> Result {
        let msg = self.msg.take().ok_or(Errno::EINVAL)?;
        let target = || Target::new(region, msg, access, has_gaps);
        let target = reclaim::with_reserves(target).map_err(|(region, msg, errno)| {
            pools.keep_region(region);
            self.msg = Some(msg);
            errno
        })?;
        self.data = TxData::Target(target);
        Ok(())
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
        self.peer_key = Some(memory.key);
        if reads && attrs.iwarp {
            self.register_sink(pools)?;
            return match &mut self.data {
                TxData::Target(target) => reclaim::with_reserves(|| target.read_from(remote)),
                _ => Err(Errno::EINVAL),
            };
        }
        let msg = self.msg.take().ok_or(Errno::EINVAL)?;
        let spare = || pools.spare_region();
        let initiator = || Initiator::new(&pools.pd, msg, len, direction, remote, spare);
        let initiator = reclaim::with_reserves(initiator).map_err(|(msg, errno)| {
            self.msg = Some(msg);
            errno
        })?;
        self.data = TxData::Initiator(initiator);
        Ok(())
    }

    /// Takes back the buffer, initiator or target that the send queue held for an operation.
    pub(super) fn restore(&mut self, data: TxData<Msg>) {
        if !matches!(data, TxData::None) {
            self.data = data;
        }
    }

    /// Revokes the key of the transfer's target, if it has one. Returns whether no peer can now
    /// access its pages. May sleep.
    pub(super) fn revoke_key(&mut self) -> bool {
        match &mut self.data {
            TxData::Target(target) => target.revoke_key(),
            _ => true,
        }
    }

    /// Unmaps the pages, returns any buffer or region to `pools`, and finalises the message. May
    /// sleep, and may call the driver.
    pub(super) fn finish(this: Node<Self>, ni: &Ni, pools: Option<&Pools>, mut outcome: Outcome) {
        let Self {
            header,
            routed,
            loopback,
            msg,
            data,
            _counted,
            ..
        } = this.into_inner();
        drop(_counted);
        let keep = |region: Option<Region>| {
            pools
                .zip(region)
                .into_iter()
                .for_each(|(pools, region)| pools.keep_region(region))
        };
        let msg = match data {
            TxData::None => msg,
            TxData::Payload(buffer) => {
                if let Some(pools) = pools {
                    pools.keep_buffer(buffer);
                }
                msg
            }
            TxData::Initiator(initiator) => {
                let (msg, region) = Initiator::release(initiator);
                keep(region);
                Some(msg)
            }
            TxData::Target(target) => {
                Target::release(target, outcome.unwrap_or(0)).map(|(msg, copied, region)| {
                    keep(region);
                    outcome =
                        outcome.and_then(|len| copied.map(|()| len).map_err(Failure::blameless));
                    msg
                })
            }
        };
        match msg {
            Some(msg) if loopback => finalize_loopback(msg, ni, outcome),
            Some(msg) => finalize(&header, routed, msg, ni, outcome),
            None => log!(
                Error,
                "the RDMA device will not let go of a message's pages, so the message can never end"
            ),
        }
    }
}
