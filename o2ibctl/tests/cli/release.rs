// SPDX-License-Identifier: GPL-2.0

//! A report that release 693f883 saved on its own module, in a guest with one healthy and one dead
//! peer. The fixture has the report's `files`, and the `answers` that the release gave from them.

use crate::site::{Site, DEBUGFS};
use serde::Deserialize;
use serde_json::Value;
use std::collections::BTreeMap;
use std::fs::File;
use std::time::{Duration, SystemTime};

#[derive(Deserialize)]
struct Saved {
    time: u64,
    files: BTreeMap<String, String>,
    answers: BTreeMap<String, Value>,
}

fn unpack() -> (Site, Saved) {
    // Only the wording for a file that is not in the report has changed.
    let fixture = include_str!("report-693f883.json").replace(
        "cannot read ./commands/modinfo-ko2iblnd: No such file or directory (os error 2)",
        "the report lacks commands/modinfo-ko2iblnd",
    );
    let saved: Saved = serde_json::from_str(&fixture).unwrap();
    let site = Site::empty();
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(saved.time);
    for (name, text) in &saved.files {
        site.put(name, text);
        File::open(site.path(name))
            .unwrap()
            .set_modified(time)
            .unwrap();
    }
    (site, saved)
}

/// Requires all of `old` in `new`, whose mappings may have further keys.
fn require_within(old: &Value, new: &Value, at: &str) {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            for (key, value) in old {
                let at = format!("{at}/{key}");
                require_within(value, new.get(key).expect(&at), &at);
            }
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            (old.iter().zip(new)).for_each(|(old, new)| require_within(old, new, at));
        }
        _ => assert_eq!(old, new, "{at}"),
    }
}

#[test]
fn every_answer_of_the_release_is_still_given() {
    let (site, saved) = unpack();
    for (line, answer) in &saved.answers {
        require_within(answer, &site.json(line), line);
        let ran = site.run(line);
        assert!(!ran.out.is_empty() && ran.err.is_empty(), "{}", ran.err);
    }
}

#[test]
fn counters_that_the_release_lacks_are_not_shown_as_zero() {
    let (site, _) = unpack();
    assert!(!site.run("why 10.0.0.2").out.contains("breaks"));
    assert!(site.json("status")["interfaces"][0]["breaks_resumed"].is_null());
}

#[test]
fn its_archive_opens_and_a_loss_of_its_dates_is_named() {
    let (site, saved) = unpack();
    let mut archive = tar::Builder::new(Vec::new());
    archive
        .append_dir_all("o2ibctl-report", site.path(""))
        .unwrap();
    std::fs::write(site.path("r.tar"), archive.into_inner().unwrap()).unwrap();
    let ran = site.run("why 10.0.0.9 --root r.tar");
    assert!(
        ran.out.contains(" 5s ago") && ran.err.is_empty(),
        "{}",
        ran.err
    );

    let history = format!("{DEBUGFS}/history");
    site.put(&history, &saved.files[&history]);
    let ran = site.run("why 10.0.0.9");
    assert!(ran.status == 0 && ran.err.contains("dates, which have changed"));
}
