// SPDX-License-Identifier: GPL-2.0

//! The course of each transfer, and what each message does to the credits.

use super::*;
use ko2iblnd::base::errno::Errno;
use ko2iblnd::proto::outcome::{Failure, Health};

#[test]
fn an_immediate_costs_a_credit_and_ends_at_its_completion() {
    let mut rig = Rig::new();
    rig.submit(Request::Immediate);
    assert_eq!(rig.post_queued(), [Posted::Send(Outgoing::Immediate, 0)]);
    assert_eq!((rig.credits(), rig.finished()), ((7, 8, 0), None));
    rig.complete();
    assert_eq!((rig.finished(), rig.finished()), (Some(Ok(LEN)), None));
}

#[test]
fn nothing_is_owed_while_lnet_holds_the_buffer() {
    let mut rig = Rig::new();
    let tokens = [(); 4].map(|()| rig.hear_request(Request::Immediate).unwrap());
    assert_eq!(rig.channel.most_urgent(), None);
    for token in tokens {
        assert_eq!(rig.post_queued(), []);
        rig.channel
            .answer(token, Answer::Decline(Ok(())), rig.clock);
    }
    assert_eq!(rig.post_queued(), [noop(4)]);
}

#[test]
fn a_put_source_writes_what_the_sink_wants_and_then_reports() {
    let mut rig = Rig::new();
    let cookie = rig.begin(Role::PutSource);
    assert_eq!(rig.credits(), (7, 7, 0));
    rig.hear_put_ack(cookie, accept(100));
    assert_eq!(
        rig.post_queued(),
        [Posted::Write, report(Ending::PutDone, 100, 0)]
    );
    assert_eq!((rig.credits(), rig.finished()), ((7, 8, 0), None));
    assert_eq!(rig.drain(), Some(Ok(100)));
}

#[test]
fn a_source_that_cannot_write_tells_the_sink() {
    let mut rig = Rig::new();
    let cookie = rig.begin(Role::PutSource);
    rig.hear_put_ack(cookie, Answer::Decline(Err(Errno::EPROTO)));
    assert_eq!(rig.post_queued(), [report(Ending::PutDone, -71, 0)]);
    assert_eq!((rig.drain(), rig.credits()), (None, (7, 8, 0)));
}

#[test]
fn a_put_nak_with_status_0_is_success() {
    let refused = Err(Failure(Errno::ENOMEM, Health::RemoteError));
    for (status, outcome) in [(0, Ok(0)), (-12, refused)] {
        let mut rig = Rig::new();
        let cookie = rig.begin(Role::PutSource);
        rig.hear(1, ending(Ending::PutNak, cookie, status)).unwrap();
        assert_eq!((rig.credits(), rig.finished()), ((8, 8, 0), None));
        assert_eq!(rig.drain(), Some(outcome));
    }
}

#[test]
fn an_accepted_put_keeps_its_credit_until_it_is_done() {
    let mut rig = Rig::new();
    let cookie = rig.begin(Role::PutSink);
    assert_eq!((rig.drain(), rig.credits()), (None, (8, 8, 0)));
    rig.hear(0, ending(Ending::PutDone, cookie, LEN as i32))
        .unwrap();
    assert_eq!((rig.drain(), rig.credits()), (Some(Ok(LEN)), (8, 8, 1)));
}

#[test]
fn a_declined_request_gets_its_status_and_its_credit_back() {
    let unmatched = Err(Errno::ENODATA);
    for (request, result, expected) in [
        (Request::Put, Ok(()), report(Ending::PutNak, 0, 1)),
        (
            Request::Put,
            Err(Errno::ENOMEM),
            report(Ending::PutNak, -12, 1),
        ),
        (Request::Get, Ok(()), report(Ending::GetDone, 0, 1)),
        (Request::Get, unmatched, report(Ending::GetDone, -61, 1)),
    ] {
        let mut rig = Rig::new();
        rig.serve(request, Answer::Decline(result));
        assert_eq!(rig.post_queued(), [expected]);
        assert_eq!((rig.drain(), rig.credits()), (None, (8, 8, 0)));
    }
}

#[test]
fn a_get_source_owes_at_once_and_reports_after_its_last_write() {
    let mut rig = Rig::new();
    rig.device.partial_writes = 1;
    rig.serve(Request::Get, accept(100));
    assert_eq!(
        (rig.post_queued(), rig.credits()),
        (vec![Posted::Write], (8, 8, 1))
    );
    rig.complete();
    assert_eq!(
        rig.post_queued(),
        [Posted::Write, report(Ending::GetDone, 100, 1)]
    );
    assert_eq!((rig.finished(), rig.drain()), (None, Some(Ok(100))));
}

#[test]
fn a_sink_is_finished_only_when_its_key_is_dead_even_after_an_error() {
    for (role, kind) in [
        (Role::PutSink, Ending::PutDone),
        (Role::GetSink, Ending::GetDone),
    ] {
        for status in [LEN as i32, -5] {
            let mut rig = Rig::new();
            let cookie = rig.begin(role);
            rig.hear(0, ending(kind, cookie, status)).unwrap();
            rig.complete();
            assert_eq!(rig.finished(), None);
            assert_eq!(
                (rig.post_queued(), rig.finished()),
                (vec![Posted::Invalidate], None)
            );
            rig.complete();
            assert_eq!(rig.finished().unwrap().is_ok(), status > 0);
        }
    }
}

#[test]
fn a_key_that_the_peer_invalidated_costs_no_work_request() {
    let mut rig = Rig::new();
    rig.device.keys_die_remotely = true;
    let cookie = rig.begin(Role::GetSink);
    rig.complete();
    rig.hear(0, ending(Ending::GetDone, cookie, LEN as i32))
        .unwrap();
    assert_eq!((rig.post_queued(), rig.finished()), (vec![], Some(Ok(LEN))));
}

#[test]
fn a_short_get_reply_is_believed_only_from_a_peer_that_announced_it() {
    let lost = Err(Failure(Errno::EIO, Health::Ok));
    for (announce, count, outcome) in [(false, 100, lost), (false, 0, Ok(0)), (true, 100, Ok(100))]
    {
        let trailers = if announce {
            Trailers::Asked
        } else {
            Trailers::None
        };
        let mut rig = Rig::with(with_trailers(trailers), FULL);
        rig.hear(0, Body::Noop(Some(Features::SHORT_GET.into())))
            .unwrap();
        let cookie = rig.begin(Role::GetSink);
        rig.hear(0, ending(Ending::GetDone, cookie, count)).unwrap();
        assert_eq!(rig.drain(), Some(outcome));
    }
}

/// Otherwise a busy side may never be believed, and its short replies fail.
#[test]
fn the_greeting_goes_first_and_once() {
    let mut rig = Rig::with(with_trailers(Trailers::Heard(FULL)), Features::SHORT_GET);
    rig.submit(Request::Immediate);
    rig.serve(Request::Get, accept(100));
    let posted = rig.post_queued();
    assert_eq!(
        posted[0],
        Posted::Send(Outgoing::Noop(Some(Features::SHORT_GET.into())), 1)
    );
    assert_eq!(posted.len(), 4);
    rig.complete();
    assert_eq!(rig.post_queued(), []);
}

#[test]
fn answers_and_noops_pass_requests_that_lack_credits() {
    let mut rig = Rig::new();
    (0..10).for_each(|_| rig.submit(Request::Immediate));
    assert_eq!(
        rig.channel.post_queued(&mut rig.device, rig.clock),
        Ok(Some(Stall::Began))
    );
    assert_eq!(rig.post_queued().len(), 8);
    rig.complete();
    rig.serve(Request::Put, Answer::Decline(Ok(())));
    assert_eq!(rig.post_queued(), [report(Ending::PutNak, 0, 1)]);
    (0..4).for_each(|_| rig.serve(Request::Immediate, Answer::Decline(Ok(()))));
    assert_eq!(rig.post_queued(), [noop(4)]);

    rig.clock.now = seconds(3);
    rig.hear(2, Body::Noop(None)).unwrap();
    let stall = rig.channel.post_queued(&mut rig.device, rig.clock);
    assert_eq!(stall, Ok(Some(Stall::Ended(Duration::secs(3)))));
    assert_eq!(rig.channel.starved(seconds(9)), Duration::secs(3));
}

#[test]
fn a_bulk_request_needs_a_reserved_credit_and_an_immediate_overtakes_it() {
    let mut rig = Rig::new();
    (0..9).for_each(|_| rig.submit(Request::Get));
    assert_eq!(rig.post_queued().len(), 8);
    rig.complete();
    rig.hear(8, Body::Noop(None)).unwrap();
    rig.submit(Request::Immediate);
    assert_eq!(rig.post_queued(), [Posted::Send(Outgoing::Immediate, 0)]);
    assert_eq!(
        rig.channel.queue_counts(),
        QueueCounts {
            queued: 1,
            active: 9
        }
    );
}

#[test]
fn concurrent_sends_are_limited() {
    let mut rig = Rig::with(agreement(Version::V2, 16), Features::NONE);
    (0..16).for_each(|_| rig.submit(Request::Immediate));
    assert_eq!(rig.post_queued().len(), 8);
    rig.complete();
    assert_eq!(rig.post_queued().len(), 8);
}

#[test]
fn a_bulk_request_waits_for_a_slot_and_an_immediate_needs_none() {
    let mut rig = Rig::with(agreement(Version::V2, 32), Features::NONE);
    let first = rig.begin(Role::PutSource);
    (0..LIMITS.requests).for_each(|_| rig.submit(Request::Put));
    assert_eq!((rig.drain(), rig.credits()), (None, (16, 16, 0)));
    rig.submit(Request::Immediate);
    assert_eq!(rig.post_queued(), [Posted::Send(Outgoing::Immediate, 0)]);
    rig.hear(0, ending(Ending::PutNak, first, 0)).unwrap();
    assert!(
        matches!(rig.post_queued()[..], [Posted::Send(Outgoing::PutReq(cookie), _)] if cookie != first)
    );
}

#[test]
fn a_completion_restores_the_message_that_it_was_posted_for() {
    let mut rig = Rig::new();
    for (request, len) in [
        (Request::Immediate, 1),
        (Request::Immediate, 2),
        (Request::Put, 3),
    ] {
        rig.channel.submit(Letter::new(request, len), rig.clock);
    }
    rig.serve(Request::Put, Answer::Decline(Ok(())));
    rig.post_queued();
    rig.channel.probe();
    rig.post_queued();
    let restored = rig.device.uncompleted.iter().map(|&tag| {
        let mut len = None;
        rig.channel
            .completed(tag, rig.clock, |it| len = Some(it.0.len));
        (tag.op, len)
    });
    let expected = [
        (Op::BareAnswer, None),
        (Op::Immediate, Some(1)),
        (Op::Immediate, Some(2)),
        (Op::Send, Some(3)),
        (Op::Noop, None),
    ];
    assert_eq!(restored.collect::<Vec<_>>(), expected);
}

#[test]
fn a_noop_is_not_answered_and_only_version_1_owes_for_it() {
    for (version, owed) in [(Version::V2, 0), (Version::V1, 1)] {
        let mut rig = Rig::with(agreement(version, 8), Features::NONE);
        rig.hear(0, Body::Noop(None)).unwrap();
        assert_eq!((rig.post_queued(), rig.credits()), (vec![], (8, 8, owed)));
    }
}
