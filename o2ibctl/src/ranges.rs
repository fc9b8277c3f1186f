// SPDX-License-Identifier: GPL-2.0

//! Ranges in brackets, as Lustre and clush write them: `oss[01-04,07]` or `[2-254/2]`.

use anyhow::{bail, ensure, Context, Result};

/// How many words one pattern may stand for.
pub const MOST: usize = 65_536;

/// Splits `text` at each separator that is outside brackets, and drops the empty pieces.
pub fn split_outside(text: &str, is_separator: impl Fn(char) -> bool) -> Vec<&str> {
    let mut is_inside = false;
    let pieces = text.split(|letter| {
        is_inside = (is_inside || letter == '[') && letter != ']';
        !is_inside && is_separator(letter)
    });
    pieces.filter(|piece| !piece.is_empty()).collect()
}

/// The numbers of what stands between two brackets. A leading zero sets their width.
fn numbers(list: &str) -> Result<Vec<String>> {
    let mut all = Vec::new();
    for item in list.split(',').map(str::trim) {
        let (range, step) = item.split_once('/').unwrap_or((item, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let [Ok(from), Ok(to), Ok(step @ 1..)] = [first, last, step].map(|it| it.trim().parse())
        else {
            bail!("[{item}] is not a range such as [2-5], [2,4] or [2-8/2]");
        };
        ensure!(from <= to, "the range [{item}] runs backwards");
        let width = first.trim().len().min(20);
        let numbers = (from..=to).step_by(step).take(MOST + 1);
        all.extend(numbers.map(|number: usize| format!("{number:0width$}")));
        ensure!(all.len() <= MOST, "it has more than {MOST} members");
    }
    Ok(all)
}

/// Every word that `pattern` stands for.
pub fn expand(pattern: &str) -> Result<Vec<String>> {
    let (mut words, mut rest) = (vec![String::new()], pattern);
    while let Some((before, after)) = rest.split_once('[') {
        let (list, after) = after.split_once(']').context("a bracket is not closed")?;
        let numbers = numbers(list)?;
        let count = words.len().saturating_mul(numbers.len());
        ensure!(count <= MOST, "it has more than {MOST} members");
        words = (words.iter())
            .flat_map(|word| numbers.iter().map(move |it| format!("{word}{before}{it}")))
            .collect();
        rest = after;
    }
    Ok(words.into_iter().map(|word| word + rest).collect())
}
