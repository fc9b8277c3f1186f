// SPDX-License-Identifier: GPL-2.0

//! What the connections of one address share on its RDMA adapter.

use crate::base::errno::Errno;
use crate::base::time::{Duration, Instant};
use crate::driver::transfer::{Age, Pools, Quota};
use crate::lnet::cpt::Cpt;
use crate::os::alloc::{self, BoxedSlice};
use crate::os::{self, Arc, Result};
use crate::rdma::{Device, Location, Pd};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// How long memory must be idle before it is freed. Only the longer period frees regions below the
/// quota.
const TRIMS: [(Age, Duration); 2] = [
    (Age::Short, Duration::secs(10)),
    (Age::Long, Duration::secs(300)),
];

pub(crate) struct Adapter {
    /// One for each CPU partition.
    pools: BoxedSlice<Arc<Pools>>,
    /// When each of [`TRIMS`] last ran.
    trimmed: [AtomicU64; 2],
    pub(crate) port: u32,
    pub(crate) pd: Arc<Pd>,
}

impl Adapter {
    /// Allocates a protection domain and pools on the adapter. `quota.transfers` is divided among the
    /// CPU partitions. Sleeps.
    pub(crate) fn open(location: &Location, quota: Quota) -> Result<Arc<Self>> {
        let pd = Pd::new(Device::open(&location.device).ok_or(Errno::ENODEV)?)?;
        let mut cpts = Cpt::all();
        let count = cpts.len();
        let quota = Quota {
            transfers: quota.transfers.div_ceil(count.max(1)),
            ..quota
        };
        let pools = BoxedSlice::try_new(count, || {
            Pools::new(&pd, cpts.next().ok_or(Errno::EINVAL)?, quota)
        })?;
        alloc::arc(Self {
            pools,
            trimmed: TRIMS.map(|_| AtomicU64::new(os::now().0)),
            port: location.port,
            pd,
        })
    }

    pub(crate) fn device(&self) -> &Device {
        self.pd.device()
    }

    pub(crate) fn pools(&self, cpt: Cpt) -> Result<Arc<Pools>> {
        self.pools
            .get(cpt.number() as usize)
            .cloned()
            .ok_or(Errno::EINVAL)
    }

    /// Frees idle memory, allocates regions that transfers have lacked, and retries destroying
    /// objects that the adapter refused to. Whatever fails is left to the next call. Sleeps.
    pub(crate) fn maintain(&self) {
        let now = os::now();
        for ((age, period), trimmed) in TRIMS.into_iter().zip(&self.trimmed) {
            let due = |last| (now.since(Instant(last)) >= period).then_some(now.0);
            if trimmed.fetch_update(Relaxed, Relaxed, due).is_ok() {
                self.pools.iter().for_each(|pools| pools.trim(age));
            }
        }
        let _ = self.pools.iter().try_for_each(|pools| pools.replenish());
        self.pd.retry_destruction();
    }
}
