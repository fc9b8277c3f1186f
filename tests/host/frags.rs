// SPDX-License-Identifier: GPL-2.0

//! Fragment arithmetic, with pages of 4 KiB and of 64 KiB.

use crate::support::seeded;
use ko2iblnd::base::frags::{clip, join, pages_spanned, split, split_limits, Edges, Frag, Part};
use proptest::collection::vec;
use proptest::prelude::*;
use std::iter::{once, repeat};

const MIB: u32 = 1 << 20;
/// A page size, and the pages that an unaligned MiB touches.
const PAGES: [(u32, usize); 2] = [(4 << 10, 257), (64 << 10, 17)];

/// The parts, and whether the segments were long enough.
fn clipped(lengths: impl Iterator<Item = u32>, offset: u32, len: u32) -> (Vec<Part<usize>>, bool) {
    let mut parts = Vec::new();
    let result = clip(lengths.enumerate(), offset, len, |part| {
        parts.push(part);
        Some(())
    });
    (parts, result.is_some())
}

fn unaligned_mib(page: u32) -> Vec<Part<usize>> {
    clipped(repeat(page), 3 * page + 1, MIB).0
}

/// Each range is an offset and a length.
fn has_gaps(ranges: &[(u32, u32)], page: u32) -> bool {
    let mut edges = Edges::default();
    ranges
        .iter()
        .for_each(|&(offset, len)| edges.add(offset, len));
    edges.has_gaps(page)
}

/// One gather entry, and the remote address if it starts a write.
struct Piece {
    source: Frag,
    starts: Option<u64>,
}

fn pieces(
    source: impl Iterator<Item = Frag> + Clone,
    sink: impl Iterator<Item = Frag>,
    width: usize,
) -> Vec<Piece> {
    let (mut entries, mut starts) = ([None; 600], Vec::new());
    let total = split(source, sink, width, (&mut entries, Some), |addr, count| {
        starts.extend(once(Some(addr)).chain(repeat(None)).take(count));
        Some(())
    });
    let entries = entries.into_iter().flatten();
    assert_eq!(entries.clone().count(), starts.len());
    assert_eq!(total, entries.clone().map(|it| u64::from(it.len)).sum());
    entries
        .zip(starts)
        .map(|(source, starts)| Piece { source, starts })
        .collect()
}

fn frags(ranges: &[(u64, u32)]) -> impl Iterator<Item = Frag> + Clone + '_ {
    ranges.iter().map(|&(addr, len)| Frag { addr, len })
}

#[test]
fn an_unaligned_mib_touches_one_more_page() {
    for (page, count) in PAGES {
        let parts = unaligned_mib(page);
        assert_eq!(parts.len(), count);
        assert_eq!(
            parts[0],
            Part {
                segment: 3,
                skip: 1,
                len: page - 1
            }
        );
        assert_eq!(
            parts[count - 1],
            Part {
                segment: count + 2,
                skip: 0,
                len: 1
            }
        );
        assert_eq!(pages_spanned(MIB, page) as usize, count);
    }
}

#[test]
fn clipping_stops_at_the_part_that_is_refused() {
    for refused in 0..3 {
        let mut last = None;
        let result = clip(repeat(4).enumerate(), 1, 10, |part| {
            last = Some(part.segment);
            (part.segment != refused).then_some(())
        });
        assert_eq!((result, last), (None, Some(refused)));
    }
}

#[test]
fn a_region_has_room_for_the_worst_alignment() {
    for (page, _) in PAGES {
        let spans = [1, 2, page, page + 1, page + 2].map(|len| pages_spanned(len, page));
        assert_eq!(spans, [1, 2, 2, 2, 3]);
    }
}

#[test]
fn only_outer_edges_may_be_off_a_page_boundary() {
    for (page, _) in PAGES {
        let is_one_range = |ranges: &[(u32, u32)]| !has_gaps(ranges, page);
        assert!(is_one_range(&[]) && is_one_range(&[(7, 9)]));
        assert!(is_one_range(&[
            (7, page - 7),
            (9 * page, page),
            (4 * page, 1)
        ]));
        assert!(!is_one_range(&[(0, page - 1), (page, 1)]));
        assert!(!is_one_range(&[(0, page), (page + 1, 1)]));
        assert_eq!(is_one_range(&[(0, 4096), (page, 1)]), page == 4096);
    }
}

#[test]
fn a_gap_is_found_at_any_inner_edge() {
    let mut rng = fastrand::Rng::with_seed(0);
    for (page, _) in PAGES {
        let mut found = 0;
        for _ in 0..2000 {
            let mut stray = || {
                if rng.u8(..8) == 0 {
                    rng.u32(1..page / 2)
                } else {
                    0
                }
            };
            let ranges = [(); 5]
                .map(|()| (stray(), stray()))
                .map(|(head, tail)| (head, page - head - tail));
            let expected = ranges
                .windows(2)
                .any(|pair| pair[0].0 + pair[0].1 != page || pair[1].0 != 0);
            assert_eq!(has_gaps(&ranges, page), expected, "{ranges:?}");
            found += u32::from(expected);
        }
        assert!((200..1800).contains(&found));
    }
}

#[test]
fn contiguous_pages_share_an_entry_until_the_sink_divides_them() {
    let source = [(4096, 4096), (8192, 4096), (12288, 100), (0, 4096)];
    let cut = |sink| -> Vec<_> {
        let pieces = pieces(frags(&source), frags(sink), 4).into_iter();
        pieces
            .map(|it| (it.source.addr, it.source.len, it.starts))
            .collect()
    };
    assert_eq!(cut(&[(7, MIB)]), [(4096, 8292, Some(7)), (0, 4096, None)]);
    assert_eq!(
        cut(&[(7, 5000), (90_000, MIB)]),
        [
            (4096, 5000, Some(7)),
            (9096, 3292, Some(90_000)),
            (0, 4096, None)
        ]
    );
}

#[test]
fn a_split_counts_only_the_bytes_for_which_it_has_a_sink_entries_and_writes() {
    let source = [(0, 10), (100, 10), (200, 10)];
    for (sink, entries, mut writes, bytes) in [
        (30, 3, 2u32, 30),
        (29, 3, 2, 29),
        (30, 1, 2, 10),
        (30, 0, 2, 0),
        (30, 3, 1, 20),
    ] {
        let mut entries = vec![None; entries];
        let write = |_, _| writes.checked_sub(1).map(|left| writes = left);
        let total = split(
            frags(&source),
            frags(&[(0, sink)]),
            2,
            (&mut entries, Some),
            write,
        );
        assert_eq!(total, bytes);
    }
}

#[test]
fn an_entry_never_wraps() {
    let source = [(u64::MAX, 1), (0, 1)];
    let pieces = pieces(frags(&source), frags(&[(0, 2)]), 2);
    assert!(pieces.iter().map(|it| it.source).eq(frags(&source)));
}

#[test]
fn a_mib_takes_one_write_per_16_pages_or_per_sink_fragment() {
    for ((page, _), writes) in PAGES.into_iter().zip([17, 2]) {
        let source = unaligned_mib(page);
        let count = |sink: &[Frag]| {
            let pieces = pieces(
                source.iter().map(|it| Frag {
                    addr: 0,
                    len: it.len,
                }),
                sink.iter().copied(),
                16,
            );
            pieces.iter().filter(|piece| piece.starts.is_some()).count()
        };
        assert_eq!(count(&[Frag { addr: 5, len: MIB }]), writes);
        // A peer with small pages, and no way to register them as one.
        let lengths = once(100).chain([4096; 255]).chain(once(3996));
        let sink: Vec<_> = lengths.map(|len| Frag { addr: 0, len }).collect();
        assert_eq!(count(&sink), 257);
    }
}

/// Every byte of segments of these lengths, as a segment's number and an offset in it.
fn bytes_of(lengths: &[u32]) -> impl Iterator<Item = (usize, u32)> + '_ {
    let segments = lengths.iter().enumerate();
    segments.flat_map(|(index, len)| (0..*len).map(move |at| (index, at)))
}

fn bytes_in(part: Part<usize>) -> impl Iterator<Item = (usize, u32)> {
    (part.skip..part.skip + part.len).map(move |at| (part.segment, at))
}

#[test]
fn joining_never_wraps() {
    for ranges in [
        [(u64::MAX, 1), (0, 1)],
        [(0, u32::MAX), (u32::MAX.into(), 1)],
    ] {
        let ranges = ranges.map(|(addr, len)| Frag { addr, len });
        assert!(join(ranges.into_iter()).eq(ranges));
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn joining_keeps_the_bytes_and_leaves_no_neighbours(ranges in vec((0..6u64, 1..4u32), 0..12)) {
        let ranges = ranges.iter().map(|&(addr, len)| Frag { addr, len });
        let addresses = |range: Frag| range.addr..range.addr + u64::from(range.len);
        let runs: Vec<_> = join(ranges.clone()).collect();
        prop_assert!(runs.iter().copied().flat_map(addresses).eq(ranges.flat_map(addresses)));
        prop_assert!(runs.windows(2).all(|pair| addresses(pair[0]).end != pair[1].addr));
    }

    #[test]
    fn clipping_selects_exactly_the_range(
        lengths in vec(0..9u32, 0..12),
        offset in 0..60u32,
        len in prop_oneof![0..60u32, Just(u32::MAX)],
    ) {
        let (parts, whole) = clipped(lengths.iter().copied(), offset, len);
        prop_assert_eq!(whole, parts.iter().map(|part| part.len).sum::<u32>() == len);
        prop_assert!(parts.iter().all(|part| part.len > 0));
        let expected = bytes_of(&lengths).skip(offset as usize).take(len as usize);
        prop_assert!(parts.into_iter().flat_map(bytes_in).eq(expected));
    }

    #[test]
    fn writes_put_each_byte_in_its_place_and_are_as_few_as_can_be(
        source in vec((0..12u64, 1..9u32), 0..20),
        sink in vec((0..1000u64, 0..30u32), 0..6),
        width in 1..5usize,
    ) {
        let (mut moved, mut addr, mut entries) = (Vec::new(), None, width);
        let addresses = |range: Frag| range.addr..range.addr + u64::from(range.len);
        let pieces = pieces(frags(&source), frags(&sink), width);
        let (most_entries, most_writes) = split_limits(source.len(), sink.len(), width);
        prop_assert!(pieces.len() <= most_entries);
        prop_assert!(pieces.iter().filter(|it| it.starts.is_some()).count() <= most_writes);
        for piece in pieces {
            let mut edges = sink.iter().scan(0, |sum, frag| {
                *sum += frag.1 as usize;
                Some(*sum)
            });
            let at_edge = edges.any(|edge| edge == moved.len());
            let continues = moved.last().is_some_and(|&(from, _)| from + 1 == piece.source.addr);
            prop_assert!(at_edge || !continues, "contiguous bytes do not share an entry");
            if piece.starts.is_some() {
                prop_assert!(entries == width || at_edge);
                (addr, entries) = (piece.starts, 0);
            }
            entries += 1;
            prop_assert!(entries <= width && piece.source.len > 0);
            moved.extend(addresses(piece.source).zip(addr.unwrap()..));
            addr = addr.map(|addr| addr + u64::from(piece.source.len));
        }
        let places = sink.iter().flat_map(|&(addr, len)| addr..addr + u64::from(len));
        let expected: Vec<_> = frags(&source).flat_map(addresses).zip(places).collect();
        prop_assert_eq!(moved, expected);
    }
}
