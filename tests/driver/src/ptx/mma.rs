//! The tensor cores' product `mma.m16n8k16`, and `ldmatrix`, which loads its operands.
//!
//! Both work on 8×8 tiles of 16-bit numbers. One register holds a tile: lane `4r + p` has the
//! elements `2p` and `2p + 1` of row `r`, so the lanes in order hold the tile row by row.
//!
//! The sums here are rounded to nearest after each product. A tensor core adds several products at
//! once and truncates, so a GPU's last bits differ.

use super::{
    address::Address,
    decode::{Action, Decoder},
    float::Format,
    memory::{little_endian, take_space},
    opcode::{Opcode, Type},
    parse::Operand,
    races::Access,
    registers::{ALL_LANES, LANES, Register, Row, each_lane},
    vectorised,
};

/// A planted fault of the hardware, for tests of the checks that should notice one.
#[derive(Clone, Copy)]
pub enum WrongArithmetic {
    /// Each sum lacks the last of its 16 products.
    Sums,
    /// The last bits of a sum depend on its place in the tile.
    Invariance,
}

/// `D = A × B + C`, for `A` of 16×16, `B` of 16×8, and `C` and `D` of 16×8.
pub struct Fragments<'a> {
    /// The tiles at the top left, the bottom left, the top right and the bottom right.
    pub a: [&'a Row; 4],
    /// The upper and the lower tile, each transposed.
    pub b: [&'a Row; 2],
    /// Lane `4r + p` has the columns `2p` and `2p + 1` of row `r`, and then those of row `r + 8`.
    pub c: [&'a Row; 4],
}

pub fn decode(decoder: &mut Decoder, opcode: &mut Opcode, operands: &[Operand]) -> Option<Action> {
    (opcode.take("sync") && opcode.take("aligned")).then_some(())?;
    match (opcode.name, operands) {
        ("ldmatrix", [tiles, address]) if opcode.take("m8n8") => {
            opcode.take_one_of(&["x1", "x2", "x4"])?;
            let address = Address::decode(decoder, take_space(opcode), address)?;
            load_tiles(decoder.registers(tiles.items())?, address, opcode.take("trans"))
        }
        ("mma", [d, a, b, c])
            if opcode.take("m16n8k16") && opcode.take("row") && opcode.take("col") =>
        {
            let types = ["f32", "f16", "f16", "f32"].into_iter().filter_map(Type::named);
            types.eq(opcode.types.iter().copied()).then_some(())?;
            let [d, a, b, c] = [d, a, b, c].map(|fragment| decoder.registers(fragment.items()));
            product(
                d?.try_into().ok()?,
                a?.try_into().ok()?,
                b?.try_into().ok()?,
                c?.try_into().ok()?,
            )
        }
        _ => None,
    }
}

/// Lane `8t + r` gives the address of row `r` of tile `t`.
fn load_tiles(tiles: Vec<Register>, address: Address, transposes: bool) -> Option<Action> {
    let addressing = ALL_LANES >> (LANES - 8 * tiles.len());
    vectorised::action(
        #[inline(always)]
        move |warp, block, _| {
            let mut rows = [[0; 16]; LANES];
            address.read_all(warp, block, addressing, Access::ReadForWarp, &mut rows)?;
            for (rows, &tile) in rows.as_chunks::<8>().0.iter().zip(&tiles) {
                let element =
                    |row: usize, column: usize| little_endian(&rows[row][2 * column..][..2]) as u32;
                let pairs = if transposes {
                    each_lane(|lane| {
                        element(lane % 4 * 2, lane / 4) | element(lane % 4 * 2 + 1, lane / 4) << 16
                    })
                } else {
                    each_lane(|lane| little_endian(&rows[lane / 4][lane % 4 * 4..][..4]) as u32)
                };
                warp.registers.set_row(tile, ALL_LANES, &pairs);
            }
            Ok(())
        },
    )
}

fn product(
    d: [Register; 4],
    a: [Register; 4],
    b: [Register; 2],
    c: [Register; 4],
) -> Option<Action> {
    let multiply = vectorised::multiply().unwrap_or(multiply);
    vectorised::action(
        #[inline(always)]
        move |warp, block, _| {
            let row = |register| warp.registers.row(register);
            let fragments = Fragments { a: a.map(row), b: b.map(row), c: c.map(row) };
            let sums = match block.wrong_arithmetic {
                None => multiply(&fragments),
                Some(wrong) => wrong.multiply(fragments, multiply),
            };
            for (&register, sums) in d.iter().zip(&sums) {
                warp.registers.set_row(register, ALL_LANES, sums);
            }
            Ok(())
        },
    )
}

pub type Multiply = fn(&Fragments) -> [Row; 4];

pub fn multiply(fragments: &Fragments) -> [Row; 4] {
    let widen = |tile: &Row| -> [f32; 64] {
        std::array::from_fn(|index| {
            Format::HALF.value((tile[index / 2] >> (index % 2 * 16)).into()) as f32
        })
    };
    let a = fragments.a.map(widen);
    let b = fragments.b.map(widen);
    std::array::from_fn(|part| {
        each_lane(|lane| {
            let row = lane / 4;
            let column = lane % 4 * 2 + part % 2;
            let mut sum = f32::from_bits(fragments.c[part][lane]);
            for k in 0..16 {
                // The product of two halves is exact.
                sum += a[k / 8 * 2 + part / 2][8 * row + k % 8] * b[k / 8][8 * column + k % 8];
            }
            vectorised::float_bits(sum)
        })
    })
}

impl WrongArithmetic {
    fn multiply(self, fragments: Fragments, multiply: Multiply) -> [Row; 4] {
        match self {
            Self::Sums => {
                let [upper, lower] = fragments.b;
                let cut = each_lane(
                    |lane| if lane % 4 == 3 { lower[lane] & 0xFFFF } else { lower[lane] },
                );
                multiply(&Fragments { b: [upper, &cut], ..fragments })
            }
            Self::Invariance => {
                let sums = multiply(&fragments);
                std::array::from_fn(|part| {
                    each_lane(|lane| {
                        let row_and_column = lane / 4 + part / 2 * 8 + lane % 4 * 2 + part % 2;
                        let factor = 1.0 + row_and_column as f32 * f32::EPSILON;
                        vectorised::float_bits(f32::from_bits(sums[part][lane]) * factor)
                    })
                })
            }
        }
    }
}
