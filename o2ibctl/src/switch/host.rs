// SPDX-License-Identifier: GPL-2.0

//! This node's files and programs, used so that nothing depends on Lustre.

use super::log::Log;
use super::mounts::Mounts;
use super::options::Options;
use anyhow::{bail, ensure, Context, Result};
use rustix::process::{kill_process, Pid, Signal};
use serde::{Deserialize, Serialize};
use std::cell::Cell;
use std::env;
use std::fmt;
use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ExitStatus};
use std::sync::mpsc;
use std::time::{Duration, Instant};

/// How long a command has to end once it has been killed.
const TIME_TO_DIE: Duration = Duration::from_secs(5);
/// How much of a failed command's output goes into the error, in words.
const QUOTED_WORDS: usize = 60;

/// A program's name and arguments, and its standard input. No shell reads them.
#[derive(Clone, Serialize, Deserialize)]
pub struct Command {
    pub words: Vec<String>,
    pub input: String,
}

impl Command {
    /// `line` is split at spaces, so it must hold only text that has been checked.
    pub fn new(line: &str) -> Self {
        Self {
            words: line.split_whitespace().map(String::from).collect(),
            input: String::new(),
        }
    }

    pub fn arg(mut self, word: impl fmt::Display) -> Self {
        self.words.push(word.to_string());
        self
    }

    pub fn input(self, input: String) -> Self {
        Self { input, ..self }
    }
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.words.join(" "))
    }
}

pub struct Host {
    sysroot: PathBuf,
    pub mounts: Mounts,
    pub log: Log,
    pub timeout: Cell<Duration>,
    /// Told of a command that cannot be killed, before the wait for it goes on.
    pub on_stuck: Box<dyn Fn(&str)>,
    /// The caller's `PATH` and `LD_LIBRARY_PATH`, without their directories on Lustre.
    programs: Vec<PathBuf>,
    libraries: Vec<PathBuf>,
}

impl Host {
    pub fn new(options: &Options) -> Result<Self> {
        let sysroot = options.sysroot.clone();
        let mounts = Mounts::read(&sysroot.join("proc/self/mountinfo"))?;
        let local = |variable, more: &[&str]| {
            let given = env::var_os(variable).unwrap_or_default();
            let more = more.iter().map(|directory| sysroot.join(directory));
            let all = env::split_paths(&given).chain(more);
            all.filter(|it| !mounts.on_lustre(it)).collect()
        };
        let mut host = Self {
            programs: local("PATH", &["usr/sbin", "sbin", "usr/bin", "bin"]),
            libraries: local("LD_LIBRARY_PATH", &[]),
            log: Log::default(),
            timeout: options.timeout.into(),
            on_stuck: Box::new(|_| ()),
            sysroot,
            mounts,
        };
        let state = host.state("");
        ensure!(
            !host.mounts.on_lustre(&state),
            "{} is on Lustre, which does not answer during a switch",
            state.display()
        );
        if !options.dry_run {
            let _ = fs::create_dir(&state);
            let paths = [host.path("var/log/o2ibctl-switch.log"), host.state("log")];
            host.log = Log::open(paths.into_iter().filter(|it| !host.mounts.on_lustre(it)));
        }
        Ok(host)
    }

    /// `name` is given without its leading slash.
    pub fn path(&self, name: &str) -> PathBuf {
        self.sysroot.join(name)
    }

    /// A file that the processes of a switch share, and that a reboot removes.
    pub fn state(&self, name: &str) -> PathBuf {
        self.path("run/o2ibctl-switch").join(name)
    }

    /// A one-line file, or nothing if it cannot be read.
    pub fn value(&self, name: &str) -> String {
        let text = fs::read_to_string(self.path(name)).unwrap_or_default();
        text.trim_end_matches('\n').into()
    }

    fn program(&self, name: &str) -> Result<PathBuf> {
        let mut paths = self.programs.iter().map(|directory| directory.join(name));
        let found = paths.find(|path| !self.mounts.on_lustre(path) && path.is_file());
        found.with_context(|| format!("{name} is not installed, or is only on Lustre"))
    }

    fn process(&self, name: &str) -> Result<std::process::Command> {
        let mut process = std::process::Command::new(self.program(name)?);
        process.current_dir("/").env_clear().env("LC_ALL", "C");
        process.env("PATH", env::join_paths(&self.programs)?);
        if !self.libraries.is_empty() {
            process.env("LD_LIBRARY_PATH", env::join_paths(&self.libraries)?);
        }
        Ok(process)
    }

    /// Makes sure that a program and its libraries can be read while the net is down.
    pub fn require_local(&self, name: &str) -> Result<()> {
        // With this variable, the dynamic linker lists the libraries and runs nothing.
        let listed = (self.process(name)?.env("LD_TRACE_LOADED_OBJECTS", "1"))
            .output()
            .with_context(|| format!("cannot run {name}"))?;
        let listed = String::from_utf8_lossy(&listed.stdout);
        let mut libraries = listed.split_whitespace().filter(|it| it.starts_with('/'));
        match libraries.find(|it| self.mounts.on_lustre(Path::new(it))) {
            Some(library) => bail!("{name} needs {library}, which is on Lustre"),
            None => Ok(()),
        }
    }

    /// Runs a command, and gives its standard output.
    pub fn run(&self, command: &Command) -> Result<String> {
        self.log.write(&format!("$ {command}\n{}", command.input));
        let began = Instant::now();
        let result = self.execute(command);
        let seconds = began.elapsed().as_secs_f64();
        self.log.write(&match &result {
            Ok(_) => format!("  ok after {seconds:.3} s"),
            Err(error) => format!("  failed after {seconds:.3} s: {error:#}"),
        });
        // The options of insmod would bury the cause.
        let name: Vec<_> = command
            .words
            .iter()
            .filter(|it| !it.contains('='))
            .collect();
        result.with_context(|| name.into_iter().cloned().collect::<Vec<_>>().join(" "))
    }

    fn execute(&self, command: &Command) -> Result<String> {
        let (name, arguments) = command.words.split_first().context("no command")?;
        // Unlike a pipe, a file in memory never blocks, and outlives this process.
        let stream = || -> Result<File> {
            Ok(rustix::fs::memfd_create("stream", rustix::fs::MemfdFlags::CLOEXEC)?.into())
        };
        let (mut input, output, errors) = (stream()?, stream()?, stream()?);
        input.write_all(command.input.as_bytes())?;
        input.rewind()?;
        let child = (self.process(name)?.args(arguments).stdin(input))
            .stdout(output.try_clone()?)
            .stderr(errors.try_clone()?)
            .spawn()?;
        let status = self.wait(child, command)?;

        let text = |mut file: File| -> Result<String> {
            let mut bytes = Vec::new();
            file.rewind()?;
            file.read_to_end(&mut bytes)?;
            Ok(String::from_utf8_lossy(&bytes).into_owned())
        };
        let output = text(output)?;
        if status.success() {
            return Ok(output);
        }
        let said = format!("{output} {}", text(errors)?);
        let words: Vec<_> = said.split_whitespace().collect();
        let last = words.rchunks(QUOTED_WORDS).next().unwrap_or_default();
        bail!("{}", format!("{} ({status})", last.join(" ")).trim_start())
    }

    fn wait(&self, mut child: Child, command: &Command) -> Result<ExitStatus> {
        let pid = Pid::from_child(&child);
        let (sender, ended) = mpsc::channel();
        std::thread::Builder::new().spawn(move || sender.send(child.wait()))?;
        if let Ok(status) = ended.recv_timeout(self.timeout.get()) {
            return Ok(status?);
        }
        let _ = kill_process(pid, Signal::KILL);
        if ended.recv_timeout(TIME_TO_DIE).is_err() {
            // It holds LNet's locks or the module, so no other command could do any good.
            let stuck = format!("{command} is stuck in the kernel");
            self.log.write(&stuck);
            (self.on_stuck)(&stuck);
            let _ = ended.recv();
        }
        bail!(
            "no end after {}",
            humantime::format_duration(self.timeout.get())
        )
    }
}
