// SPDX-License-Identifier: GPL-2.0

//! What the processes of a switch share in `/run`: its plan, whether it has begun, and two locks.

use super::host::Host;
use super::plan::Plan;
use anyhow::{anyhow, Context, Result};
use rustix::fs::{flock, FlockOperation};
use rustix::io::{fcntl_setfd, Errno, FdFlags};
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;

const PLANNED: &str = "plan.json";
/// The plan has this name for as long as the node may be half changed.
pub const UNFINISHED: &str = "unfinished.json";

/// Child processes inherit the lock, so it lasts until the last of them has ended.
fn lock(host: &Host, name: &str, operation: FlockOperation) -> Result<File> {
    let path = host.state(name);
    let opened = fs::create_dir_all(host.state("")).and_then(|()| {
        File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(&path)
    });
    let file = opened.map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => anyhow!("switch needs root"),
        _ => anyhow!("cannot write {}: {error}", path.display()),
    })?;
    rustix::io::retry_on_intr(|| flock(&file, operation)).map_err(|error| match error {
        Errno::WOULDBLOCK => anyhow!("another switch is running on this node"),
        _ => anyhow!("cannot lock {}: {error}", path.display()),
    })?;
    fcntl_setfd(&file, FdFlags::empty())?;
    Ok(file)
}

/// Keeps any other switch out.
pub fn lock_node(host: &Host) -> Result<File> {
    lock(host, "lock", FlockOperation::NonBlockingLockExclusive)
}

/// Waits for the command that a killed worker has left running.
pub fn lock_commands(host: &Host) -> Result<File> {
    lock(host, "commands.lock", FlockOperation::LockExclusive)
}

pub fn save(host: &Host, plan: &Plan) -> Result<()> {
    plan.copy_modules(host)?;
    let path = host.state(PLANNED);
    fs::write(&path, serde_json::to_vec_pretty(plan)?)
        .with_context(|| format!("cannot write {}", path.display()))
}

pub fn is_unfinished(host: &Host) -> bool {
    host.state(UNFINISHED).exists()
}

/// Marks the saved plan as begun, if it is not yet, and reads it.
pub fn begin(host: &Host) -> Result<Plan> {
    let path = host.state(UNFINISHED);
    let read = || -> Result<Plan> {
        if !is_unfinished(host) {
            fs::rename(host.state(PLANNED), &path)?;
        }
        Ok(serde_json::from_slice(&fs::read(&path)?)?)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

pub fn clear(host: &Host) {
    let _ = fs::remove_file(host.state(UNFINISHED));
    let _ = fs::remove_file(host.state(PLANNED));
    let _ = fs::remove_dir_all(host.state("modules"));
}
