// SPDX-License-Identifier: GPL-2.0

//! Which steps run, and what the report says of them.

use anyhow::{anyhow, bail, Result};
use o2ibctl::hardware::progress::{Progress, Skip};
use o2ibctl::hardware::report::{Report, ReportFile};
use o2ibctl::output::Output;
use serde_json::{json, Value};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::Arc;
use std::time::{Duration, Instant};

fn read(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// The report of a run with a time limit in seconds. `steps` can read it, and interrupt the run.
fn run(limit: u64, steps: impl FnOnce(&mut Progress, &Path, &AtomicBool)) -> Value {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let quiet = Output {
        json: true,
        ..Output::default()
    };
    let (file, flag) = (ReportFile::create(&path).unwrap(), Arc::default());
    let (now, limit) = (Instant::now(), Some(Duration::from_secs(limit)));
    let mut progress = Progress::new(
        Report::default(),
        file,
        &quiet,
        now,
        limit,
        Arc::clone(&flag),
    );
    steps(&mut progress, &path, &flag);
    progress.finish().1.unwrap();
    read(&path)
}

fn never() -> Result<()> {
    panic!("this step must not run");
}

#[test]
fn a_skipped_step_is_never_a_pass() {
    let passed = run(300, |it, _, _| it.noted_step("a", || Ok("seen".into())));
    assert_eq!(passed["verdict"], "passed");
    assert_eq!(passed["notes"], json!({"a": "seen"}));

    let skipped = run(300, |it, _, _| {
        it.step("a", || Ok(()));
        it.step(
            "b",
            || Err(anyhow!(Skip("no queue".into())).context("node")),
        );
    });
    assert_eq!(skipped["verdict"], "incomplete");
    assert_eq!(
        skipped["results"],
        json!({"a": "ok", "b": "skipped: no queue"})
    );
}

#[test]
fn a_failure_skips_only_what_depends_on_it() {
    let report = run(300, |it, _, _| {
        it.step("a", || bail!("ok"));
        it.prerequisite("start", || bail!("bad option"));
        it.step("b", never);
        it.clean_up("stop", || Ok(()));
        it.step("c", || Ok(()));
        it.clean_up("stop again", || bail!("in use"));
        it.step("d", never);
    });
    assert_eq!(report["verdict"], "failed");
    let results = json!({
        "a": "failed: ok",
        "start": "failed: bad option",
        "b": "skipped: \"start\" failed",
        "stop": "ok",
        "c": "ok",
        "stop again": "failed: in use",
        "d": "skipped: \"stop again\" failed",
    });
    assert_eq!(report["results"], results);
}

#[test]
fn without_time_or_after_a_signal_only_the_cleaning_up_runs() {
    for (limit, signal, reason) in [(10, false, "out of time"), (300, true, "interrupted")] {
        let report = run(limit, |it, _, interrupted| {
            interrupted.store(signal, Relaxed);
            it.step("a", never);
            it.clean_up("stop", || Ok(()));
        });
        assert!(report["results"]["a"].as_str().unwrap().contains(reason));
        assert_eq!(report["results"]["stop"], "ok");
        assert_eq!(report["verdict"], "incomplete");
    }
}

#[test]
fn the_file_names_the_step_under_way() {
    let name = "a step with a name that is longer than the rest of the report".repeat(20);
    let report = run(300, |it, path, _| {
        it.attempt(&name, || {
            let during = read(path);
            assert_eq!(during["verdict"], "unfinished");
            assert_eq!(during["running"], name);
            Ok(())
        })
        .unwrap();
    });
    assert_eq!(report.get("running"), None);
}
