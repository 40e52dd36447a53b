//! Attention over one span of keys, and the folding of spans.
//!
//! It reads pages as [`super::page`] lays them out.

use std::ops::Range;

use bytemuck::cast_slice;
use half::f16;

use super::{
    elements::exp,
    page::{Cell, KvFormat, cells},
    tiles, with_height,
};
use crate::{
    pages::PAGE_TOKENS,
    simd::{Isa, LANES, Line, Simd, dispatch},
};

pub const SPAN_PAGES: usize = 8;
pub const SPAN_TOKENS: usize = SPAN_PAGES * PAGE_TOKENS;

/// A *partial* result is the weighted sum of values, in whole vectors, and then one more vector
/// that begins with the highest score and the sum of the weights.
pub type Floats = [f32; LANES];
type Scores = [Floats; SPAN_PAGES];

/// One head's pages of a span. Past its end, any page may stand.
pub type Span<'a> = [&'a [Line]; SPAN_PAGES];

/// Draws a span into the cache, a line of each page at a step.
struct Ahead<'a> {
    pages: &'a Span<'a>,
    line: usize,
}

impl Ahead<'_> {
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

pub fn prefetch(isa: Isa, pages: &Span<'_>) {
    let mut ahead = Ahead { pages, line: 0 };
    dispatch!(isa, |s| for _ in pages[0] {
        ahead.step(s);
    });
}

pub struct Query<'a> {
    pub vector: &'a [f32],
    /// The tokens of the span that it attends to. Not empty.
    pub keys: Range<usize>,
}

pub fn partial_length(head_size: usize) -> usize {
    head_size.div_ceil(LANES) + 1
}

/// Makes a partial that has seen no keys.
pub fn clear(partial: &mut [Floats]) {
    partial.fill([0.0; LANES]);
    partial[partial.len() - 1][0] = f32::NEG_INFINITY;
}

/// Folds the first span into each query's partial, and prefetches the second. `spare` is room for six partials.
pub fn attend(
    isa: Isa,
    format: KvFormat,
    pages: [&Span<'_>; 2],
    queries: &[Query<'_>],
    partials: &mut [Floats],
    spare: &mut [Floats],
) {
    match format {
        KvFormat::F16 => dispatch!(isa, |s| by_tiles::<_, f16>(s, pages, queries, partials, spare)),
        KvFormat::Int8 => dispatch!(isa, |s| by_tiles::<_, i8>(s, pages, queries, partials, spare)),
    }
}

#[inline(always)]
fn by_tiles<S: Simd, C: Cell>(
    s: S,
    [pages, next]: [&Span<'_>; 2],
    queries: &[Query<'_>],
    partials: &mut [Floats],
    spare: &mut [Floats],
) {
    let (length, ahead) = (partials.len() / queries.len(), &mut Ahead { pages: next, line: 0 });
    for (first, height) in tiles(queries.len(), 6) {
        with_height!(height, |R| span::<_, C, R>(
            s,
            pages,
            &queries[first..][..R],
            spare,
            length,
            ahead
        ));
        let totals = partials[first * length..].chunks_exact_mut(length);
        for (total, next) in totals.zip(spare.chunks_exact(length)).take(height) {
            fold_one(s, total, next);
        }
    }
    // A short span has too few steps.
    for _ in ahead.line..next[0].len() {
        ahead.step(s);
    }
}

/// Folds into `total` the span that follows those that it has. Folding a partial into a clear one
/// copies it, and a clear one changes nothing.
pub fn fold(isa: Isa, total: &mut [Floats], next: &[Floats]) {
    dispatch!(isa, |s| fold_one(s, total, next));
}

pub fn finish(total: &[Floats], output: &mut [f32]) {
    let inverse = 1.0 / total[total.len() - 1][1];
    output.iter_mut().zip(total.as_flattened()).for_each(|(to, from)| *to = from * inverse);
}

#[inline(always)]
fn fold_one<S: Simd>(s: S, total: &mut [Floats], next: &[Floats]) {
    let last = total.len() - 1;
    let ([old_top, old_sum, ..], [new_top, new_sum, ..]) = (total[last], next[last]);
    if new_sum == 0.0 {
        return;
    } else if old_sum == 0.0 {
        return total.copy_from_slice(next);
    }
    let (one, lesser) = (s.splat(1.0), exp(s, s.splat(-(old_top - new_top).abs())));
    let (old, new) = if new_top > old_top { (lesser, one) } else { (one, lesser) };
    for (total, next) in total.iter_mut().zip(next) {
        s.store(total, s.fma(s.load(total), old, s.mul(s.load(next), new)));
    }
    total[last][0] = old_top.max(new_top);
}

/// A query gives no weight to the keys that only its neighbours attend to, which adds exactly zero.
#[inline(always)]
fn span<S: Simd, C: Cell, const R: usize>(
    s: S,
    pages: &[&[Line]],
    queries: &[Query<'_>],
    partials: &mut [Floats],
    length: usize,
    ahead: &mut Ahead<'_>,
) {
    let tokens = queries.iter().map(|query| query.keys.end).max().unwrap_or(0);
    let pages = &pages[..tokens.div_ceil(PAGE_TOKENS)];
    let mut scores = [[[0.0; LANES]; SPAN_PAGES]; R];
    for first in (0..pages.len()).step_by(if S::ROOMY { 4 } else { 1 }) {
        match S::ROOMY {
            true => score::<S, C, R, 4>(s, pages, first, queries, &mut scores, ahead),
            false => score::<S, C, R, 1>(s, pages, first, queries, &mut scores, ahead),
        }
    }
    for r in 0..R {
        let [top, sum] = weigh(s, &mut scores[r][..pages.len()], &queries[r].keys);
        partials[(r + 1) * length - 1][..2].copy_from_slice(&[top, sum]);
        if C::SCALE_LINES > 0 {
            for (weights, page) in scores[r].iter_mut().zip(pages) {
                s.store(weights, s.mul(s.load(weights), s.load(&cast_slice(page)[1])));
            }
        }
    }
    let values = Values { pages, keys_length: queries[0].vector.len(), width: length - 1, tokens };
    let whole = if S::ROOMY { values.width / 4 * 4 } else { 0 };
    for first in (0..whole).step_by(4) {
        mix::<S, C, R, 4>(s, &values, first, &scores, partials, ahead);
    }
    for first in whole..values.width {
        mix::<S, C, R, 1>(s, &values, first, &scores, partials, ahead);
    }
}

/// `R` queries by `P` pages, from `first` on.
#[inline(always)]
fn score<S: Simd, C: Cell, const R: usize, const P: usize>(
    s: S,
    pages: &[&[Line]],
    first: usize,
    queries: &[Query<'_>],
    scores: &mut [Scores; R],
    ahead: &mut Ahead<'_>,
) {
    let size = queries[0].vector.len();
    let vectors: [&[f32]; R] = std::array::from_fn(|r| &queries[r].vector[..size]);
    // Past the end, the last page is scored again.
    let pages: [&[Line]; P] = std::array::from_fn(|p| pages[(first + p).min(pages.len() - 1)]);
    let keys = pages.map(|page| &cells::<C>(page)[..size]);
    let mut totals = [[s.splat(0.0); P]; R];
    for k in 0..size {
        if k % (16 / P) == 0 {
            ahead.step(s);
        }
        let mut loaded = [s.splat(0.0); P];
        for p in 0..P {
            loaded[p] = C::load(s, &keys[p][k]);
        }
        for r in 0..R {
            let query = s.splat(vectors[r][k]);
            for p in 0..P {
                totals[r][p] = s.fma(loaded[p], query, totals[r][p]);
            }
        }
    }
    for r in 0..R {
        for p in 0..P {
            if C::SCALE_LINES > 0 {
                totals[r][p] = s.mul(totals[r][p], s.load(&cast_slice(pages[p])[0]));
            }
            s.store(&mut scores[r][first + p], totals[r][p]);
        }
    }
}

/// Turns scores into weights. Gives the highest score and the sum of the weights.
#[inline(always)]
fn weigh<S: Simd>(s: S, scores: &mut [Floats], keys: &Range<usize>) -> [f32; 2] {
    let flat = scores.as_flattened_mut();
    flat[..keys.start].fill(f32::NEG_INFINITY);
    flat[keys.end..].fill(f32::NEG_INFINITY);
    let (mut top, mut sum) = (s.splat(f32::NEG_INFINITY), s.splat(0.0));
    for vector in scores.iter() {
        top = s.max(top, s.load(vector));
    }
    let top = s.max_lanes(top);
    for vector in scores {
        let weights = exp(s, s.sub(s.load(vector), s.splat(top)));
        s.store(vector, weights);
        sum = s.add(sum, weights);
    }
    [top, s.sum_lanes(sum)]
}

struct Values<'a> {
    pages: &'a [&'a [Line]],
    /// The vectors before the values in a page.
    keys_length: usize,
    /// The vectors in one token's value.
    width: usize,
    tokens: usize,
}

/// `R` queries by `P` vectors of the values, from `first` on.
#[inline(always)]
fn mix<S: Simd, C: Cell, const R: usize, const P: usize>(
    s: S,
    values: &Values<'_>,
    first: usize,
    weights: &[Scores; R],
    partials: &mut [Floats],
    ahead: &mut Ahead<'_>,
) {
    let mut totals = [[s.splat(0.0); P]; R];
    for (at, page) in (0..SPAN_PAGES).zip(values.pages) {
        let (page, tokens) =
            (cells::<C>(page), (values.tokens - at * PAGE_TOKENS).min(PAGE_TOKENS));
        for token in 0..tokens {
            if token % (16 / P) == 0 {
                ahead.step(s);
            }
            let value = &page[values.keys_length + token * values.width + first..][..P];
            let mut loaded = [s.splat(0.0); P];
            for p in 0..P {
                loaded[p] = C::load(s, &value[p]);
            }
            for r in 0..R {
                let weight = s.splat(weights[r][at][token]);
                for p in 0..P {
                    totals[r][p] = s.fma(loaded[p], weight, totals[r][p]);
                }
            }
        }
    }
    for r in 0..R {
        for p in 0..P {
            s.store(&mut partials[r * (values.width + 1) + first + p], totals[r][p]);
        }
    }
}
