// SPDX-License-Identifier: GPL-2.0

//! The split of a message's time between this node, the fabric and the peer's LNet.

use super::*;

/// Each part is a multiple of 8 ns, which the averages keep exactly.
#[test]
fn with_a_c_peer_each_wait_is_charged_to_its_own_part() {
    let mut rig = Rig::new();
    assert_eq!(rig.channel.latency(), Latency::default());
    rig.submit(Request::Put);
    rig.clock.now = seconds(1);
    let [Posted::Send(Outgoing::PutReq(cookie), _)] = rig.post_queued()[..] else {
        panic!("no PUT_REQ");
    };
    rig.clock.now = seconds(3);
    rig.complete();
    rig.clock.now = seconds(7);
    rig.hear_put_ack(cookie, accept(LEN));
    let expected = Latency {
        local: Some(Duration::secs(1)),
        fabric: Some(Duration::secs(2)),
        fabric_range: Some((Duration::secs(2), Duration::secs(2))),
        late: 0,
        its_late: 0,
        peer: Some(Duration::secs(4)),
        round_trip: None,
        measured: Some(seconds(3)),
    };
    assert_eq!(rig.channel.latency(), expected);
}

#[test]
fn a_stall_leaves_the_range_after_two_periods() {
    let mut rig = Rig::new();
    let most = [(0, 0), (1, 3), (6, 6), (11, 11)].map(|(posted, completed)| {
        rig.clock.now = seconds(posted);
        rig.submit(Request::Immediate);
        rig.post_queued();
        rig.clock.now = seconds(completed);
        rig.drain();
        let latency = rig.channel.latency();
        (latency.fabric_range.unwrap().1.as_secs(), latency.late)
    });
    assert_eq!(most, [(0, 0), (2, 1), (2, 1), (0, 0)]);
}

#[test]
fn an_echo_reports_how_long_lnet_holds_requests_even_while_it_has_them() {
    let mut rig = Rig::agreed(Features::ECHO);
    let held_at = |rig: &mut Rig, time| {
        rig.clock.now = seconds(time);
        rig.hear(0, Body::Signal(Signal::EchoReq { stamp: time }))
            .unwrap();
        let posted = rig.post_queued();
        rig.complete();
        match posted[..] {
            [Posted::Send(Outgoing::Signal(Signal::EchoRep { held_micros, .. }), _)] => {
                held_micros / 1_000_000
            }
            _ => panic!("{posted:?}"),
        }
    };
    let tokens = [(); 2].map(|()| rig.hear_request(Request::Immediate).unwrap());
    assert_eq!([held_at(&mut rig, 1), held_at(&mut rig, 3)], [1, 3]);
    for token in tokens {
        rig.channel
            .answer(token, Answer::Decline(Ok(())), rig.clock);
    }
    assert_eq!([held_at(&mut rig, 9), held_at(&mut rig, 10)], [3, 0]);
}
