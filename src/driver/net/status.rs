// SPDX-License-Identifier: GPL-2.0

//! Snapshots of a connection's state, for debugfs and `lctl`.

use super::conn::{Conn, SessionGuard};
use crate::base::time::Duration;
use crate::driver::report::flow::{Flow, PathInfo};
use crate::os;
use crate::proto::handshake::Trailers;
use crate::proto::phase::Phase;
use crate::proto::wire::{Trailer, Version};

impl SessionGuard<'_> {
    pub(super) fn path(&self) -> PathInfo {
        let channel = self.session.channel();
        PathInfo {
            negotiated: *channel.negotiated(),
            theirs: match channel.agreement().trailers {
                Trailers::Heard(theirs) => theirs,
                Trailers::None | Trailers::Asked => Trailer::default(),
            },
            mtu: self.transport.mtu,
            announced_mtu: self.transport.trailer.port_mtu,
            ids: self.transport.ids,
            latency: channel.latency(),
            silence: self.session.silence(),
            acknowledged: self.session.is_acknowledged(),
        }
    }
}

pub(crate) struct Status {
    pub(crate) phase: Phase,
    /// The time in that phase.
    pub(crate) age: Duration,
    pub(crate) version: Option<Version>,
    pub(crate) mtu: u32,
    pub(crate) rnr_timer: Option<u8>,
    /// The messages sent and received.
    pub(crate) numbers: (u64, u64),
    pub(crate) flow: Option<Flow>,
}

impl Conn {
    pub(crate) fn established_mtu(&self) -> Option<u32> {
        self.state
            .lock()
            .session_guard(self)
            .map(|guard| guard.transport.mtu)
    }

    pub(crate) fn status(&self) -> Status {
        let (now, mut state) = (os::now(), self.state.lock());
        let path = state.session_guard(self).map(|guard| guard.path());
        let session = state.machine.session();
        let flow = session.map(|session| {
            let channel = session.channel();
            let (credits, queue_counts) = (channel.credits(), channel.queue_counts());
            Flow {
                depth: channel.agreement().depth,
                held: credits.held().into(),
                reserved: credits.reserved().into(),
                owed: credits.owed().into(),
                queued: queue_counts.queued,
                active: queue_counts.active,
                oldest: channel.most_urgent(),
                traffic: state.traffic(now),
                path,
            }
        });
        Status {
            phase: state.machine.phase(),
            age: state.machine.age(now),
            version: session.map(|session| session.channel().agreement().version),
            mtu: state
                .transport
                .as_ref()
                .map_or(0, |transport| transport.mtu),
            rnr_timer: state.transport.as_ref().and_then(|it| it.rnr_timer),
            numbers: session.map_or((0, 0), |session| session.channel().numbers()),
            flow,
        }
    }
}
