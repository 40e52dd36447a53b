//! Products with F32, F16 and BF16 weights, in F32.

use bytemuck::{Pod, cast_slice};
use half::{bf16, f16};

use super::{Ahead, Outputs, tiles, with_height};
use crate::{
    simd::{Isa, LANES, Line, Simd, dispatch},
    weights::Format,
};

/// The inputs between one prefetch and the next.
const STRIDE: usize = 8;

pub fn multiply(
    isa: Isa,
    format: Format,
    strip: &[Line],
    input: &[f32],
    outputs: &mut [Outputs],
    ahead: &[Line],
) {
    match format {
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

type Weights<E> = [[[E; LANES]; 2]; STRIDE];

#[inline(always)]
fn by_tiles<S: Simd, E: Element>(
    s: S,
    strip: &[Line],
    input: &[f32],
    outputs: &mut [Outputs],
    ahead: &[Line],
) {
    let (strip, input): (&[Weights<E>], _) = (cast_slice(strip), input.as_chunks().0);
    let tiles = tiles(outputs.len(), 6);
    let passes = if S::ROOMY || outputs.len() <= 2 { 1 } else { 2 };
    let ahead = &mut Ahead::new(ahead, tiles.len() * strip.len() * passes);
    for (first, height) in tiles {
        let (input, outputs) = (&input[first * strip.len()..], &mut outputs[first..]);
        with_height!(height, |R| if S::ROOMY || R <= 2 {
            tile::<S, E, R, 2>(s, strip, 0, input, outputs, ahead);
        } else {
            for panel in 0..2 {
                tile::<S, E, R, 1>(s, strip, panel, input, outputs, ahead);
            }
        });
    }
}

/// `R` rows by `P` panels, from `first` on.
#[inline(always)]
fn tile<S: Simd, E: Element, const R: usize, const P: usize>(
    s: S,
    strip: &[Weights<E>],
    first: usize,
    input: &[[f32; STRIDE]],
    outputs: &mut [Outputs],
    ahead: &mut Ahead<'_>,
) {
    let depth = strip.len();
    let rows: [&[[f32; STRIDE]]; R] = std::array::from_fn(|r| &input[r * depth..][..depth]);
    let mut totals = [[s.splat(0.0); P]; R];
    for at in 0..depth {
        ahead.step(s);
        for k in 0..STRIDE {
            let mut weights = [s.splat(0.0); P];
            for p in 0..P {
                weights[p] = E::load(s, &strip[at][k][first + p]);
            }
            for r in 0..R {
                let input = s.splat(rows[r][at][k]);
                for p in 0..P {
                    totals[r][p] = s.fma(weights[p], input, totals[r][p]);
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
