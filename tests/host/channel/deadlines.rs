// SPDX-License-Identifier: GPL-2.0

//! Deadlines, keepalives, and the health status of what a close leaves undone.

use super::*;
use ko2iblnd::base::errno::Errno;
use ko2iblnd::proto::outcome::{Failure, Health};

/// A channel whose one transfer has been in this wait since time zero.
fn waiting_for(wait: Wait) -> Rig {
    let mut rig = Rig::new();
    if wait == Wait::Credit {
        for _ in 0..8 {
            rig.submit(Request::Immediate);
            assert_eq!(rig.drain(), Some(Ok(LEN)));
        }
    }
    rig.device.refusal = (wait == Wait::SendQueue).then_some(PostError::Full);
    rig.submit(Request::Put);
    rig.post_queued();
    if wait == Wait::Answer {
        rig.complete();
    }
    rig
}

fn deadline(rig: &Rig) -> Option<u64> {
    Some(Duration(rig.channel.most_urgent()?.deadline.0).as_secs())
}

#[test]
fn what_a_close_leaves_unsent_can_be_sent_again_and_blames_this_node_only_for_its_own_faults() {
    for wait in [
        Wait::Credit,
        Wait::SendQueue,
        Wait::Completion,
        Wait::Answer,
    ] {
        for (loss, health) in [
            (Loss::Timeout, Health::RemoteDropped),
            (Loss::Other, Health::RemoteDropped),
            (Loss::Local, Health::LocalDropped),
        ] {
            let rig = waiting_for(wait);
            let pending = rig.channel.most_urgent().unwrap();
            assert_eq!((pending.wait, pending.deadline), (wait, seconds(50)));
            let errno = if wait == Wait::Completion {
                Errno::EIO
            } else {
                Errno::ECONNABORTED
            };
            let outcomes = outcomes(rig.channel.abort(loss));
            assert_eq!(
                outcomes,
                [Err(Failure(errno, health))],
                "{wait:?}, {loss:?}"
            );
        }
    }
}

#[test]
fn a_sink_that_waits_for_data_blames_the_peer_only_for_a_timeout() {
    for (role, loss, health) in [
        (Role::PutSink, Loss::Timeout, Health::RemoteTimeout),
        (Role::GetSink, Loss::Timeout, Health::RemoteTimeout),
        (Role::PutSink, Loss::Other, Health::Ok),
        (Role::GetSink, Loss::Other, Health::Ok),
        (Role::PutSink, Loss::Local, Health::Ok),
        (Role::GetSink, Loss::Local, Health::LocalDropped),
    ] {
        let mut rig = Rig::new();
        rig.begin(role);
        rig.drain();
        let outcomes = outcomes(rig.channel.abort(loss));
        assert_eq!(
            outcomes,
            [Err(Failure(Errno::ECONNABORTED, health))],
            "{role:?}, {loss:?}"
        );
    }
}

#[test]
fn a_close_does_not_fail_a_sink_that_has_its_data() {
    let mut rig = Rig::new();
    let cookie = rig.begin(Role::PutSink);
    rig.hear(0, ending(Ending::PutDone, cookie, LEN as i32))
        .unwrap();
    let outcomes = outcomes(rig.channel.abort(Loss::Timeout));
    assert_eq!(outcomes, [Ok(LEN)]);
}

#[test]
fn a_put_source_gets_a_fresh_deadline_on_put_ack() {
    let mut rig = Rig::new();
    let cookie = rig.begin(Role::PutSource);
    rig.clock.now = seconds(40);
    rig.hear_put_ack(cookie, accept(LEN));
    assert_eq!(deadline(&rig), Some(90));
}

#[test]
fn a_sink_is_timed_from_when_lnet_answers() {
    let mut rig = Rig::new();
    let token = rig.hear_request(Request::Put).unwrap();
    assert_eq!(deadline(&rig), None);
    rig.clock.now = seconds(500);
    rig.channel.answer(token, accept(LEN), rig.clock);
    assert_eq!(deadline(&rig), Some(550));
}

#[test]
fn a_shortened_timeout_applies_to_the_next_message() {
    let mut rig = waiting_for(Wait::Answer);
    rig.clock.timeout = Duration::secs(5);
    rig.submit(Request::Immediate);
    assert_eq!(deadline(&rig), Some(5));
}

#[test]
fn a_keepalive_follows_silence_and_has_a_deadline_of_its_own() {
    let (mut rig, interval) = (Rig::new(), Duration::secs(100));
    rig.clock.now = seconds(30);
    rig.submit(Request::Immediate);
    rig.drain();
    assert_eq!(rig.channel.keep_alive(interval, seconds(129)), seconds(130));
    assert_eq!(rig.post_queued(), []);

    rig.clock.now = seconds(130);
    assert_eq!(rig.channel.keep_alive(interval, seconds(130)), seconds(230));
    assert_eq!(
        (rig.post_queued(), deadline(&rig)),
        (vec![noop(0)], Some(180))
    );
    rig.complete();
    assert_eq!((rig.post_queued(), deadline(&rig)), (vec![], None));
}

#[test]
fn a_transfer_is_still_watched_when_those_before_it_have_ended() {
    let mut rig = Rig::new();
    (0..3).for_each(|_| rig.submit(Request::Immediate));
    rig.submit(Request::Put);
    rig.drain();
    while rig.finished().is_some() {}
    assert_eq!(deadline(&rig), Some(50));
}

#[test]
fn an_eager_message_gets_a_new_deadline_when_it_leaves_as_the_c_drivers_bulk_does() {
    for (len, due) in [(3976, 50), (3977, 90)] {
        let mut rig = Rig::new();
        rig.channel
            .submit(Letter::new(Request::Immediate, len), rig.clock);
        rig.clock.now = seconds(40);
        rig.post_queued();
        assert_eq!(deadline(&rig), Some(due));
    }
}

#[test]
fn a_refusal_has_a_deadline_until_it_completes() {
    let mut rig = Rig::new();
    rig.clock.now = seconds(10);
    rig.serve(Request::Put, Answer::Decline(Ok(())));
    rig.post_queued();
    let pending = rig.channel.most_urgent().unwrap();
    assert_eq!(
        (pending.role, pending.wait, pending.deadline),
        (None, Wait::Completion, seconds(60))
    );
    rig.complete();
    assert_eq!(deadline(&rig), None);
}

#[test]
fn a_close_ends_the_messages_of_every_queue() {
    let mut rig = Rig::new();
    rig.submit(Request::Immediate);
    rig.post_queued();
    rig.complete();
    rig.submit(Request::Immediate);
    (0..9).for_each(|_| rig.submit(Request::Put));
    assert_eq!(rig.post_queued().len(), 7);
    let [posted, queued] =
        [Errno::EIO, Errno::ECONNABORTED].map(|errno| Err(Failure(errno, Health::RemoteDropped)));
    let expected = [&[Ok(LEN)][..], &[posted; 7], &[queued; 3]].concat();
    assert_eq!(outcomes(rig.channel.abort(Loss::Other)), expected);
}
