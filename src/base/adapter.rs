// SPDX-License-Identifier: GPL-2.0

//! Differences between the Linux drivers of RDMA adapters that no device attribute reports.

/// The driver behind an RDMA device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AdapterDriver {
    Mlx4,
    Mlx5,
    Hfi1,
    Irdma,
    Bnxt,
    Qedr,
    SoftRoce,
    Other,
}

impl AdapterDriver {
    /// Whether connections share a receive queue, given the parameter `use_srq`.
    ///
    /// The default trusts only drivers that consume buffers in order, raise the limit event, and
    /// make a sender retry when the queue is empty. qedr never shares: moving a queue pair that has
    /// a shared queue to RTR writes through a null doorbell pointer.
    pub fn shares_receives(self, use_srq: i32) -> bool {
        match use_srq {
            -1 => matches!(self, Self::Mlx4 | Self::Mlx5 | Self::Hfi1 | Self::SoftRoce),
            chosen => chosen != 0 && self != Self::Qedr,
        }
    }

    /// Whether a completion can stay in the CQ after its queue pair is destroyed, so that polling
    /// the CQ would follow a dangling pointer.
    pub fn leaves_stale_completions(self) -> bool {
        matches!(self, Self::Irdma | Self::Qedr)
    }

    /// Whether a queue pair that has run out of transport retries raises the event for an access
    /// error, which therefore says only that it has failed.
    pub fn reports_timeouts_as_access_errors(self) -> bool {
        self == Self::Bnxt
    }
}

/// Converts an `enum ib_mtu` to bytes. Returns 0 for an unknown code.
///
/// Omni-Path uses the further codes 6 and 7 for paths. They count as unknown, because its ports
/// report 4,096 bytes whatever they can carry, and so would seem too small for every path.
pub fn mtu_bytes(code: u32) -> u32 {
    match code {
        1..=5 => 128 << code,
        _ => 0,
    }
}
