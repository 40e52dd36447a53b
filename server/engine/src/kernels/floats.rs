//! Products with F32, F16 and BF16 weights, in F32.
//!
//! A plane has both panels' weights for every eighth input. They are widened as they are loaded, and
//! each input is spread over all lanes, so a lane sums one output from first input to last.

use bytemuck::{Pod, cast_slice};
use half::{bf16, f16};

use super::{Ahead, Outputs, tiles, with_height};
use crate::{
    simd::{Grid, Isa, LANES, Simd, dispatch},
    weights::{FLOAT_PLANES, Format, Strip},
};

pub fn multiply(
    isa: Isa,
    strip: Strip<'_>,
    input: &[f32],
    outputs: &mut [Outputs],
    ahead: Option<Strip<'_>>,
) {
    match strip.format {
        Format::F16 => dispatch!(isa, |s| by_tiles::<_, f16>(s, strip, input, outputs, ahead)),
        Format::BF16 => dispatch!(isa, |s| by_tiles::<_, bf16>(s, strip, input, outputs, ahead)),
        _ => dispatch!(isa, |s| by_tiles::<_, f32>(s, strip, input, outputs, ahead)),
    }
}

trait Element: Pod {
    fn load<S: Simd>(s: S, from: &[Self; LANES]) -> S::F;
}

macro_rules! elements {
    ($($type:ty: $load:ident),*) => {$(
        impl Element for $type {
            #[inline(always)]
            fn load<S: Simd>(s: S, from: &[Self; LANES]) -> S::F {
                s.$load(from)
            }
        }
    )*};
}
elements!(f32: load, f16: load_f16, bf16: load_bf16);

#[inline(always)]
fn by_tiles<S: Simd, E: Element>(
    s: S,
    strip: Strip<'_>,
    input: &[f32],
    outputs: &mut [Outputs],
    ahead: Option<Strip<'_>>,
) {
    let (input, _) = input.as_chunks();
    let (records, tiles) =
        (input.len() / outputs.len(), tiles(outputs.len(), if S::ROOMY { 10 } else { 6 }));
    let count = tiles.len();
    for (at, (first, height)) in tiles.enumerate() {
        let (input, outputs) = (&input[first * records..], &mut outputs[first..]);
        with_height!(height, R, if S::ROOMY || R <= 2 {
            tile::<S, E, R, 2>(s, strip, records, 0, input, outputs, Ahead::new(strip, ahead, at, count));
        } else if R <= 6 {
            for panel in 0..2 {
                let ahead = Ahead::new(strip, ahead, 2 * at + panel, 2 * count);
                tile::<S, E, R, 1>(s, strip, records, panel, input, outputs, ahead);
            }
        }, 1 2 3 4 5 6 7 8 9 10);
    }
}

/// `R` rows by `P` panels, from `first` on.
#[inline(always)]
fn tile<S: Simd, E: Element, const R: usize, const P: usize>(
    s: S,
    Strip { lines, spacing, .. }: Strip<'_>,
    records: usize,
    first: usize,
    input: &[[f32; FLOAT_PLANES]],
    outputs: &mut [Outputs],
    ahead: Ahead<'_>,
) {
    let (rows, record_lines) = (Grid::new(input, R, records, records), size_of::<E>() / 2);
    let weights: &[[[E; LANES]; 2]] =
        cast_slice(&lines[..(FLOAT_PLANES - 1) * spacing.plane + records * record_lines]);
    let planes = Grid::new(weights, FLOAT_PLANES, records, spacing.plane / record_lines);
    let outputs = &mut outputs[..R];
    let mut totals = [[s.splat(0.0); P]; R];
    for at in 0..records {
        for line in 0..record_lines {
            ahead.fetch(s, at * record_lines + line);
        }
        for k in 0..FLOAT_PLANES {
            let mut weights = [s.splat(0.0); P];
            for p in 0..P {
                weights[p] = E::load(s, &planes.get(k, at)[first + p]);
            }
            for r in 0..R {
                let input = s.splat(rows.get(r, at)[k]);
                for p in 0..P {
                    totals[r][p] = s.settle(s.fma(weights[p], input, totals[r][p]));
                }
            }
        }
    }
    for r in 0..R {
        for p in 0..P {
            s.store(&mut outputs[r].as_chunks_mut().0[first + p], totals[r][p]);
        }
    }
}
