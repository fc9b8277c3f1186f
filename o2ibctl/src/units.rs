// SPDX-License-Identifier: GPL-2.0

//! Times, sizes and keywords, as every option of `o2ibctl` takes them.

use clap::builder::{EnumValueParser, PossibleValue, TypedValueParser};
use clap::{Arg, Command, ValueEnum};
use std::ffi::OsStr;
use std::marker::PhantomData;
use std::time::Duration;

/// A number of seconds, or a time with a unit, in either case.
pub fn duration(text: &str) -> Result<Duration, &'static str> {
    // The Greek letter looks like the micro sign, and some keyboards have only that.
    let text = text.trim().to_lowercase().replace('\u{3bc}', "u");
    let parsed = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text).ok(),
    };
    parsed.ok_or("expected a time such as 500us, 5ms, 1.5s or 2m; a bare number is seconds")
}

/// A number of bytes, or a size with a unit. As in Lustre's tools, a K is 1024 however it is spelt.
pub fn size(text: &str) -> Result<u64, &'static str> {
    let binary = parse_size::Config::new().with_binary();
    (binary.parse_size(text.trim()))
        .map_err(|_| "expected a size such as 4K, 1.5M or 1GiB; a bare number is bytes")
}

/// A number that is not negative.
pub fn number(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().parse().ok();
    (number.filter(|it: &f64| it.is_finite() && *it >= 0.0)).ok_or("expected a number, such as 10")
}

/// The variant that `text` names, in either case, and with hyphens or underscores.
pub fn keyword<E: ValueEnum>(text: &str) -> Option<E> {
    let plain = |name: &str| name.trim().to_lowercase().replace('-', "_");
    let is_named = |variant: &&E| {
        (variant.to_possible_value()).is_some_and(|it| plain(it.get_name()) == plain(text))
    };
    E::value_variants().iter().find(is_named).cloned()
}

/// `keyword` as a parser for clap, which still lists and completes the possible values.
#[derive(Clone)]
pub struct Keyword<E>(PhantomData<E>);

impl<E> Default for Keyword<E> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<E: ValueEnum + Send + Sync + 'static> TypedValueParser for Keyword<E> {
    type Value = E;

    fn parse_ref(&self, cli: &Command, arg: Option<&Arg>, text: &OsStr) -> Result<E, clap::Error> {
        match text.to_str().and_then(keyword) {
            Some(variant) => Ok(variant),
            None => EnumValueParser::new().parse_ref(cli, arg, text),
        }
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        let variants = E::value_variants().iter();
        Some(Box::new(variants.filter_map(E::to_possible_value)))
    }
}
