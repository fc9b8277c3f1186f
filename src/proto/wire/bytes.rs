// SPDX-License-Identifier: GPL-2.0

//! Bounds-checked packed integers in either byte order, and the checksum.

use super::{Frag, CHECKSUM_AT};

/// The byte order of a message's sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Little,
    Big,
}

impl Order {
    /// The order in which `bytes` begins with `magic`, if it does.
    pub(super) fn of(bytes: &[u8], magic: u32) -> Option<Self> {
        [Self::Little, Self::Big]
            .into_iter()
            .find(|order| Reader::new(bytes, *order).u32() == Some(magic))
    }

    /// Converts between this order and little endian.
    fn arrange<T>(self, value: T, swap: fn(T) -> T) -> T {
        match self {
            Self::Little => value,
            Self::Big => swap(value),
        }
    }
}

#[derive(Clone)]
pub(super) struct Reader<'a> {
    pub(super) rest: &'a [u8],
    pub(super) order: Order,
}

impl<'a> Reader<'a> {
    pub(super) fn new(rest: &'a [u8], order: Order) -> Self {
        Self { rest, order }
    }

    pub(super) fn slice(&mut self, len: usize) -> Option<&'a [u8]> {
        let taken = self.rest.get(..len)?;
        self.rest = self.rest.get(len..)?;
        Some(taken)
    }

    pub(super) fn array<const N: usize>(&mut self) -> Option<&'a [u8; N]> {
        self.slice(N)?.try_into().ok()
    }

    pub(super) fn u8(&mut self) -> Option<u8> {
        self.array().copied().map(u8::from_le_bytes)
    }

    #[inline(always)]
    pub(super) fn u16(&mut self) -> Option<u16> {
        let value = u16::from_le_bytes(*self.array()?);
        Some(self.order.arrange(value, u16::swap_bytes))
    }

    #[inline(always)]
    pub(super) fn u32(&mut self) -> Option<u32> {
        let value = u32::from_le_bytes(*self.array()?);
        Some(self.order.arrange(value, u32::swap_bytes))
    }

    #[inline(always)]
    pub(super) fn u64(&mut self) -> Option<u64> {
        let value = u64::from_le_bytes(*self.array()?);
        Some(self.order.arrange(value, u64::swap_bytes))
    }

    #[inline(always)]
    pub(super) fn frag(&mut self) -> Option<Frag> {
        let len = self.u32()?;
        Some(Frag {
            len,
            addr: self.u64()?,
        })
    }
}

pub(super) struct Writer<'a> {
    out: &'a mut [u8],
    pub(super) at: usize,
    order: Order,
}

impl<'a> Writer<'a> {
    pub(super) fn new(out: &'a mut [u8], at: usize, order: Order) -> Self {
        Self { out, at, order }
    }

    /// A writer that goes on from here, and leaves this one's position alone.
    pub(super) fn fork(&mut self) -> Writer<'_> {
        Writer::new(self.out, self.at, self.order)
    }

    #[inline(always)]
    pub(super) fn slice(&mut self, bytes: &[u8]) -> Option<()> {
        let end = self.at.checked_add(bytes.len())?;
        self.out.get_mut(self.at..end)?.copy_from_slice(bytes);
        self.at = end;
        Some(())
    }

    #[inline(always)]
    pub(super) fn u16(&mut self, value: u16) -> Option<()> {
        self.slice(&self.order.arrange(value, u16::swap_bytes).to_le_bytes())
    }

    #[inline(always)]
    pub(super) fn u32(&mut self, value: u32) -> Option<()> {
        self.slice(&self.order.arrange(value, u32::swap_bytes).to_le_bytes())
    }

    #[inline(always)]
    pub(super) fn u64(&mut self, value: u64) -> Option<()> {
        self.slice(&self.order.arrange(value, u64::swap_bytes).to_le_bytes())
    }
}

/// How a peer's compiler widens a byte: x86 kernels before 6.2 extend its sign.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signedness {
    Unsigned,
    Signed,
}

/// The checksum of a whole message, with its checksum field read as zero. The result is never zero.
pub fn checksum(bytes: impl IntoIterator<Item = u8>, signedness: Signedness) -> u32 {
    let field = CHECKSUM_AT..CHECKSUM_AT + 4;
    let bytes = bytes.into_iter().enumerate();
    let sum = bytes.fold(0u32, |sum, (at, byte)| {
        sum.rotate_left(1).wrapping_add(match signedness {
            _ if field.contains(&at) => 0,
            Signedness::Unsigned => u32::from(byte),
            Signedness::Signed => byte as i8 as u32,
        })
    });
    sum.max(1)
}

/// The checksum of `first` and of `spill` bytes from `more`.
#[cold]
pub(super) fn sum_of<'a, 'b>(
    first: impl IntoIterator<Item = &'b u8>,
    more: impl Iterator<Item = &'a [u8]>,
    spill: u32,
    signedness: Signedness,
) -> u32 {
    let more = more.flatten().take(spill as usize);
    checksum(first.into_iter().copied().chain(more.copied()), signedness)
}
