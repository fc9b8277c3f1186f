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
/// and passes the non-empty part of each to `emit`. Returns `None` if `emit` does, or if the
/// segments are too short.
#[inline(always)]
pub fn clip<T>(
    mut segments: impl Iterator<Item = (T, u32)>,
    offset: u32,
    len: u32,
    mut emit: impl FnMut(Part<T>) -> Option<()>,
) -> Option<()> {
    let (mut skip, mut left) = (offset, len);
    if left == 0 {
        return Some(());
    }
    let (segment, length) = loop {
        let (segment, length) = segments.next()?;
        match skip.checked_sub(length) {
            Some(rest) => skip = rest,
            None => break (segment, length),
        }
    };
    let len = length.wrapping_sub(skip).min(left);
    emit(Part { segment, skip, len })?;
    left = left.wrapping_sub(len);
    if left == 0 {
        return Some(());
    }
    for (segment, len) in segments {
        if len >= left {
            return emit(Part {
                segment,
                skip: 0,
                len: left,
            });
        }
        if len > 0 {
            emit(Part {
                segment,
                skip: 0,
                len,
            })?;
            left = left.wrapping_sub(len);
        }
    }
    None
}

/// Finds out whether consecutive ranges have gaps that keep them from being registered as one
/// memory region. They do unless all their inner edges lie on page boundaries.
#[derive(Default)]
pub struct Edges {
    /// The bits that are set in any inner edge. A page size is a power of two, so one test of them
    /// serves for all the edges.
    inner: u32,
    end: u32,
    /// All ones after the first range, whose start is no inner edge.
    mask: u32,
}

impl Edges {
    /// Adds the next range, which is given by its offset in its page and its length.
    #[inline(always)]
    pub fn add(&mut self, offset: u32, len: u32) {
        self.inner |= (offset & self.mask) | self.end;
        (self.end, self.mask) = (offset.wrapping_add(len), u32::MAX);
    }

    pub fn has_gaps(&self, page_size: u32) -> bool {
        self.inner.checked_rem(page_size) != Some(0)
    }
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

/// The part of a source that has yet to be given to an RDMA write. Its ranges are not empty.
struct Unsent<I> {
    first: Frag,
    later: I,
}

impl<I: Iterator<Item = Frag> + Clone> Unsent<I> {
    fn new(mut later: I) -> Self {
        let first = later.next().unwrap_or(Frag { addr: 0, len: 0 });
        Self { first, later }
    }

    /// Takes up to `room` bytes into `entries`, one for each contiguous run. Returns the number of
    /// entries, and of bytes, unless there are none.
    #[inline(never)]
    fn gather<E>(
        &mut self,
        room: u32,
        entries: &mut [E],
        entry: impl Fn(Frag) -> E,
    ) -> Option<(usize, u32)> {
        let (mut next, mut later) = (
            Some(self.first).filter(|it| it.len > 0)?,
            self.later.clone(),
        );
        let (most, mut places) = (entries.len(), entries.iter_mut());
        let (mut place, mut addr, mut left) = (places.next()?, next.addr, room);
        let run = |addr: u64, end: u64| {
            entry(Frag {
                addr,
                len: end.wrapping_sub(addr) as u32,
            })
        };
        loop {
            if next.len > left {
                next.addr = next.addr.wrapping_add(left.into());
                (*place, next.len, left) = (run(addr, next.addr), next.len.wrapping_sub(left), 0);
                break;
            }
            let end = next.addr.wrapping_add(next.len.into());
            left = left.wrapping_sub(next.len);
            let Some(range) = later.next() else {
                (*place, next.len) = (run(addr, end), 0);
                break;
            };
            next = range;
            if left == 0 {
                *place = run(addr, end);
                break;
            }
            if next.addr != end || end == 0 {
                (*place, addr) = (run(addr, end), next.addr);
                let Some(another) = places.next() else { break };
                place = another;
            }
        }
        (self.first, self.later) = (next, later);
        Some((most.wrapping_sub(places.len()), room.wrapping_sub(left)))
    }
}

/// Cuts `source`, whose ranges are not empty, into RDMA writes of at most `width` gather entries,
/// which fill `sink` in order. Ranges that are contiguous share an entry.
///
/// The entries are made by `entry`, and fill `entries` from its start. `write` is given each
/// write's remote address and its number of entries. Stops when the source, the sink or `entries`
/// runs out, or when `write` returns `None`. Returns the bytes in the writes that it accepted.
#[inline(always)]
pub fn split<E>(
    source: impl Iterator<Item = Frag> + Clone,
    sink: impl Iterator<Item = Frag>,
    width: usize,
    (mut entries, entry): (&mut [E], impl Fn(Frag) -> E + Copy),
    mut write: impl FnMut(u64, usize) -> Option<()>,
) -> u64 {
    let (mut source, mut total) = (Unsent::new(source), 0u64);
    for mut to in sink {
        while to.len > 0 {
            let room = width.min(entries.len());
            let gathered =
                source.gather(to.len, entries.get_mut(..room).unwrap_or_default(), entry);
            let Some((count, len)) = gathered.filter(|(count, _)| write(to.addr, *count).is_some())
            else {
                return total;
            };
            entries = entries.get_mut(count..).unwrap_or_default();
            (to.addr, to.len) = (to.addr.wrapping_add(len.into()), to.len.wrapping_sub(len));
            total = total.wrapping_add(len.into());
        }
    }
    total
}

/// The most gather entries, and the most writes, that [`split`] makes of so many ranges.
pub fn split_limits(sources: usize, sinks: usize, width: usize) -> (usize, usize) {
    // Each entry ends a range of one side, and the last range of the other side is never passed.
    let entries = sources.saturating_add(sinks).saturating_sub(1);
    let full_writes = entries.checked_div(width).unwrap_or(entries);
    (entries, full_writes.saturating_add(sinks).min(entries))
}
