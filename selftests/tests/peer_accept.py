# SPDX-License-Identifier: GPL-2.0
"""The driver as the passive side of a handshake, dialled by the scripted peer."""

from concurrent.futures import ThreadPoolExecutor

from bed import test, wait_for
from peer import (
    RECEIVE_MODES,
    V1,
    V2,
    Journal,
    Refused,
    Type,
    Why,
    each_case,
    face,
    start_peer,
    wait_connections,
)
from peer.wire import ALL_ONES, LNET_MAGIC, nid_of
from standin import attach


@test()
def refusals(bed):
    """Each bad request gets its reason, is recorded once, and leaves nothing behind."""
    node, peer = face(bed, peer_credits=16)
    bystander = peer.dial()
    stamp = bystander.handshake.src_stamp
    journal = Journal(node)
    hello = peer.hello
    elsewhere = nid_of("10.0.0.77")

    # The request, the reason, the version of the reject, and the words in the history.
    anonymous = {
        "no data": (b"", Why.FATAL, V2, "bad magic"),
        "LNet's magic": (hello(magic=LNET_MAGIC), Why.FATAL, V2, "bad magic 0x45726963"),
        "version 0x10": (hello(version=0x10), Why.FATAL, V2, "version 0x10"),
        "version 0x13": (hello(version=0x13), Why.FATAL, V2, "neither 0x11 nor 0x12"),
        "too long": (hello(nob=57), Why.FATAL, V2, "claims 57 bytes"),
        "too short": (hello(nob=55), Why.FATAL, V2, "short message"),
        "checksum": (hello(cksum=1), Why.FATAL, V2, "bad checksum"),
        "any source": (hello(src=ALL_ONES), Why.FATAL, V2, "wildcard"),
        "unknown type": (hello(type=0xC7), Why.FATAL, V2, "type 0xc7"),
        "other NID": (
            hello(dst=elsewhere),
            Why.FATAL,
            V2,
            f"10.0.0.77@o2ib but reached {node.nid}",
        ),
        "other net": (hello(dst=nid_of(node.guest.ip, 3)), Why.FATAL, V2, "@o2ib3 but reached"),
    }
    addressed = {
        "stale": (hello(dst_stamp=stamp ^ 1), Why.CONN_STALE, V2, "earlier incarnation"),
        "stale v1": (hello(dst_stamp=stamp ^ 1, version=V1), Why.CONN_STALE, V2, "incarnation"),
        "CONNACK": (hello(type=Type.CONNACK), Why.FATAL, V2, "unexpected CONNACK"),
        "NOOP": (hello(type=Type.NOOP), Why.FATAL, V2, "unexpected NOOP"),
        "deep": (hello(depth=17), Why.MSG_QUEUE_SIZE, V2, "queue depth 17"),
        "deep, swapped": (hello(depth=65535, order=">"), Why.MSG_QUEUE_SIZE, V2, "depth 65535"),
        "deep v1": (hello(depth=9, version=V1), Why.FATAL, V1, "queue depth 9"),
        "no depth": (hello(depth=0), Why.FATAL, V2, "queue depth 0"),
        "fragments": (hello(max_frags=258), Why.RDMA_FRAGS, V2, "258 fragments, we take 1 to 257"),
        "fragments v1": (hello(max_frags=258, version=V1), Why.FATAL, V1, "258 fragments"),
        "no fragments": (hello(max_frags=0), Why.FATAL, V2, "0 fragments"),
        "size": (hello(max_size=4097), Why.FATAL, V2, "message size 4097"),
        "stale and deep": (hello(dst_stamp=1, depth=17), Why.CONN_STALE, V2, "incarnation"),
        "deep and fragments": (hello(depth=17, max_frags=258), Why.MSG_QUEUE_SIZE, V2, "depth"),
    }

    def refused(case):
        request, why, version, phrase = case
        reject = peer.refusal(request)
        assert (reject.why, reject.version, reject.max_size) == (why, version, 4096)
        bargaining = why in (Why.MSG_QUEUE_SIZE, Why.RDMA_FRAGS)
        journal.expect("negotiation" if bargaining else "refused", phrase)
        return reject

    def refused_anonymously(case):
        reject = refused(case)
        assert (reject.stamp, reject.depth, reject.max_frags) == (0, 0, 0)

    def refused_with_limits(case):
        reject = refused(case)
        depth = 8 if reject.version == V1 else 16
        assert (reject.stamp, reject.depth, reject.max_frags) == (stamp, depth, 257)

    each_case(anonymous, refused_anonymously)
    each_case(addressed, refused_with_limits)
    wait_connections(node, 1)
    assert bystander.put(8192) == 8192

    # Whatever is within the limits is echoed, which dial() checks.
    agreeable = {
        "our depth": {"depth": 16, "dst_stamp": stamp},
        "shallow": {"depth": 3},
        "Lustre 2.12": {"max_frags": 256},
        "one fragment": {"max_frags": 1},
        "small messages": {"max_size": 1024},
        "unknown flags": {"credits": 0x7F},
    }

    def agreed(fields):
        link = peer.dial(**fields)
        assert link.put(3976) == 3976
        assert link.put(8192) == 8192
        link.close()

    each_case(agreeable, agreed)


@test()
def privileged_ports(bed):
    """A high source port is refused only if a low one is required; we dial as told."""
    node, peer = face(bed)
    journal = Journal(node)
    assert peer.dial(port=1024).put(1) == 1
    assert peer.dial(port=1023).put(1) == 1
    node.tune(require_privileged_port=1)
    assert peer.dial(port=1022).put(1) == 1
    assert peer.refusal(peer.hello(), port=1025).why == Why.FATAL
    journal.expect("refused", "source port 1025 is not privileged")

    for privileged in (1, 0):
        node.disconnect()
        wait_connections(node, 0)
        node.tune(use_privileged_port=privileged)
        traffic = node.send(peer.nid, "put", 1)
        call = peer.call()
        assert (call.port < 1024) == privileged
        call.accept().serve()
        traffic.wait().check()


@test()
def not_ready(bed):
    """An interface that LNet is taking down refuses with EARLY, and accepts once back."""
    node, peer = face(bed)
    link = peer.dial()
    assert link.put(1) == 1
    traffic = node.send(peer.nid, "put", 8192, ack=False)
    request = link.take(Type.PUT_REQ)

    def refusal():
        try:
            peer.dial().close()
        except Refused as refused:
            return refused.reject
        return None

    with ThreadPoolExecutor() as pool:
        # The unanswered PUT keeps the interface half way down.
        removal = pool.submit(node.down)
        assert wait_for(refusal, "a refusal").why == Why.EARLY
        link.answer(request)
        removal.result()
    traffic.wait().check()
    link.wait_closed()

    node.up()
    old = link.handshake.src_stamp
    reject = peer.refusal(peer.hello(dst_stamp=old))
    assert reject.why == Why.CONN_STALE
    assert peer.dial(dst_stamp=reject.stamp).put(1) == 1


@test()
def restarted_peer(bed):
    """A new incarnation or version replaces the old connections, and fails their transfers."""
    node, peer = face(bed)
    old = [peer.dial(), peer.dial()]
    assert [link.put(1) for link in old] == [1, 1]
    old[0].ask_put(8192)
    old[0].take(Type.PUT_ACK)
    journal = Journal(node)

    peer.stamp += 1
    new = peer.dial()
    for link in old:
        link.wait_closed()
    wait_connections(node, 1)
    assert [each["cause"] for each in journal.take()] == ["peer_restarted"] * 2
    wait_for(lambda: node.counters().failed == 1, "the unfinished PUT to fail")
    assert new.put(1) == 1

    downgraded = peer.dial(version=V1)
    new.wait_closed()
    journal.expect("peer_restarted")
    assert downgraded.put(1) == 1


@test(cases={"higher_nid": 1}, on_request=True)
@test(cases={"lower_nid": 0})
def race(bed, index):
    """While its own attempt hangs, the driver accepts the peer's at once and uses it."""
    node = attach(bed, bed[index])
    peer = start_peer(bed, bed[1 - index], bed[index])
    node.load().up()
    peer.listen()
    traffic = node.send(peer.nid, "put", 100)
    stuck = peer.call()
    link = peer.dial()
    link.serve()
    traffic.wait().check()

    # Losing the race afterwards costs neither the connection nor another attempt.
    stuck.reject(Why.CONN_RACE)
    wait_connections(node, 1)
    assert link.put(1) == 1
    peer.transport.idle(0.5)
    assert not peer.called


@test(cases=RECEIVE_MODES)
def data_before_established(bed, use_srq):
    """Messages that overtake the handshake's last packet all arrive, in order."""
    node, peer = face(bed, use_srq=use_srq)

    def overtake():
        link = peer.dial(establish=False)
        link.post(*(link.small_put(10, hdr_data=number) for number in range(8)))
        assert link.flush() == 0
        return link

    def delivered(total):
        wait_for(lambda: node.counters().puts == total, "the early messages")
        return [each.data for each in node.events() if each.kind == "put_in"]

    overtake().establish()
    assert delivered(8) == list(range(8))

    # The last packet never comes: the data itself completes the connection.
    link = overtake()
    assert delivered(16) == list(range(8))
    assert link.put(8192) == 8192


def reach_limits(peer, journal, handshakes, connections):
    """Be refused by these parameters at two handshakes, then at three connections; return those."""
    links = [peer.dial(establish=False) for _ in range(2)]
    assert peer.refusal(peer.hello()).why == Why.NO_RESOURCES
    journal.expect("refused", handshakes)

    for link in links:
        link.establish()
        assert link.put(1) == 1
    links.append(peer.dial())
    assert links[-1].put(1) == 1
    assert peer.refusal(peer.hello()).why == Why.NO_RESOURCES
    journal.expect("refused", connections)
    return links


@test()
def limits(bed):
    """Past max_handshakes or max_connections a request is rejected; room returns unaided."""
    node, peer = face(bed, max_handshakes=2, max_connections=3)
    journal = Journal(node)
    links = reach_limits(peer, journal, "max_handshakes", "max_connections")

    # A handshake that the peer leaves unfinished does not hold its place for ever.
    links.pop().close()
    journal.expect("peer_closed")
    wait_connections(node, 2)
    node.tune(timeout=4)
    peer.dial(establish=False)
    journal.expect("handshake_timeout")
    wait_connections(node, 2)
    node.tune(timeout=50)
    assert peer.dial().put(1) == 1


@test()
def limits_of_one_peer(bed):
    """One NID is refused at limits of its own, which are named, while another is still served."""
    node, peer = face(bed, max_peer_handshakes=2, max_peer_connections=3)
    journal = Journal(node)
    reach_limits(peer, journal, "max_peer_handshakes", "max_peer_connections")
    assert peer.dial(src=peer.own + 1).put(1) == 1
