//! The gated delta rule, for one head.
//!
//! A head's state is a matrix with a row for each dimension of a key. It is laid out by *columns*,
//! each of which is one vector wide. Columns never meet, and each sums its rows from first to last,
//! so the result is the same however many columns or tokens are taken together.

use bytemuck::{cast_slice, cast_slice_mut};

use super::{attention::Vector, kv_page::padded};
use crate::simd::{CacheLine, Isa, LANES, Simd, dispatch};

/// What is added to a squared length before a query or a key is divided by the root of that.
const LENGTH_EPSILON: f32 = 1e-6;

/// What one token does to a state, apart from its query, its key and its value.
#[derive(Clone, Copy, Default)]
pub struct Gates {
    pub decay: f32,
    pub beta: f32,
    /// What [`normalize`] returned for the token.
    pub query_dot_key: f32,
}

/// Writes a query and then its key to `pair`, both of unit length. The query is also divided by the
/// root of its size. Returns their dot product.
pub fn normalize(isa: Isa, query: &[f32], key: &[f32], pair: &mut [f32]) -> f32 {
    dispatch!(isa, |s| {
        let mut sums = [s.splat(0.0); 3];
        for index in 0..key.len().div_ceil(LANES) {
            let q = s.load(&padded(query, index));
            let k = s.load(&padded(key, index));
            sums = [s.fma(q, q, sums[0]), s.fma(k, k, sums[1]), s.fma(q, k, sums[2])];
        }
        let query_scale =
            ((s.sum_lanes(sums[0]) + LENGTH_EPSILON) * key.len() as f32).sqrt().recip();
        let key_scale = (s.sum_lanes(sums[1]) + LENGTH_EPSILON).sqrt().recip();
        let (unit_query, unit_key) = pair.split_at_mut(key.len());
        super::copy_scaled(unit_query, query, query_scale);
        super::copy_scaled(unit_key, key, key_scale);
        s.sum_lanes(sums[2]) * query_scale * key_scale
    })
}

/// Advances a state by some tokens. `pairs` has what [`normalize`] wrote for each. `values` has a
/// vector for each column of each token, and each is replaced with that token's output.
pub fn advance(
    isa: Isa,
    state: &mut [Vector],
    gates: &[Gates],
    pairs: &[f32],
    values: &mut [Vector],
) {
    let key_dim = pairs.len() / gates.len() / 2;
    let columns = values.len() / gates.len();
    let tokens = &mut Tokens { gates, pairs, key_dim, columns, values };
    dispatch!(isa, |s| by_tiles(s, state, tokens));
}

/// Returns the number of cache lines in a checkpoint of a state. It has a vector of scales for each
/// column, and then each element as a 16-bit multiple of its lane's scale.
pub fn checkpoint_lines(key_dim: usize, columns: usize) -> usize {
    columns + (key_dim * columns).div_ceil(2)
}

/// Rounds a state to what a checkpoint can hold, and writes that to `checkpoint` if there is one.
pub fn round(isa: Isa, state: &mut [Vector], key_dim: usize, checkpoint: Option<&mut [CacheLine]>) {
    // Adding this leaves the nearest whole number in a float's low bits.
    const ROUNDER: f32 = 12_582_912.0;
    let columns = state.len() / key_dim;
    let mut checkpoint = checkpoint.map(|lines| {
        let (scales, levels) = lines.split_at_mut(columns);
        (cast_slice_mut::<_, Vector>(scales), cast_slice_mut::<_, [i16; LANES]>(levels))
    });
    dispatch!(isa, |s| for (index, column) in state.chunks_exact_mut(key_dim).enumerate() {
        let zero = s.splat(0.0);
        let mut largest = s.splat(1e-30);
        // This turns NaN if an element is not finite, and then spoils the scale.
        let mut zero_or_nan = zero;
        for row in column.iter() {
            let row = s.load(row);
            largest = s.max(largest, s.max(row, s.sub(zero, row)));
            zero_or_nan = s.add(zero_or_nan, s.sub(row, row));
        }
        let scale = s.add(s.div(largest, s.splat(i16::MAX.into())), zero_or_nan);
        let inverse = s.div(s.splat(1.0), scale);
        for (dim, row) in column.iter_mut().enumerate() {
            let shifted = s.add(s.mul(s.load(row), inverse), s.splat(ROUNDER));
            if let Some((scales, levels)) = &mut checkpoint {
                s.store(&mut scales[index], scale);
                s.store(row, shifted);
                levels[index * key_dim + dim] =
                    std::array::from_fn(|lane| row[lane].to_bits() as i16);
            }
            s.store(row, s.mul(s.sub(shifted, s.splat(ROUNDER)), scale));
        }
    });
}

/// Sets a state to what [`round`] left, from the checkpoint that it wrote.
pub fn restore(isa: Isa, state: &mut [Vector], key_dim: usize, checkpoint: &[CacheLine]) {
    let (scales, levels) = checkpoint.split_at(state.len() / key_dim);
    let levels = cast_slice::<_, [i16; LANES]>(levels).chunks(key_dim);
    let saved = cast_slice::<_, Vector>(scales).iter().zip(levels);
    dispatch!(
        isa,
        |s| for (column, (scale, levels)) in state.chunks_exact_mut(key_dim).zip(saved) {
            for (row, levels) in column.iter_mut().zip(levels) {
                let levels: Vector = std::array::from_fn(|lane| levels[lane].into());
                s.store(row, s.mul(s.load(&levels), s.load(scale)));
            }
        }
    );
}

/// The arguments of [`advance`].
struct Tokens<'a> {
    gates: &'a [Gates],
    pairs: &'a [f32],
    key_dim: usize,
    columns: usize,
    values: &'a mut [Vector],
}

/// Takes a few columns at a time, which then stay in the first cache for all tokens.
#[inline(always)]
fn by_tiles<S: Simd>(s: S, mut state: &mut [Vector], tokens: &mut Tokens<'_>) {
    let widest = if S::HAS_32_REGISTERS { 4 } else { 2 };
    let mut first = 0;
    while first < tokens.columns {
        let width = if first + widest <= tokens.columns { widest } else { 1 };
        let columns = state.split_off_mut(..width * tokens.key_dim).expect("it has every column");
        let next = cast_slice(state);
        match width {
            1 => tile::<S, 1>(s, columns, first, tokens, next),
            _ if S::HAS_32_REGISTERS => tile::<S, 4>(s, columns, first, tokens, next),
            _ => tile::<S, 2>(s, columns, first, tokens, next),
        }
        first += width;
    }
}

/// Advances `P` columns from number `first` on, and meanwhile prefetches as much of `next`.
#[inline(always)]
fn tile<S: Simd, const P: usize>(
    s: S,
    state: &mut [Vector],
    first: usize,
    tokens: &mut Tokens<'_>,
    next: &[CacheLine],
) {
    let key_dim = tokens.key_dim;
    let mut columns = state.chunks_exact_mut(key_dim);
    let columns: [&mut [Vector]; P] =
        std::array::from_fn(|_| &mut columns.next().expect("the tile has them")[..key_dim]);
    for (token, gates) in tokens.gates.iter().enumerate() {
        let query = &tokens.pairs[2 * token * key_dim..][..key_dim];
        let key = &tokens.pairs[(2 * token + 1) * key_dim..][..key_dim];
        // One pass reads what the old state holds for both the key and the query.
        let mut for_key = [s.splat(0.0); P];
        let mut for_query = [s.splat(0.0); P];
        for dim in 0..key_dim {
            for p in 0..P {
                let row = s.load(&columns[p][dim]);
                for_key[p] = s.fma(row, s.splat(key[dim]), for_key[p]);
                for_query[p] = s.fma(row, s.splat(query[dim]), for_query[p]);
            }
        }
        let decay = s.splat(gates.decay);
        let values = &mut tokens.values[token * tokens.columns + first..][..P];
        let mut deltas = [s.splat(0.0); P];
        for p in 0..P {
            let error = s.sub(s.load(&values[p]), s.mul(decay, for_key[p]));
            deltas[p] = s.mul(error, s.splat(gates.beta));
            let kept = s.mul(decay, for_query[p]);
            s.store(&mut values[p], s.fma(deltas[p], s.splat(gates.query_dot_key), kept));
        }
        for dim in 0..key_dim {
            for p in 0..P {
                if token == 0 {
                    s.prefetch(next, p * key_dim + dim);
                }
                let kept = s.mul(decay, s.load(&columns[p][dim]));
                s.store(&mut columns[p][dim], s.fma(deltas[p], s.splat(key[dim]), kept));
            }
        }
    }
}
