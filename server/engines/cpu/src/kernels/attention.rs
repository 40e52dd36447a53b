//! Attention over one span of keys, and the merging of spans with an online softmax.
//!
//! A query's *partial* result covers some of its keys. It is the weighted sum of their values, in
//! whole vectors, and then one more vector, which begins with the highest score and the sum of the
//! weights. Pages are read as [`kv_page`] lays them out.

use std::ops::Range;

use bytemuck::cast_slice;
use despina_engine::{KvFormat, PAGE_TOKENS};
use half::f16;

use super::{
    elementwise::{capped, copy_scaled, exp},
    kv_page::{self, KvElement},
    tiling::{tiles, with_height},
};
use crate::simd::{CacheLine, Isa, LANES, Simd, dispatch};

pub const SPAN_PAGES: usize = 8;
pub const SPAN_TOKENS: usize = SPAN_PAGES * PAGE_TOKENS;
/// The most queries that are scored together, with one load of each key.
pub const MAX_TILE_QUERIES: usize = 6;

/// One vector's values in memory.
pub type Vector = [f32; LANES];

/// One KV head's part of each page of a span. Where no query attends, any page may stand.
pub type KvSpan<'a> = [&'a [CacheLine]; SPAN_PAGES];

/// One query's scores in a span, with a vector for each page.
type Scores = [Vector; SPAN_PAGES];

/// One query head of one row.
pub struct Query<'a> {
    pub vector: &'a [f32],
    /// The tokens of the span that the query attends to. The range is not empty.
    pub keys: Range<usize>,
    /// With a cap, each score `x` becomes `cap * tanh(x / cap)`.
    pub score_cap: Option<f32>,
}

/// Returns the number of vectors in a partial.
pub fn partial_length(head_dim: usize) -> usize {
    head_dim.div_ceil(LANES) + 1
}

/// Makes `partial` one that covers no keys.
pub fn clear(partial: &mut [Vector]) {
    partial.fill([0.0; LANES]);
    partial[partial.len() - 1][0] = f32::NEG_INFINITY;
}

/// Merges the first of `spans` into each query's partial, and meanwhile prefetches the second.
/// `scratch` has room for [`MAX_TILE_QUERIES`] partials.
pub fn attend(
    isa: Isa,
    format: KvFormat,
    spans: [&KvSpan<'_>; 2],
    queries: &[Query<'_>],
    partials: &mut [Vector],
    scratch: &mut [Vector],
) {
    match format {
        KvFormat::F16 => {
            dispatch!(isa, |s| by_tiles::<_, f16>(s, spans, queries, partials, scratch))
        }
        KvFormat::Int8 => {
            dispatch!(isa, |s| by_tiles::<_, i8>(s, spans, queries, partials, scratch))
        }
    }
}

/// Merges into `total` the partial of the span that follows those that it covers. Merging into a
/// cleared partial is a copy, and merging a cleared partial changes nothing.
pub fn merge(isa: Isa, total: &mut [Vector], next: &[Vector]) {
    dispatch!(isa, |s| merge_inline(s, total, next));
}

/// Writes attention's output from a partial that covers all of a query's keys.
pub fn finish(total: &[Vector], output: &mut [f32]) {
    let weight_sum = total[total.len() - 1][1];
    copy_scaled(output, total.as_flattened(), 1.0 / weight_sum);
}

/// Makes a partial cover one more key, which has this `score` and a value of zero.
pub fn add_sink(total: &mut [Vector], score: f32) {
    let [max, weight_sum, ..] = &mut total[total.len() - 1];
    *weight_sum += (score - *max).exp();
}

/// Prefetches the whole of a span at once.
pub fn prefetch(isa: Isa, pages: &KvSpan<'_>) {
    let mut prefetcher = SpanPrefetcher { pages, line: 0 };
    dispatch!(isa, |s| for _ in pages[0] {
        prefetcher.step(s);
    });
}

/// Prefetches a span bit by bit, between the steps of other work.
struct SpanPrefetcher<'a> {
    pages: &'a KvSpan<'a>,
    /// The next cache line to fetch from each page.
    line: usize,
}

impl SpanPrefetcher<'_> {
    #[inline(always)]
    fn step<S: Simd>(&mut self, s: S) {
        if self.line < self.pages[0].len() {
            for page in self.pages {
                s.prefetch(page, self.line);
            }
            self.line += 1;
        }
    }
}

#[inline(always)]
fn by_tiles<S: Simd, E: KvElement>(
    s: S,
    [pages, next_pages]: [&KvSpan<'_>; 2],
    queries: &[Query<'_>],
    partials: &mut [Vector],
    scratch: &mut [Vector],
) {
    let length = partials.len() / queries.len();
    let prefetcher = &mut SpanPrefetcher { pages: next_pages, line: 0 };
    for (first, height) in tiles(queries.len(), MAX_TILE_QUERIES) {
        with_height!(height, |R| {
            tile::<_, E, R>(s, pages, &queries[first..][..R], scratch, length, prefetcher);
        });
        let totals = partials[first * length..].chunks_exact_mut(length);
        for (total, next) in totals.zip(scratch.chunks_exact(length)).take(height) {
            merge_inline(s, total, next);
        }
    }
    // A short span has too few steps to prefetch all of the next.
    for _ in prefetcher.line..next_pages[0].len() {
        prefetcher.step(s);
    }
}

#[inline(always)]
fn merge_inline<S: Simd>(s: S, total: &mut [Vector], next: &[Vector]) {
    let last = total.len() - 1;
    let [old_max, old_sum, ..] = total[last];
    let [new_max, new_sum, ..] = next[last];
    if new_sum == 0.0 {
        return;
    }
    if old_sum == 0.0 {
        return total.copy_from_slice(next);
    }
    // The partial with the lower maximum is scaled down. That includes its sum of weights.
    let one = s.splat(1.0);
    let lesser = exp(s, s.splat(-(old_max - new_max).abs()));
    let (old_scale, new_scale) = if new_max > old_max { (lesser, one) } else { (one, lesser) };
    for (total, next) in total.iter_mut().zip(next) {
        s.store(total, s.fma(s.load(total), old_scale, s.mul(s.load(next), new_scale)));
    }
    total[last][0] = old_max.max(new_max);
}

/// Computes the partials of `R` queries for one span. Each partial is `length` vectors long.
///
/// A query gives no weight to the keys that only its neighbours attend to. That adds exactly zero,
/// so its result does not depend on those neighbours.
#[inline(always)]
fn tile<S: Simd, E: KvElement, const R: usize>(
    s: S,
    pages: &[&[CacheLine]],
    queries: &[Query<'_>],
    partials: &mut [Vector],
    length: usize,
    prefetcher: &mut SpanPrefetcher<'_>,
) {
    let tokens = queries.iter().map(|query| query.keys.end).max().unwrap_or(0);
    // A page that lies behind every query's window may have been released, and hold anything.
    let first_key = queries.iter().map(|query| query.keys.start).min().unwrap_or(0);
    let skipped = first_key / PAGE_TOKENS * PAGE_TOKENS;
    let pages = &pages[skipped / PAGE_TOKENS..tokens.div_ceil(PAGE_TOKENS)];
    let tokens = tokens - skipped;
    let mut scores = [[[0.0; LANES]; SPAN_PAGES]; R];
    for first in (0..pages.len()).step_by(if S::HAS_32_REGISTERS { 4 } else { 1 }) {
        if S::HAS_32_REGISTERS {
            score_keys::<S, E, R, 4>(s, pages, first, queries, &mut scores, prefetcher);
        } else {
            score_keys::<S, E, R, 1>(s, pages, first, queries, &mut scores, prefetcher);
        }
    }
    for r in 0..R {
        if let Some(cap) = queries[r].score_cap {
            for vector in &mut scores[r][..pages.len()] {
                s.store(vector, capped(s, s.load(vector), 1.0, cap));
            }
        }
        let keys = queries[r].keys.start - skipped..queries[r].keys.end - skipped;
        let max_and_sum = softmax_weights(s, &mut scores[r][..pages.len()], &keys);
        partials[(r + 1) * length - 1][..2].copy_from_slice(&max_and_sum);
        if E::SCALE_LINES > 0 {
            // Each token's weight takes on the scale of its value.
            for (weights, page) in scores[r].iter_mut().zip(pages) {
                s.store(weights, s.mul(s.load(weights), s.load(&cast_slice(page)[1])));
            }
        }
    }
    let values =
        SpanValues { pages, key_vectors: queries[0].vector.len(), width: length - 1, tokens };
    let in_fours = if S::HAS_32_REGISTERS { values.width / 4 * 4 } else { 0 };
    for first in (0..in_fours).step_by(4) {
        sum_values::<S, E, R, 4>(s, &values, first, &scores, partials, prefetcher);
    }
    for first in in_fours..values.width {
        sum_values::<S, E, R, 1>(s, &values, first, &scores, partials, prefetcher);
    }
}

/// Computes the scores of `R` queries with the keys of `P` pages, from `first_page` on.
#[inline(always)]
fn score_keys<S: Simd, E: KvElement, const R: usize, const P: usize>(
    s: S,
    pages: &[&[CacheLine]],
    first_page: usize,
    queries: &[Query<'_>],
    scores: &mut [Scores; R],
    prefetcher: &mut SpanPrefetcher<'_>,
) {
    let head_dim = queries[0].vector.len();
    let vectors: [&[f32]; R] = std::array::from_fn(|r| &queries[r].vector[..head_dim]);
    // Past the end, the last page is scored again.
    let pages: [&[CacheLine]; P] =
        std::array::from_fn(|p| pages[(first_page + p).min(pages.len() - 1)]);
    let keys = pages.map(|page| &kv_page::vectors::<E>(page)[..head_dim]);
    let mut totals = [[s.splat(0.0); P]; R];
    for dim in 0..head_dim {
        if dim % (16 / P) == 0 {
            prefetcher.step(s);
        }
        let mut loaded = [s.splat(0.0); P];
        for p in 0..P {
            loaded[p] = E::load(s, &keys[p][dim]);
        }
        for r in 0..R {
            let query = s.splat(vectors[r][dim]);
            for p in 0..P {
                totals[r][p] = s.fma(loaded[p], query, totals[r][p]);
            }
        }
    }
    for r in 0..R {
        for p in 0..P {
            if E::SCALE_LINES > 0 {
                totals[r][p] = s.mul(totals[r][p], s.load(&cast_slice(pages[p])[0]));
            }
            s.store(&mut scores[r][first_page + p], totals[r][p]);
        }
    }
}

/// Turns the scores of `keys` into softmax weights that are not yet normalised, and all others into
/// zero. Returns the highest score and the sum of the weights.
#[inline(always)]
fn softmax_weights<S: Simd>(s: S, scores: &mut [Vector], keys: &Range<usize>) -> [f32; 2] {
    let by_token = scores.as_flattened_mut();
    by_token[..keys.start].fill(f32::NEG_INFINITY);
    by_token[keys.end..].fill(f32::NEG_INFINITY);
    let mut max = s.splat(f32::NEG_INFINITY);
    for vector in scores.iter() {
        max = s.max(max, s.load(vector));
    }
    let max = s.max_lanes(max);
    let mut sum = s.splat(0.0);
    for vector in scores {
        let weights = exp(s, s.sub(s.load(vector), s.splat(max)));
        s.store(vector, weights);
        sum = s.add(sum, weights);
    }
    [max, s.sum_lanes(sum)]
}

/// Where the values of a span's tokens are.
struct SpanValues<'a> {
    pages: &'a [&'a [CacheLine]],
    /// The number of vectors that come before the values in a page.
    key_vectors: usize,
    /// The number of vectors in one token's value.
    width: usize,
    tokens: usize,
}

/// Computes the weighted sums of `R` queries for `P` vectors of each value, from `first_vector` on.
#[inline(always)]
fn sum_values<S: Simd, E: KvElement, const R: usize, const P: usize>(
    s: S,
    values: &SpanValues<'_>,
    first_vector: usize,
    weights: &[Scores; R],
    partials: &mut [Vector],
    prefetcher: &mut SpanPrefetcher<'_>,
) {
    let mut totals = [[s.splat(0.0); P]; R];
    for (page_index, page) in (0..SPAN_PAGES).zip(values.pages) {
        let page = kv_page::vectors::<E>(page);
        let tokens = (values.tokens - page_index * PAGE_TOKENS).min(PAGE_TOKENS);
        for token in 0..tokens {
            if token % (16 / P) == 0 {
                prefetcher.step(s);
            }
            let value = &page[values.key_vectors + token * values.width + first_vector..][..P];
            let mut loaded = [s.splat(0.0); P];
            for p in 0..P {
                loaded[p] = E::load(s, &value[p]);
            }
            for r in 0..R {
                let weight = s.splat(weights[r][page_index][token]);
                for p in 0..P {
                    totals[r][p] = s.fma(loaded[p], weight, totals[r][p]);
                }
            }
        }
    }
    for r in 0..R {
        for p in 0..P {
            s.store(&mut partials[r * (values.width + 1) + first_vector + p], totals[r][p]);
        }
    }
}
