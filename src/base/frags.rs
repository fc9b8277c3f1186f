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

/// `len` bytes starting `skip` bytes into the segment numbered `index`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    pub index: usize,
    pub skip: u32,
    pub len: u32,
}

/// Finds the bytes `offset..offset + len` in consecutive segments of the given `lengths`, and
/// yields the non-empty part of each segment.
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

/// Whether `ranges` have gaps that keep them from being registered as one memory region. They do
/// unless all their inner edges lie on page boundaries. A range may be given by its address or by
/// its offset in its page.
pub fn has_gaps(ranges: impl Iterator<Item = Frag>, page_size: u64) -> bool {
    let aligned = |at: u64| at.checked_rem(page_size) == Some(0);
    let mut end = None;
    !ranges.into_iter().all(|range| {
        let previous = end.replace(range.addr.wrapping_add(range.len.into()));
        previous.map_or(true, |end| aligned(end) && aligned(range.addr))
    })
}

/// Merges consecutive ranges that are contiguous in memory. The bytes and their order stay the
/// same.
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

/// The number of pages that a memory region must hold to cover `len` bytes at any alignment.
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

/// Cuts source segments of the given `lengths` into RDMA writes of at most `width` gather entries,
/// which fill `sink` in order. Stops when either the source or the sink runs out.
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
