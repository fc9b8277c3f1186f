// SPDX-License-Identifier: GPL-2.0

//! The situations that the schedules must reach for their passing to mean anything.

use ko2iblnd::proto::wire::Type;
use std::collections::BTreeMap;

/// How far the adapter had got with an operation when its queue pair stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    Posted,
    /// It had registered the message's key, or moved some of the data.
    Begun,
    /// It had been carried out, but its completion was never seen.
    Done,
}

/// A step of the recovery from a break, on one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Recovery {
    Stopping,
    Held,
    Dialling,
    Claimed,
    /// Established again, but nothing has completed or arrived yet.
    Restarting,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Seen {
    Version1,
    Version2,
    LoweredOffer,
    RetriedOffer,
    EarlyMessage,
    CreditStall,
    FullSendQueue,
    PartialWrite,
    AnswerBeforeCompletion,
    RemoteInvalidation,
    ShortGet,
    SentAtOnce,
    Queued,
    Batch,
    Drain,
    Timeout,
    HandshakeTimeout,
    ReportedDown,
    Ousted,
    Retired,
    Restart,
    Aborted,
    Eager,
    Pull,
    Numbered,
    Echo,
    Silence,
    Goodbye,
    FullPass,
    LateDelivery,
    /// Allowed but not required: a third NOOP made a message wait for a buffer.
    NoopOverrun,
    Resumed,
    /// A session was resumed, in a schedule in which no message was allowed to fail.
    Lossless,
    /// A node learnt of a break from its peer's request.
    ToldOfBreak,
    /// A request to resume came after its sender had given it up, or for the second time.
    OutdatedRequest,
    HeldArrival,
    EagerResent,
    ParkedAnswer,
    ParkedSend,
    /// LNet answered a request after its session had been resumed.
    AnswerAfterResuming,
    HoldExpired,
    HoldCrowded,
    HoldRefused,
    HoldClosed,
    Gap,
    Repeats,
    /// A session was resumed after its queue pair had left this operation uncompleted.
    Interrupted(&'static str, Progress),
    BrokeWhile(Recovery),
}

/// In how many schedules each situation arose.
pub type Counts = BTreeMap<Seen, u64>;

pub const WRITES: &str = "writes";
pub const READS: &str = "reads";
pub const INVALIDATION: &str = "invalidation";
pub const BARE_DONE: &str = "DONE without data";

/// Every cell of the table in `src/proto/channel/rewind.rs`, and a break in every step of recovery.
pub fn while_resuming() -> impl Iterator<Item = Seen> {
    use {Progress::*, Recovery::*, Type::*};
    let keyed = [GetReq, PullReq, PutAck].map(Type::name);
    let others = [Immediate, PutReq, PutNak, PutDone, GetDone, PullDone, Noop].map(Type::name);
    let long = keyed.into_iter().chain([WRITES, READS]);
    let all = long.clone().chain(others).chain([BARE_DONE, INVALIDATION]);
    all.flat_map(|name| [Posted, Done].map(|it| Seen::Interrupted(name, it)))
        .chain(long.map(|name| Seen::Interrupted(name, Begun)))
        .chain([Stopping, Held, Dialling, Claimed, Restarting].map(Seen::BrokeWhile))
}

/// All that the random schedules must reach.
pub fn at_random() -> impl Iterator<Item = Seen> {
    use Seen::*;
    let connections = [
        Version1,
        Version2,
        LoweredOffer,
        RetriedOffer,
        EarlyMessage,
        Drain,
        Timeout,
        HandshakeTimeout,
        ReportedDown,
        Ousted,
        Retired,
        Restart,
        Aborted,
        Silence,
        Goodbye,
        LateDelivery,
    ];
    let transfers = [
        CreditStall,
        FullSendQueue,
        PartialWrite,
        AnswerBeforeCompletion,
        RemoteInvalidation,
        ShortGet,
        SentAtOnce,
        Queued,
        Batch,
        Eager,
        Pull,
        Numbered,
        Echo,
        FullPass,
    ];
    let holds = [
        Resumed,
        Lossless,
        ToldOfBreak,
        OutdatedRequest,
        HeldArrival,
        EagerResent,
        ParkedAnswer,
        ParkedSend,
        AnswerAfterResuming,
        HoldExpired,
        HoldCrowded,
        HoldRefused,
        HoldClosed,
        Gap,
        Repeats,
    ];
    let plain = connections.into_iter().chain(transfers).chain(holds);
    plain.chain(while_resuming())
}

pub fn assert_reached(counts: &Counts, required: impl Iterator<Item = Seen>) {
    let missed: Vec<_> = required.filter(|it| !counts.contains_key(it)).collect();
    assert!(missed.is_empty(), "never reached: {missed:?}");
}
