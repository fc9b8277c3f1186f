// SPDX-License-Identifier: GPL-2.0

//! Selecting the peers that the user has named, for `peers` and `why`.

use crate::output::Output;
use anyhow::{bail, Result};
use o2ibctl::names::{Names, Selector};
use o2ibctl::pattern::Pattern;

/// Fails if no pattern matches any of `nids`. If only some do not, it warns of those.
pub fn known<'p>(
    names: &mut Names<'_>,
    patterns: &'p [Pattern],
    nids: &[&str],
    out: &Output,
) -> Result<Vec<Selector<'p>>> {
    let selectors = patterns.iter().map(|it| names.selector(it, nids));
    let selectors = selectors.collect::<Result<Vec<_>>>()?;
    let unknown = selectors.iter().filter_map(|it| names.unknown(it, nids));
    match &unknown.collect::<Vec<_>>()[..] {
        [only] if selectors.len() == 1 => bail!("{only}"),
        [first, others @ ..] if others.len() + 1 == selectors.len() => {
            bail!("{first}, nor of the others")
        }
        some => some.iter().for_each(|it| out.warn(it)),
    }
    Ok(selectors)
}
