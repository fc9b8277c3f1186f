// SPDX-License-Identifier: GPL-2.0

//! Deciding whether a listener accepts a connection request, and for which of its nets.

use super::handshake::{self, Agreement, Host, Refusal};
use super::nid::{Endpoint, Nid};
use super::wire::{Message, Position, Reject, Token, Version};

const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

/// The administrator's limits.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub require_privileged_port: bool,
    /// Limits for each net.
    pub max_connections: usize,
    pub max_handshakes: usize,
    /// Limits for each peer of a net.
    pub max_peer_connections: usize,
    pub max_peer_handshakes: usize,
}

/// The state of one of the listener's nets, which a request is checked against.
#[derive(Clone, Copy, Debug)]
pub struct NetLimits {
    pub host: Host,
    /// LNet has finished starting the net.
    pub active: bool,
    /// The request came in on the net's RDMA device.
    pub same_device: bool,
    pub connections: usize,
    pub handshakes: usize,
}

/// A connection request that has passed the checks, and the net that should accept it.
#[derive(Debug)]
pub struct Admitted<N> {
    pub net: N,
    pub host: Host,
    pub asked: Asked,
}

/// What a connection request is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Asked {
    New(Agreement),
    /// To resume a session, if the peer has one with this token.
    Resume {
        peer: Endpoint,
        token: Token,
        theirs: Position,
    },
}

impl Asked {
    pub fn peer(&self) -> Nid {
        match self {
            Self::New(Agreement { peer, .. }) | Self::Resume { peer, .. } => peer.nid,
        }
    }

    pub fn version(&self) -> Version {
        match self {
            Self::New(agreement) => agreement.version,
            Self::Resume { .. } => Version::V2,
        }
    }
}

/// A connection request to reject, with its peer and net if they were identified.
#[derive(Debug)]
pub struct Refused<N> {
    pub refusal: Refusal,
    pub peer: Option<Nid>,
    pub net: Option<N>,
    version_and_host: Option<(Version, Host)>,
}

impl<N> Admitted<N> {
    /// Turns an admitted request into a refused one, if a later step fails.
    pub fn refuse(self, refusal: Refusal) -> Refused<N> {
        Refused {
            refusal,
            peer: Some(self.asked.peer()),
            net: Some(self.net),
            version_and_host: Some((self.asked.version(), self.host)),
        }
    }
}

impl<N> Refused<N> {
    pub fn reject(&self) -> Reject {
        self.refusal.reject(self.version_and_host)
    }
}

impl Policy {
    /// Checks the private `data` of a connection request that came from `source_port`, and finds
    /// its net.
    pub fn admit<N>(
        &self,
        data: &[u8],
        source_port: u16,
        nets: &mut dyn Iterator<Item = (N, NetLimits)>,
    ) -> Result<Admitted<N>, Refused<N>> {
        let unplaced = |peer, refusal| Refused {
            refusal,
            peer,
            net: None,
            version_and_host: None,
        };
        let request =
            Message::decode(data).map_err(|why| unplaced(None, Refusal::Malformed(why)))?;
        let peer = Some(request.src.nid);
        if self.require_privileged_port && source_port >= FIRST_UNPRIVILEGED_PORT {
            return Err(unplaced(peer, Refusal::UnprivilegedPort(source_port)));
        }
        let (net, limits) =
            find(request.dst.nid, nets).map_err(|refusal| unplaced(peer, refusal))?;
        let host = limits.host;
        match self.judge(&request, &limits) {
            Ok(asked) => Ok(Admitted { net, host, asked }),
            Err(refusal) => Err(Refused {
                refusal,
                peer,
                net: Some(net),
                version_and_host: Some((request.version, host)),
            }),
        }
    }

    /// Checks an admitted request against the per-peer limits. `connections` includes attempts, and
    /// closed connections that have yet to be destroyed.
    pub fn admit_peer(&self, connections: usize, handshakes: usize) -> Result<(), Refusal> {
        if connections >= self.max_peer_connections {
            return Err(Refusal::Limit("max_peer_connections"));
        }
        if handshakes >= self.max_peer_handshakes {
            return Err(Refusal::Limit("max_peer_handshakes"));
        }
        Ok(())
    }

    fn judge(&self, request: &Message<'_>, net: &NetLimits) -> Result<Asked, Refusal> {
        if !net.active {
            return Err(Refusal::Early(request.dst.nid));
        }
        let asked = match handshake::resumption(request) {
            Some((token, theirs)) => Asked::Resume {
                peer: request.src,
                token,
                theirs,
            },
            None => Asked::New(net.host.judge(request)?),
        };
        if !net.same_device {
            return Err(Refusal::WrongDevice);
        }
        if net.connections >= self.max_connections {
            return Err(Refusal::Limit("max_connections"));
        }
        if net.handshakes >= self.max_handshakes {
            return Err(Refusal::Limit("max_handshakes"));
        }
        Ok(asked)
    }
}

/// Finds the net with the NID `wanted`. If no net is active yet, the refusal is `Early`, since that
/// net may still be starting.
fn find<N>(
    wanted: Nid,
    nets: &mut dyn Iterator<Item = (N, NetLimits)>,
) -> Result<(N, NetLimits), Refusal> {
    let mut refusal = None;
    for (net, limits) in nets {
        let actual = limits.host.local.nid;
        if actual == wanted {
            return Ok((net, limits));
        }
        if limits.active {
            refusal.get_or_insert(Refusal::WrongNid { wanted, actual });
        }
    }
    Err(refusal.unwrap_or(Refusal::Early(wanted)))
}
