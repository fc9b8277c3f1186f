// SPDX-License-Identifier: GPL-2.0

//! One `sh`, here or behind ssh, that runs script after script.
//!
//! A login for each script would take longer than most of them, and would count as CPU time.

use anyhow::{anyhow, bail, Context, Result};
use rustix::process::{kill_process_group, Pid, Signal};
use std::borrow::Cow;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

/// Begins the line that follows a script's output, and has its exit status.
const END: &str = "o2ibctl: the script ended with ";
/// How much of a failed script's output goes into the error, in characters.
const QUOTED: usize = 500;

/// Makes `text` one word of a script.
pub fn quote(text: &str) -> Result<Cow<'_, str>> {
    shlex::try_quote(text).with_context(|| format!("cannot give {text:?} to a shell"))
}

/// The end of `output` on one line, or `otherwise` if there is none.
fn last_words(output: &str, otherwise: &str) -> String {
    let line = output.split_whitespace().collect::<Vec<_>>().join(" ");
    match line.char_indices().nth_back(QUOTED) {
        _ if line.is_empty() => otherwise.into(),
        Some((start, _)) => line[start..].into(),
        None => line,
    }
}

struct Process {
    child: Child,
    input: ChildStdin,
    lines: Receiver<String>,
    /// What ssh itself says.
    errors: File,
}

impl Process {
    fn spawn(command: &[String]) -> Result<Self> {
        let (program, arguments) = command.split_first().context("no command")?;
        let errors = tempfile::tempfile().context("cannot make a temporary file")?;
        let mut child = Command::new(program)
            .args(arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(errors.try_clone()?)
            // It must outlive a Ctrl-C, to unload LNet.
            .process_group(0)
            .spawn()
            .with_context(|| format!("cannot run {program}"))?;
        let pipes = child.stdin.take().zip(child.stdout.take());
        let (input, output) = pipes.context("the shell has no pipes")?;
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            (BufReader::new(output).split(b'\n').map_while(Result::ok))
                .try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
        });
        Ok(Self {
            child,
            input,
            lines,
            errors,
        })
    }

    fn send(&mut self, script: &str) -> Result<()> {
        let line = format!(
            "(PATH=$PATH:/usr/sbin:/sbin; export LC_ALL=C; set -e; eval {}) </dev/null 2>&1; \
             printf '\\n{END}%s\\n' $?\n",
            quote(script)?
        );
        // If the shell has gone, `receive` says why.
        let _ = self.input.write_all(line.as_bytes());
        Ok(())
    }

    /// The output and the exit status of a script. After an error, the process is of no more use.
    fn receive(&mut self, limit: Duration) -> Result<(String, String)> {
        let (began, mut output) = (Instant::now(), String::new());
        loop {
            match (self.lines).recv_timeout(limit.saturating_sub(began.elapsed())) {
                Ok(line) => match line.strip_prefix(END) {
                    Some(status) => return Ok((output, status.into())),
                    None => output += &(line + "\n"),
                },
                Err(RecvTimeoutError::Timeout) => {
                    let said = last_words(&output, "nothing");
                    bail!("a command hangs after {limit:?}, having printed: {said}");
                }
                Err(RecvTimeoutError::Disconnected) => {
                    let mut said = Vec::new();
                    self.errors.rewind()?;
                    self.errors.read_to_end(&mut said)?;
                    let silent = "it ended without a word; does it pass its input on?";
                    let said = last_words(&String::from_utf8_lossy(&said), silent);
                    bail!("no shell: {said}");
                }
            }
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        let _ = self.child.wait();
    }
}

pub struct Shell {
    command: Vec<String>,
    limit: Duration,
    process: Option<Process>,
}

impl Shell {
    /// `remote` is ssh with its arguments, or empty for this node. A script may run for `limit`.
    pub fn new(remote: &[String], limit: Duration) -> Self {
        Self {
            command: [remote, &["sh".into()]].concat(),
            limit,
            process: None,
        }
    }

    /// Starts a script, which stops at its first failure. `finish` must follow.
    pub fn start(&mut self, script: &str) -> Result<()> {
        let process = match self.process.take() {
            Some(process) => process,
            None => {
                let mut process = Process::spawn(&self.command)?;
                // This takes whatever the login prints.
                process.send(":")?;
                process.receive(self.limit)?;
                process
            }
        };
        self.process.insert(process).send(script)
    }

    /// Waits for the script, and gives what it printed on either stream.
    pub fn finish(&mut self) -> Result<String> {
        let mut process = self.process.take().context("no script is running")?;
        let (output, status) = process.receive(self.limit)?;
        self.process = Some(process);
        match &*status {
            "0" => Ok(output.trim().into()),
            _ => Err(anyhow!(last_words(
                &output,
                &format!("exit status {status}")
            ))),
        }
    }

    pub fn run(&mut self, script: &str) -> Result<String> {
        self.start(script)?;
        self.finish()
    }
}
