// SPDX-License-Identifier: GPL-2.0

//! Transfers outlive their channel, and can go on in another.

use super::*;

/// A channel with an ended IMMEDIATE, then a GET that awaits its answer, a posted IMMEDIATE, and a
/// PUT that the send queue has refused.
fn busy() -> Rig {
    let mut rig = Rig::new();
    rig.submit(Request::Immediate);
    rig.post_queued();
    rig.begin(Role::GetSink);
    rig.complete();
    rig.submit(Request::Immediate);
    rig.post_queued();
    rig.device.refusal = Some(PostError::Full);
    rig.submit(Request::Put);
    rig.post_queued();
    rig
}

#[test]
fn detaching_keeps_every_transfer_and_says_what_it_waited_for() {
    let detached = busy().channel.detach();
    let states = detached
        .iter()
        .map(|it| (it.0.role, it.0.interrupted, it.0.outcome));
    assert_eq!(
        states.collect::<Vec<_>>(),
        [
            (Role::Immediate, None, Ok(LEN)),
            (Role::GetSink, Some(Wait::Answer), Ok(LEN)),
            (Role::Immediate, Some(Wait::Completion), Ok(LEN)),
            (Role::PutSource, Some(Wait::SendQueue), Ok(LEN)),
        ]
    );
}

#[test]
fn an_attached_transfer_keeps_its_deadline_and_ends_once_in_the_new_channel() {
    let mut rig = Rig::new();
    rig.clock.now = seconds(20);
    for letter in busy().channel.detach().drain() {
        if letter.0.interrupted.is_some() {
            rig.channel.attach(letter);
        }
    }
    assert_eq!(rig.channel.most_urgent().unwrap().deadline, seconds(50));
    let [Posted::Send(Outgoing::Immediate, _), Posted::Send(Outgoing::GetReq(get), _), Posted::Send(Outgoing::PutReq(put), _)] =
        rig.post_queued()[..]
    else {
        panic!("the requests were not posted again");
    };
    assert_eq!(rig.drain(), Some(Ok(LEN)));
    rig.hear(0, ending(Ending::GetDone, get, LEN as i32))
        .unwrap();
    assert_eq!(rig.drain(), Some(Ok(LEN)));
    rig.hear_put_ack(put, accept(LEN));
    assert_eq!(rig.drain(), Some(Ok(LEN)));
    assert_eq!(rig.finished(), None);
    assert!(rig.channel.detach().is_empty());
}
