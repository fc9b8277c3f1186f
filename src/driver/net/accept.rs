// SPDX-License-Identifier: GPL-2.0

//! The passive side of the handshake: adopt an admitted request's `cm_id`, and send the CONNACK.
//!
//! Each step runs with the `cm_id`'s handler lock held.

use super::cm::Outcome;
use super::conn::{Conn, Transport};
use super::qp_setup::READS;
use super::resume::QpLimits;
use super::Net;
use crate::driver::settings;
use crate::os::{self, Arc};
use crate::proto::conn::Origin;
use crate::proto::handshake::{Agreement, Host, Refusal};
use crate::proto::reason::Reason;
use crate::proto::wire::{Position, Token};
use crate::rdma::ConnRequest;

impl Conn {
    /// Creates a connection for an admitted request, and accepts it. `resumes` names the session that
    /// it asks for, if any, and has the peer's position. After an error the caller must reject the
    /// request. Sleeps.
    pub(crate) fn accept(
        net: &Arc<Net>,
        request: &ConnRequest<'_>,
        host: Host,
        agreement: Agreement,
        resumes: Option<(Token, Position)>,
    ) -> os::Result {
        let peer = loop {
            let peer = net.peer(agreement.peer.nid)?;
            if peer.touch() {
                break peer;
            }
        };
        // The reaper waits for this handler to return, so the last reference to the `cm_id` is not
        // dropped here.
        let origin = resumes.map_or(Origin::Accepted(agreement), |_| Origin::Reaccepted);
        let (this, _) = Self::new(net, &peer, origin, |this| request.adopt(this))?;
        if let Err(reason) = Self::answer_request(&this, request, agreement, resumes) {
            let refusal = match reason {
                Reason::Refused(refusal) => refusal,
                Reason::NotResumed(_) => Refusal::Stale,
                _ => Refusal::NoResources(reason.failure().0),
            };
            request
                .id
                .reject(&refusal.reject(Some((agreement.version, host))).encode());
            this.close(reason);
        }
        Ok(())
    }

    fn answer_request(
        this: &Arc<Self>,
        request: &ConnRequest<'_>,
        agreement: Agreement,
        resumes: Option<(Token, Position)>,
    ) -> Outcome {
        if let Some(reason) = this.state.lock().machine.reason() {
            return Err(reason);
        }
        let reply = |transport: &Transport| {
            let Some((token, theirs)) = resumes else {
                return Ok(agreement.accept(&transport.trailer, settings::summed()));
            };
            let ours = Self::claim(this, &QpLimits::of(transport), token, theirs)?;
            Ok(agreement.accept_resumption(ours, settings::summed()))
        };
        Self::handshake(
            this,
            request.id,
            agreement.depth,
            request.reads.min(READS),
            reply,
        )
    }
}
