// SPDX-License-Identifier: GPL-2.0

//! Fragment arithmetic: which bytes of which pages go where.

/// The rkey of a peer's registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteKey(pub u32);

/// One address range of a buffer. The address is meaningful only to the node that owns the buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frag {
    pub addr: u64,
    pub len: u32,
}

/// `len` bytes starting `skip` bytes into `segment`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part<T> {
    pub segment: T,
    pub skip: u32,
    pub len: u32,
}

/// Finds the bytes `offset..offset + len` in consecutive `segments`, each given with its length,
/// and yields the non-empty part of each.
pub fn clip<T>(
    mut segments: impl Iterator<Item = (T, u32)>,
    mut offset: u32,
    len: u32,
) -> impl Iterator<Item = Part<T>> {
    let mut left = len;
    core::iter::from_fn(move || {
        while left > 0 {
            let (segment, length) = segments.next()?;
            if offset < length {
                let skip = core::mem::take(&mut offset);
                let len = length.wrapping_sub(skip).min(left);
                left = left.wrapping_sub(len);
                return Some(Part { segment, skip, len });
            }
            offset = offset.wrapping_sub(length);
        }
        None
    })
}

/// Whether `ranges` have gaps that keep them from being registered as one memory region. They do
/// unless all their inner edges lie on page boundaries. A range may be given by its address or by
/// its offset in its page.
pub fn has_gaps(mut ranges: impl Iterator<Item = Frag>, page_size: u64) -> bool {
    let end = |range: Frag| range.addr.wrapping_add(range.len.into());
    let Some(mut previous_end) = ranges.next().map(end) else {
        return false;
    };
    // A page size is a power of two, so one test serves for all the edges.
    let inner_edges = ranges.fold(0, |edges, range| {
        edges | range.addr | core::mem::replace(&mut previous_end, end(range))
    });
    inner_edges.checked_rem(page_size) != Some(0)
}

/// Merges consecutive ranges that are contiguous in memory. The bytes and their order stay the
/// same.
pub fn join(mut ranges: impl Iterator<Item = Frag>) -> impl Iterator<Item = Frag> {
    let mut first = ranges.next();
    core::iter::from_fn(move || {
        let mut run = first?;
        loop {
            first = ranges.next();
            let end = run.addr.checked_add(run.len.into());
            let adjacent = first.filter(|next| end == Some(next.addr));
            match adjacent.and_then(|next| run.len.checked_add(next.len)) {
                Some(len) => run.len = len,
                None => return Some(run),
            }
        }
    })
}

/// The number of pages that a memory region must hold to cover `len` bytes at any alignment.
pub fn pages_spanned(len: u32, page_size: u32) -> u32 {
    let slack = page_size.saturating_sub(1);
    let most = len.saturating_add(slack).saturating_add(slack);
    most.checked_div(page_size).unwrap_or_default()
}

/// One gather entry of an RDMA write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub source: Frag,
    /// The remote address, if this entry starts a new write.
    pub starts: Option<u64>,
}

/// Cuts the ranges of `source` into RDMA writes of at most `width` gather entries, which fill `sink`
/// in order. Stops when either the source or the sink runs out.
pub fn split(
    mut source: impl Iterator<Item = Frag>,
    mut sink: impl Iterator<Item = Frag>,
    width: usize,
) -> impl Iterator<Item = Piece> {
    let mut from = Frag { addr: 0, len: 0 };
    let mut to = from;
    let mut room = 0;
    core::iter::from_fn(move || {
        while from.len == 0 {
            from = source.next()?;
        }
        while to.len == 0 {
            to = sink.next()?;
            room = 0;
        }
        let len = from.len.min(to.len);
        let piece = Piece {
            source: Frag { len, ..from },
            starts: (room == 0).then_some(to.addr),
        };
        room = if room == 0 { width } else { room }.saturating_sub(1);
        for range in [&mut from, &mut to] {
            range.addr = range.addr.wrapping_add(len.into());
            range.len = range.len.wrapping_sub(len);
        }
        Some(piece)
    })
}

/// The most gather entries, and the most writes, that [`split`] makes of so many ranges.
pub fn split_limits(sources: usize, sinks: usize, width: usize) -> (usize, usize) {
    // Each entry ends a range of one side, and the last range of the other side is never passed.
    let entries = sources.saturating_add(sinks).saturating_sub(1);
    let full_writes = entries.checked_div(width).unwrap_or(entries);
    (entries, full_writes.saturating_add(sinks).min(entries))
}
