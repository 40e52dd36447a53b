//! The registers of a warp. Each is a row with one 32-bit word for each lane.

use super::vectorised::sign_bits;

pub const LANES: usize = 32;

/// A set of lanes, with lane 0 as the lowest bit.
pub type Mask = u32;
pub const ALL_LANES: Mask = Mask::MAX;

pub type Row = [u32; LANES];

/// A register, a special register or a constant. One of 64 bits has its high words in the next row.
#[derive(Clone, Copy, Default)]
pub struct Register {
    pub row: u32,
    pub is_wide: bool,
}

#[derive(Default)]
pub struct Registers(Vec<AlignedRow>);

#[derive(Clone, Copy)]
#[repr(align(64))]
struct AlignedRow(Row);

/// Looking a lane's bit up lets the compiler use vectors on processors that cannot shift each
/// element by its own count.
const LANE_BITS: Row = {
    let mut bits = [0; LANES];
    let mut lane = 0;
    while lane < LANES {
        bits[lane] = 1 << lane;
        lane += 1;
    }
    bits
};

impl Registers {
    pub fn reset(&mut self, rows: usize) {
        self.0.clear();
        self.0.resize(rows, AlignedRow([u32::MAX; LANES]));
    }

    /// Returns the low 32 bits of each lane.
    #[inline(always)]
    pub fn row(&self, register: Register) -> &Row {
        &self.0[register.row as usize].0
    }

    /// Returns the low and the high 32 bits of each lane.
    #[inline(always)]
    pub fn words(&self, register: Register) -> [&Row; 2] {
        [self.row(register), if register.is_wide { self.row(register.high()) } else { &[0; LANES] }]
    }

    #[inline(always)]
    pub fn wide(&self, register: Register) -> [u64; LANES] {
        let [low, high] = self.words(register);
        each_lane(|lane| u64::from(low[lane]) | u64::from(high[lane]) << 32)
    }

    #[inline(always)]
    pub fn set_row(&mut self, register: Register, mask: Mask, values: &Row) {
        let row = &mut self.0[register.row as usize].0;
        if mask == ALL_LANES {
            *row = *values;
        } else {
            *row = each_lane(|lane| {
                let chosen = if mask & LANE_BITS[lane] != 0 { u32::MAX } else { 0 };
                values[lane] & chosen | row[lane] & !chosen
            });
        }
    }

    /// A register of 32 bits or fewer gets the low words.
    #[inline(always)]
    pub fn set_wide(&mut self, register: Register, mask: Mask, values: &[u64; LANES]) {
        self.set_row(register, mask, &each_lane(|lane| values[lane] as u32));
        if register.is_wide {
            self.set_row(register.high(), mask, &each_lane(|lane| (values[lane] >> 32) as u32));
        }
    }

    /// Returns the lanes in which a predicate is true.
    #[inline(always)]
    pub fn mask(&self, predicate: Register) -> Mask {
        sign_bits(self.row(predicate))
    }
}

impl Register {
    #[inline(always)]
    pub fn high(self) -> Self {
        Self { row: self.row + 1, is_wide: false }
    }
}

/// Is `array::from_fn` for a warp, but always inlined, so that the loop is compiled with the
/// caller's vector instructions.
#[inline(always)]
pub fn each_lane<T: Copy + Default>(mut value: impl FnMut(usize) -> T) -> [T; LANES] {
    let mut values = [T::default(); LANES];
    for (lane, slot) in values.iter_mut().enumerate() {
        *slot = value(lane);
    }
    values
}

#[inline(always)]
pub fn lanes_where(condition: impl Fn(usize) -> bool) -> Mask {
    sign_bits(&each_lane(|lane| if condition(lane) { u32::MAX } else { 0 }))
}

#[inline(always)]
pub fn contains(mask: Mask, lane: usize) -> bool {
    mask & LANE_BITS[lane] != 0
}

/// Iterates over the lanes of a mask.
#[inline(always)]
pub fn lanes(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize % LANES);
        mask &= mask.wrapping_sub(1);
        lane
    })
}
