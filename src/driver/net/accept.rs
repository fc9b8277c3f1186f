// SPDX-License-Identifier: GPL-2.0

//! The passive side of the handshake: adopt an admitted request's `cm_id`, and send the CONNACK.
//!
//! Each step runs with the `cm_id`'s handler lock held.

use super::cm::Outcome;
use super::conn::Conn;
use super::qp_setup::READS;
use super::Net;
use crate::driver::settings;
use crate::os::{self, Arc};
use crate::proto::conn::Origin;
use crate::proto::handshake::{Agreement, Host, Refusal};
use crate::proto::wire::Trailer;
use crate::rdma::ConnRequest;

impl Conn {
    /// Creates a connection for an admitted request, and accepts it. After an error the caller must
    /// reject the request. Sleeps.
    pub(crate) fn accept(
        net: &Arc<Net>,
        request: &ConnRequest<'_>,
        host: Host,
        agreement: Agreement,
    ) -> os::Result {
        let peer = loop {
            let peer = net.peer(agreement.peer.nid)?;
            if peer.touch() {
                break peer;
            }
        };
        // The reaper waits for this handler to return, so the last reference to the `cm_id` is not
        // dropped here.
        let (this, _) = Self::new(net, &peer, Origin::Accepted(agreement), |this| {
            request.adopt(this)
        })?;
        if let Err(reason) = Self::answer_request(&this, request, agreement) {
            let refusal = Refusal::NoResources(reason.failure().0);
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
    ) -> Outcome {
        if let Some(reason) = this.state.lock().machine.reason() {
            return Err(reason);
        }
        let reply = |ours: &Trailer| agreement.accept(ours, settings::summed());
        Self::handshake(
            this,
            request.id,
            agreement.depth,
            request.reads.min(READS),
            reply,
        )
    }
}
