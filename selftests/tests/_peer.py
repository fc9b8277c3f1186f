# SPDX-License-Identifier: GPL-2.0
"""What the peer_* tests share."""

from bed import wait_for
from peer import Journal, Type, face, neighbour, wait_connections

SIZE = 9000


def dialled(peer, **fields):
    """Return a connection from the peer, once the driver has read all that came on it."""
    link = peer.dial(**fields)
    assert link.put(1) == 1
    return link


def accepted(node, peer, **fields):
    """Return a connection from the driver, once a message has come on it."""
    traffic = node.send(peer.nid, "put", 1)
    link = peer.call().accept(**fields)
    link.serve()
    traffic.wait().check()
    return link


def hang_up(node, link):
    link.close()
    wait_connections(node, 0)


class Trial:
    """The driver with a bystander, whose transfers stay half done while another peer offends."""

    def __init__(self, bed, use_srq, **parameters):
        self.node, self.peer = face(bed, use_srq=use_srq, direct_get=1, timeout=250, **parameters)
        other = neighbour(bed, self.peer)
        self.bystander = other.dial()
        self.bystander.ask_put(SIZE)
        self.their_ack = self.bystander.take(Type.PUT_ACK)
        self.traffic = self.node.send(other.nid, "put", SIZE)
        self.their_request = self.bystander.take(Type.PUT_REQ)
        self.journal = Journal(self.node)

    def offend(self, offence, phrase, cause="protocol_error", **dialect):
        """`offence` is given a fresh connection, and returns the message that must close it."""
        link = self.peer.dial(**dialect)
        link.post(offence(link))
        link.wait_closed()
        entry = self.journal.expect(cause, phrase)
        assert entry["peer"] == self.peer.nid
        link.close()

    def finish(self):
        wait_connections(self.node, 1)
        assert self.journal.take() == []
        assert not self.traffic.poll().done
        puts = self.node.counters().puts
        self.bystander.answer(self.their_request)
        self.traffic.wait().check()
        self.bystander.finish_put(self.their_ack)
        wait_for(lambda: self.node.counters().puts == puts + 1, "the bystander's PUT")
        assert self.peer.dial().put(SIZE) == SIZE
