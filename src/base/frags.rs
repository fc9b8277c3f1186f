// SPDX-License-Identifier: GPL-2.0

//! Fragment arithmetic: which bytes of which pages go where.

/// The key to a peer's registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteKey(pub u32);

/// One range of a sink. The address means something only to its owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frag {
    pub addr: u64,
    pub len: u32,
}

/// `len` bytes starting `skip` bytes into the segment numbered `index`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    pub index: usize,
    pub skip: u32,
    pub len: u32,
}

/// The non-empty parts that make up `len` bytes at `offset` in segments of these lengths.
pub fn clip(
    lengths: impl Iterator<Item = u32> + Clone,
    offset: u32,
    len: u32,
) -> impl Iterator<Item = Part> + Clone {
    lengths
        .enumerate()
        .scan((offset, len), |(offset, left), (index, length)| {
            let skip = length.min(*offset);
            let len = length.saturating_sub(skip).min(*left);
            let wanted = *left > 0;
            *offset = offset.saturating_sub(skip);
            *left = left.saturating_sub(len);
            wanted.then_some(Part { index, skip, len })
        })
        .filter(|part| part.len > 0)
}

/// Whether ranges, given by address or by offset in their page, cannot be registered as one: all
/// their inner edges must lie on page boundaries.
pub fn has_gaps(ranges: impl Iterator<Item = Frag>, page_size: u64) -> bool {
    let aligned = |at: u64| at.checked_rem(page_size) == Some(0);
    let mut end = None;
    !ranges.into_iter().all(|range| {
        let previous = end.replace(range.addr.wrapping_add(range.len.into()));
        previous.map_or(true, |end| aligned(end) && aligned(range.addr))
    })
}

/// The same bytes in the same order, with ranges that follow each other in memory made one.
pub fn join(ranges: impl Iterator<Item = Frag> + Clone) -> impl Iterator<Item = Frag> + Clone {
    let mut ranges = ranges.peekable();
    core::iter::from_fn(move || {
        let mut run = ranges.next()?;
        while let Some(next) = ranges.next_if(|next| {
            run.addr.checked_add(run.len.into()) == Some(next.addr)
                && run.len.checked_add(next.len).is_some()
        }) {
            run.len = run.len.saturating_add(next.len);
        }
        Some(run)
    })
}

/// The pages that a region must hold for `len` bytes at any alignment.
pub fn pages_spanned(len: u32, page_size: u32) -> u32 {
    let slack = page_size.saturating_sub(1);
    let most = len.saturating_add(slack).saturating_add(slack);
    most.checked_div(page_size).unwrap_or_default()
}

/// One gather entry of an RDMA write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub source: Part,
    /// The remote address, if this entry starts a new write.
    pub starts: Option<u64>,
}

/// Cuts source segments of these lengths into writes of at most `width` entries that fill `sink`
/// in order. It ends when either side does.
pub fn split(
    lengths: impl Iterator<Item = u32> + Clone,
    mut sink: impl Iterator<Item = Frag> + Clone,
    width: usize,
) -> impl Iterator<Item = Piece> + Clone {
    let mut source = lengths.enumerate();
    let mut from = Part {
        index: 0,
        skip: 0,
        len: 0,
    };
    let mut to = Frag { addr: 0, len: 0 };
    let mut room = 0;
    core::iter::from_fn(move || {
        while from.len == 0 {
            let (index, len) = source.next()?;
            from = Part {
                index,
                skip: 0,
                len,
            };
        }
        while to.len == 0 {
            to = sink.next()?;
            room = 0;
        }
        let len = from.len.min(to.len);
        let piece = Piece {
            source: Part { len, ..from },
            starts: (room == 0).then_some(to.addr),
        };
        room = if room == 0 { width } else { room }.saturating_sub(1);
        from.skip = from.skip.saturating_add(len);
        from.len = from.len.saturating_sub(len);
        to.addr = to.addr.wrapping_add(len.into());
        to.len = to.len.saturating_sub(len);
        Some(piece)
    })
}
