// SPDX-License-Identifier: GPL-2.0

//! Fragment arithmetic, with pages of 4 KiB and of 64 KiB.

use ko2iblnd::base::frags::{clip, has_gaps, join, pages_spanned, split, split_limits, Frag, Part};
use proptest::collection::vec;
use proptest::prelude::*;
use std::iter::{once, repeat};

const MIB: u32 = 1 << 20;
/// A page size, and the pages that an unaligned MiB touches.
const PAGES: [(u32, usize); 2] = [(4 << 10, 257), (64 << 10, 17)];

fn unaligned_mib(page: u32) -> Vec<Part<usize>> {
    clip(repeat(page).enumerate(), 3 * page + 1, MIB).collect()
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
fn a_region_has_room_for_the_worst_alignment() {
    for (page, _) in PAGES {
        let spans = [1, 2, page, page + 1, page + 2].map(|len| pages_spanned(len, page));
        assert_eq!(spans, [1, 2, 2, 2, 3]);
    }
}

#[test]
fn only_outer_edges_may_be_off_a_page_boundary() {
    for (page, _) in PAGES {
        let is_one_range = |ranges: &[(u32, u32)]| {
            let frag = |&(addr, len): &(u32, u32)| Frag {
                addr: addr.into(),
                len,
            };
            !has_gaps(ranges.iter().map(frag), page.into())
        };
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
fn a_mib_takes_one_write_per_16_pages_or_per_sink_fragment() {
    for ((page, _), writes) in PAGES.into_iter().zip([17, 2]) {
        let source = unaligned_mib(page);
        let count = |sink: &[Frag]| {
            let pieces = split(
                source.iter().map(|it| Frag {
                    addr: 0,
                    len: it.len,
                }),
                sink.iter().copied(),
                16,
            );
            pieces.filter(|piece| piece.starts.is_some()).count()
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
        let parts: Vec<_> = clip(lengths.iter().copied().enumerate(), offset, len).collect();
        prop_assert!(parts.iter().all(|part| part.len > 0));
        let expected = bytes_of(&lengths).skip(offset as usize).take(len as usize);
        prop_assert!(parts.into_iter().flat_map(bytes_in).eq(expected));
    }

    #[test]
    fn writes_put_each_byte_in_its_place_and_are_as_few_as_can_be(
        lengths in vec(0..9u32, 0..20),
        sink in vec((0..1000u64, 0..30u32), 0..6),
        width in 1..5usize,
    ) {
        let frags = sink.iter().map(|&(addr, len)| Frag { addr, len });
        let (mut moved, mut addr, mut entries) = (Vec::new(), None, width);
        let source = (0..).step_by(100).zip(&lengths).map(|(addr, &len)| Frag { addr, len });
        let addresses = |range: Frag| range.addr..range.addr + u64::from(range.len);
        let pieces: Vec<_> = split(source.clone(), frags, width).collect();
        let (most_entries, most_writes) = split_limits(lengths.len(), sink.len(), width);
        prop_assert!(pieces.len() <= most_entries);
        prop_assert!(pieces.iter().filter(|it| it.starts.is_some()).count() <= most_writes);
        for piece in pieces {
            if piece.starts.is_some() {
                let mut edges = sink.iter().scan(0, |sum, frag| {
                    *sum += frag.1 as usize;
                    Some(*sum)
                });
                prop_assert!(entries == width || edges.any(|edge| edge == moved.len()));
                (addr, entries) = (piece.starts, 0);
            }
            entries += 1;
            prop_assert!(entries <= width && piece.source.len > 0);
            moved.extend(addresses(piece.source).zip(addr.unwrap()..));
            addr = addr.map(|addr| addr + u64::from(piece.source.len));
        }
        let places = sink.iter().flat_map(|&(addr, len)| addr..addr + u64::from(len));
        prop_assert_eq!(moved, source.flat_map(addresses).zip(places).collect::<Vec<_>>());
    }
}
