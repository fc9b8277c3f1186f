// SPDX-License-Identifier: GPL-2.0

//! The fast path, on which an immediate message is posted without being queued.

use super::*;

impl Rig {
    /// Says whether the message was posted at once. If not, it is queued, as a session would.
    fn send(&mut self, request: Request, len: u32) -> bool {
        let letter = Letter::new(request, len);
        let sent = self
            .channel
            .send_at_once(&mut self.device, letter, self.clock);
        sent.map_err(|letter| self.channel.submit(letter, self.clock))
            .is_ok()
    }
}

#[test]
fn it_spends_a_credit_returns_those_owed_and_starts_the_deadline() {
    let mut rig = Rig::new();
    (0..4).for_each(|_| rig.serve(Request::Immediate, Answer::Decline(Ok(()))));
    rig.clock.now = seconds(7);
    assert!(rig.send(Request::Immediate, 20));
    assert_eq!(rig.device.posted, [Posted::Send(Outgoing::Immediate, 4)]);
    assert_eq!(
        (rig.credits(), rig.channel.has_queued()),
        ((7, 8, 0), false)
    );
    let pending = rig.channel.most_urgent().unwrap();
    assert_eq!(
        (pending.wait, pending.deadline),
        (Wait::Completion, seconds(57))
    );
    assert_eq!((rig.finished(), rig.drain()), (None, Some(Ok(20))));
}

#[test]
fn a_bulk_request_is_always_queued() {
    for request in [Request::Put, Request::Get, Request::Pull] {
        let mut rig = Rig::agreed(Features::PULL);
        assert!(!rig.send(request, LEN));
        assert_eq!((rig.device.posted.len(), rig.post_queued().len()), (0, 1));
    }
}

#[test]
fn it_overtakes_nothing_that_is_waiting() {
    type Prepare = fn(&mut Rig);
    let cases: [Prepare; 8] = [
        |rig| rig.submit(Request::Immediate),
        |rig| rig.submit(Request::Put),
        |rig| rig.serve(Request::Put, Answer::Decline(Ok(()))),
        |rig| rig.serve(Request::Get, accept(LEN)),
        |rig| rig.channel.probe(),
        |rig| rig.channel.ask_echo(),
        |rig| _ = rig.hear(0, Body::Signal(Signal::EchoReq { stamp: 1 })),
        |rig| *rig = Rig::with(with_trailers(Trailers::Heard(FULL)), FULL),
    ];
    for (case, prepare) in cases.into_iter().enumerate() {
        let mut rig = Rig::agreed(Features::ECHO);
        prepare(&mut rig);
        assert!(rig.channel.has_queued(), "case {case}");
        assert!(!rig.send(Request::Immediate, 20), "case {case}");
        assert_eq!(rig.device.posted, [], "case {case}");
    }
}

#[test]
fn it_needs_a_credit_and_keeps_to_the_limit_on_sends() {
    // Version 1 keeps its last credit for a NOOP.
    for (version, depth, allowed) in [
        (Version::V2, 4, 4),
        (Version::V1, 8, 7),
        (Version::V2, 16, 8),
    ] {
        let mut rig = Rig::with(agreement(version, depth), Features::NONE);
        let sent = (0..20).filter(|_| rig.send(Request::Immediate, 20));
        assert_eq!(sent.count(), allowed);
    }
}

#[test]
fn a_message_that_the_send_queue_refuses_costs_nothing() {
    for refusal in [PostError::Full, PostError::Invalid] {
        let mut rig = Rig::new();
        rig.device.refusal = Some(refusal);
        assert!(!rig.send(Request::Immediate, 20));
        assert_eq!((rig.credits(), rig.channel.numbers()), ((8, 8, 0), (0, 0)));
        let posted = rig.channel.post_queued(&mut rig.device, rig.clock);
        assert_eq!(posted.is_ok(), refusal == PostError::Full);
        assert_eq!(rig.channel.abort(Loss::Other).len(), 1);
    }
}

#[test]
fn messages_leave_and_finish_in_order_whichever_path_each_takes() {
    let (mut rig, mut rng) = (Rig::new(), fastrand::Rng::with_seed(0));
    let (mut count, mut at_once) = (0, 0);
    let repay = |rig: &mut Rig| {
        let spent = 8 - rig.credits().0;
        rig.hear(spent as u8, Body::Noop(None)).unwrap();
    };
    for _ in 0..5000 {
        rig.device.refusal = (rng.u8(..8) == 0).then_some(PostError::Full);
        match rng.u8(..4) {
            0 => {
                at_once += u32::from(rig.send(Request::Immediate, count));
                count += 1;
            }
            1 => _ = rig.post_queued(),
            2 => rig.complete(),
            _ => repay(&mut rig),
        }
    }
    rig.device.refusal = None;
    while rig.channel.is_busy() {
        repay(&mut rig);
        rig.post_queued();
        rig.complete();
    }
    assert!(
        (100..count - 100).contains(&at_once),
        "{at_once} of {count}"
    );
    assert!(rig.device.immediates.iter().copied().eq(0..count));
    assert!(std::iter::from_fn(|| rig.finished()).eq((0..count).map(Ok)));
}
