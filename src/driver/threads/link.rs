// SPDX-License-Identifier: GPL-2.0

//! The `kiblnd_link` thread of an address, named `kiblnd_failover` if `dev_failover` is set.

use crate::base::time::{Duration, Instant};
use crate::driver::monitor::Address;
use crate::driver::settings::HOUSEKEEPING_PERIOD;
use crate::os::{self, Arc, Running};

/// How often an address's adapter is checked, in case an event was lost.
const LINK_CHECK_PERIOD: Duration = Duration::secs(10);

/// Tracks one address's link state and adapter, and maintains the adapter's pools. Any of that can
/// wait for the adapter's firmware.
pub(super) fn watch(address: &Arc<Address>, running: &Running) {
    let (mut seen, mut look_at) = (0, Instant::PAST);
    while !running.should_stop() {
        let changed = address
            .monitor
            .shared
            .monitor
            .wait(running, HOUSEKEEPING_PERIOD, &mut seen);
        if changed || os::now() >= look_at {
            let unsettled = Address::refresh(address);
            look_at = os::now().after(if unsettled {
                Duration(0)
            } else {
                LINK_CHECK_PERIOD
            });
        }
        address.dev.adapter().inspect(|adapter| adapter.maintain());
    }
}
