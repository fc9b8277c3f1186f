// SPDX-License-Identifier: GPL-2.0

//! One entry of a file, written as a YAML mapping or as a row of a table.

use crate::base::text::Quoted;
use crate::base::time::Duration;
use core::fmt::{Arguments, Display, Result, Write};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Mapping,
    /// The keys of a row.
    Heading,
    Row,
}

pub(super) struct Record<'a> {
    out: &'a mut dyn Write,
    form: Form,
    begun: bool,
}

impl Record<'_> {
    /// A mapping leaves out a field without a value, and a row leaves its cell empty.
    fn put(&mut self, key: &str, value: Option<&dyn Display>) -> Result {
        if self.form == Form::Mapping && value.is_none() {
            return Ok(());
        }
        let begun = core::mem::replace(&mut self.begun, true);
        if begun && self.form != Form::Mapping {
            self.out.write_str("\t")?;
        }
        match (self.form, value) {
            (Form::Mapping, Some(value)) => {
                let mark = if begun { ' ' } else { '-' };
                writeln!(self.out, "  {mark} {key}: {value}")
            }
            (Form::Heading, _) => self.out.write_str(key),
            (_, Some(value)) => write!(self.out, "{value}"),
            (_, None) => Ok(()),
        }
    }

    pub(super) fn maybe(&mut self, key: &str, value: Option<impl Display>) -> Result {
        self.put(key, value.as_ref().map(|value| value as &dyn Display))
    }

    pub(super) fn field(&mut self, key: &str, value: impl Display) -> Result {
        self.put(key, Some(&value))
    }

    pub(super) fn text(&mut self, key: &str, value: impl Display) -> Result {
        self.field(key, Quoted(value))
    }

    /// A time, to the microsecond.
    pub(super) fn micros(&mut self, key: &str, value: Option<Duration>) -> Result {
        match value {
            Some(time) => self.field(key, format_args!("{time:#}")),
            None => self.put(key, None),
        }
    }

    pub(super) fn fields<V: Display>(
        &mut self,
        fields: impl IntoIterator<Item = (&'static str, V)>,
    ) -> Result {
        fields
            .into_iter()
            .try_for_each(|(key, value)| self.field(key, value))
    }

    /// Starts a mapping or a list, whose lines go to [`Record::inner`]. Not for a table.
    pub(super) fn nest(&mut self, key: &str) -> Result {
        writeln!(self.out, "    {key}:")
    }

    pub(super) fn inner(&mut self, line: Arguments<'_>) -> Result {
        writeln!(self.out, "      {line}")
    }
}

/// A YAML list under one key.
pub(super) fn list<T>(
    out: &mut dyn Write,
    name: &str,
    items: impl Iterator<Item = T>,
    show: impl Fn(&mut Record<'_>, T) -> Result,
) -> Result {
    let mut items = items.peekable();
    let empty = if items.peek().is_some() { "" } else { " []" };
    writeln!(out, "{name}:{empty}")?;
    let (form, begun) = (Form::Mapping, false);
    // With `try_for_each`, the types of nested iterators make a symbol too long for the kernel.
    for item in items {
        show(&mut Record { out, form, begun }, item)?;
    }
    Ok(())
}

/// Lines of values between tabs, under a line of keys. `show` always gives the same keys.
pub(super) fn table<T>(
    out: &mut dyn Write,
    items: impl Iterator<Item = T>,
    show: impl Fn(&mut Record<'_>, &T) -> Result,
) -> Result {
    let mut line = |form, item: &T| {
        let begun = false;
        show(&mut Record { out, form, begun }, item)?;
        out.write_str("\n")
    };
    for (index, item) in items.enumerate() {
        if index == 0 {
            line(Form::Heading, &item)?;
        }
        line(Form::Row, &item)?;
    }
    Ok(())
}
