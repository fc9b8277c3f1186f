// SPDX-License-Identifier: GPL-2.0

//! Running another program with a time limit. On a sick node, `lnetctl` can block for good.

use std::io::{self, ErrorKind, Read};
use std::process::{Command, Output, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

const POLL: Duration = Duration::from_millis(1);

fn read_in_background(pipe: Option<impl Read + Send + 'static>) -> io::Result<Receiver<Vec<u8>>> {
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        let mut bytes = Vec::new();
        // After an error, what has been read is all that there is.
        let _ = pipe.map(|mut pipe| pipe.read_to_end(&mut bytes));
        sender.send(bytes)
    })?;
    Ok(receiver)
}

/// As `Command::output`, but after `limit` it kills the program and fails with `TimedOut`.
pub fn output_within(command: &mut Command, limit: Duration) -> io::Result<Output> {
    let began = Instant::now();
    let left = || limit.saturating_sub(began.elapsed());
    let mut child = (command.stdin(Stdio::null()))
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let stdout = read_in_background(child.stdout.take())?;
    let stderr = read_in_background(child.stderr.take())?;
    if let (Ok(stdout), Ok(stderr)) = (stdout.recv_timeout(left()), stderr.recv_timeout(left())) {
        while !left().is_zero() {
            if let Some(status) = child.try_wait()? {
                return Ok(Output {
                    status,
                    stdout,
                    stderr,
                });
            }
            thread::sleep(POLL);
        }
    }
    let _ = child.kill();
    // A task that is blocked in the kernel outlives the signal, so this one must not wait for it.
    let _ = thread::Builder::new().spawn(move || child.wait());
    let text = format!("no answer within {limit:?}");
    Err(io::Error::new(ErrorKind::TimedOut, text))
}
