// SPDX-License-Identifier: GPL-2.0

//! A caller with a bug: the channel says so, posts no more, and still gives everything back.

use super::*;
use ko2iblnd::proto::invariant::Invariant;

impl Rig {
    fn assert_broken(mut self, invariant: Invariant, items: usize) {
        self.device = Device::default();
        assert!(self.channel.has_queued(), "the driver would never be told");
        let sent = self
            .channel
            .send_at_once(&mut self.device, Box::default(), self.clock);
        self.channel.submit(sent.unwrap_err(), self.clock);
        assert_eq!(
            self.channel.post_queued(&mut self.device, self.clock),
            Err(invariant)
        );
        assert_eq!(self.device.posted, []);
        assert_eq!(self.channel.abort(Loss::Other).len(), items + 1);
    }
}

#[test]
fn a_full_queue_is_tried_again() {
    let mut rig = Rig::new();
    rig.device.refusal = Some(PostError::Full);
    rig.submit(Request::Immediate);
    assert_eq!(rig.post_queued(), []);
    rig.device.refusal = None;
    assert_eq!(rig.post_queued(), [Posted::Send(Outgoing::Immediate, 0)]);
}

#[test]
fn an_invalid_request_of_any_kind_is_not_left_to_time_out() {
    type Prepare = fn(&mut Rig);
    let cases: [(Prepare, usize); 4] = [
        (|rig| rig.submit(Request::Immediate), 1),
        (|rig| rig.serve(Request::Put, accept(LEN)), 1),
        (|rig| rig.serve(Request::Get, accept(LEN)), 1),
        (|rig| _ = rig.channel.keep_alive(Duration(0), seconds(0)), 0),
    ];
    for (prepare, items) in cases {
        let mut rig = Rig::new();
        prepare(&mut rig);
        rig.device.refusal = Some(PostError::Invalid);
        assert_eq!(
            rig.channel.post_queued(&mut rig.device, rig.clock),
            Err(Invariant::WorkRequest)
        );
        rig.assert_broken(Invariant::WorkRequest, items);
    }
}

#[test]
fn a_completion_that_is_given_twice_is_noticed() {
    type Prepare = fn(&mut Rig);
    let cases: [(Prepare, usize); 4] = [
        (|rig| rig.channel.probe(), 0),
        (|rig| rig.submit(Request::Put), 1),
        (|rig| rig.submit(Request::Immediate), 1),
        (|rig| rig.serve(Request::Put, Answer::Decline(Ok(()))), 0),
    ];
    for (prepare, items) in cases {
        let mut rig = Rig::new();
        prepare(&mut rig);
        assert_eq!(rig.post_queued().len(), 1);
        rig.device.uncompleted.push_back(rig.device.uncompleted[0]);
        rig.complete();
        rig.assert_broken(Invariant::Completions, items);
    }
}

#[test]
fn an_answer_to_another_connections_message_is_noticed() {
    let (mut rig, token) = (
        Rig::new(),
        Rig::new().hear_request(Request::Immediate).unwrap(),
    );
    rig.channel
        .answer(token, Answer::Decline(Ok(())), rig.clock);
    rig.assert_broken(Invariant::CreditsOwed, 0);
}
