//! One layer's attention for a step: stores the keys and values, and shares the rest among threads.

use std::ops::Range;

use crate::{
    Shape,
    crew::Local,
    forward::Row,
    kernels::{
        self,
        attention::{self, Floats, Query, SPAN_PAGES, SPAN_TOKENS, Span},
    },
    pages::PAGE_TOKENS,
    simd::{Isa, LANES, Line},
    threads::Threads,
    weights::STRIP,
};

/// More rows than this gain little from sharing the keys that they load.
const MAX_TILE_ROWS: usize = 16;
/// With fewer tasks than this for each thread, some would stand idle.
const TASKS_A_THREAD: usize = 4;

const NO_SPAN: &Span<'_> = &[&[]; SPAN_PAGES];

/// KV memory is indexed by page, layer and KV head, so that it is touched a page at a time.
pub struct Attention<'a> {
    pub isa: Isa,
    pub shape: &'a Shape,
    pub layer: usize,
    pub rows: &'a [Row<'a>],
    /// For each row, as [`Offsets`] describes.
    pub qkv: &'a [f32],
}

/// Where a row of the QKV product has its keys and values, and where it ends.
pub struct Offsets {
    pub keys: usize,
    pub values: usize,
    pub end: usize,
}

impl Offsets {
    pub fn of(shape: &Shape) -> Self {
        let width = |heads: usize| (heads * shape.head_size).next_multiple_of(STRIP);
        let (keys, kv) = (width(shape.heads), width(shape.kv_heads));
        Self { keys, values: keys + kv, end: keys + 2 * kv }
    }
}

/// A task is a KV head, a tile of rows, and either every span or one. The result is the same.
#[derive(Clone, Copy)]
pub struct Division {
    tile_rows: usize,
    tiles: usize,
    parts: usize,
    /// The vectors in the partials of one row's queries for one KV head.
    row_length: usize,
}

/// Some rows read one span together.
struct Visit<'a> {
    span: usize,
    rows: Range<usize>,
    pages: Span<'a>,
}

impl Attention<'_> {
    pub fn store(&self, threads: &mut Threads, locals: &mut [Local], memory: &mut [Line]) {
        let &Shape { kv_heads, head_size: size, kv_format, .. } = self.shape;
        let (offsets, length) = (Offsets::of(self.shape), kv_format.page_lines(size));
        let (first, page_length) =
            (self.layer * kv_heads, self.shape.windows.len() * kv_heads * length);
        let store_row = |head: usize, row: &Row<'_>, qkv: &[f32], page: &mut [Line]| {
            let pair =
                [offsets.keys, offsets.values].map(|start| &qkv[start + head * size..][..size]);
            kernels::page::store(self.isa, kv_format, page, row.position % PAGE_TOKENS, pair);
        };
        let rows = || self.rows.iter().zip(self.qkv.chunks_exact(offsets.end));
        let page_of = |row: &Row<'_>| row.pages[row.position / PAGE_TOKENS] as usize;
        if let [row] = self.rows {
            // Too little work to be worth a phase.
            let heads = memory[page_of(row) * page_length + first * length..].chunks_mut(length);
            for (head, page) in heads.take(kv_heads).enumerate() {
                store_row(head, row, self.qkv, page);
            }
            return;
        }
        let heads = first..first + kv_heads;
        threads.columns(locals, memory, page_length, heads, length, |_, at, mut pages| {
            for (row, qkv) in rows() {
                store_row(at - first, row, qkv, pages.row(page_of(row)));
            }
        });
    }

    pub fn attend(
        &self,
        threads: &mut Threads,
        locals: &mut [Local],
        memory: &[Line],
        partials: &mut Vec<Floats>,
    ) -> Division {
        let division = self.divide(threads.count());
        let Division { tile_rows, tiles, parts, row_length } = division;
        let length = self.shape.kv_heads * tiles * parts * tile_rows * row_length;
        if partials.len() < length {
            partials.resize(length, [0.0; LANES]);
        }
        let partials = &mut partials[..length];
        threads.chunks(locals, partials, tile_rows * row_length, |local, task, partials| {
            let (head, tile, part) = (task / parts / tiles, task / parts % tiles, task % parts);
            let rows = tile * tile_rows..self.rows.len().min((tile + 1) * tile_rows);
            let spans = if parts > 1 { part..part + 1 } else { 0..spans(&self.rows[rows.clone()]) };
            let length = attention::partial_length(self.shape.head_size);
            partials.chunks_exact_mut(length).for_each(attention::clear);
            local.partials.resize(6 * length, [0.0; LANES]);
            let (mut queries, mut visits) = (Vec::new(), Vec::new());
            // The task after a lone span is likely to be this thread's too.
            for span in spans.start..spans.end + usize::from(parts > 1) {
                self.plan(head, span, rows.clone(), memory, &mut visits);
            }
            for (at, visit) in visits.iter().enumerate().filter(|it| spans.contains(&it.1.span)) {
                let next = visits.get(at + 1).map_or(NO_SPAN, |next| &next.pages);
                let fetched = std::mem::replace(&mut local.fetched, next[0].as_ptr().addr());
                if fetched != visit.pages[0].as_ptr().addr() {
                    attention::prefetch(self.isa, &visit.pages);
                }
                queries.clear();
                visit
                    .rows
                    .clone()
                    .for_each(|row| queries.extend(self.queries(head, visit.span, row)));
                let partials = &mut partials[(visit.rows.start - rows.start) * row_length..];
                let partials = &mut partials[..visit.rows.len() * row_length];
                let (format, spare) = (self.shape.kv_format, &mut local.partials);
                attention::attend(
                    self.isa,
                    format,
                    [&visit.pages, next],
                    &queries,
                    partials,
                    spare,
                );
            }
        });
        division
    }

    /// Writes one row's output, a head after another.
    pub fn finish(
        &self,
        division: Division,
        partials: &[Floats],
        row: usize,
        total: &mut Vec<Floats>,
        output: &mut [f32],
    ) {
        let Division { tile_rows, tiles, parts, row_length } = division;
        let (size, group) = (self.shape.head_size, self.shape.heads / self.shape.kv_heads);
        let length = attention::partial_length(size);
        for (head, output) in output.chunks_exact_mut(size).take(self.shape.heads).enumerate() {
            let partial = |part: usize| {
                let task = (head / group * tiles + row / tile_rows) * parts + part;
                let start = (task * tile_rows + row % tile_rows) * row_length;
                &partials[start + head % group * length..][..length]
            };
            total.clear();
            total.extend_from_slice(partial(0));
            (1..parts).for_each(|part| attention::fold(self.isa, total, partial(part)));
            attention::finish(total, output);
        }
    }

    fn divide(&self, threads: usize) -> Division {
        let (rows, heads) = (self.rows.len(), self.shape.kv_heads);
        let wanted = if threads > 1 { threads * TASKS_A_THREAD } else { 1 };
        let tile_rows =
            (rows * heads / wanted).next_multiple_of(2).clamp(1, MAX_TILE_ROWS).min(rows);
        let tiles = rows.div_ceil(tile_rows);
        let parts = if tiles * heads < wanted { spans(self.rows) } else { 1 };
        let group = self.shape.heads / heads;
        let row_length = group * attention::partial_length(self.shape.head_size);
        Division { tile_rows, tiles, parts, row_length }
    }

    /// Adds a visit for each run of `rows` that read the same pages in a span: those of one chunk, or
    /// of sequences with a common prefix.
    fn plan<'m>(
        &self,
        head: usize,
        span: usize,
        mut rows: Range<usize>,
        memory: &'m [Line],
        visits: &mut Vec<Visit<'m>>,
    ) {
        while !rows.is_empty() {
            let (mut common, mut end): (&[u32], _) = (&[], rows.start);
            while let Some(keys) =
                (end < rows.end).then(|| self.keys(span, end)).filter(|it| !it.is_empty())
            {
                let pages =
                    &self.rows[end].pages[span * SPAN_PAGES..][..keys.end.div_ceil(PAGE_TOKENS)];
                if pages.iter().zip(common).any(|(own, other)| own != other) {
                    break;
                }
                (common, end) = (if pages.len() > common.len() { pages } else { common }, end + 1);
            }
            if let Some(last) = common.last() {
                let page = |at| self.page(memory, *common.get(at).unwrap_or(last), head);
                visits.push(Visit {
                    span,
                    rows: rows.start..end,
                    pages: std::array::from_fn(page),
                });
            }
            rows.start = end.max(rows.start + 1);
        }
    }

    /// The tokens of a span that a row attends to.
    fn keys(&self, span: usize, row: usize) -> Range<usize> {
        let (start, end) = (span * SPAN_TOKENS, self.rows[row].position + 1);
        let within = |token: usize| token.clamp(start, start + SPAN_TOKENS) - start;
        within(end.saturating_sub(self.shape.windows[self.layer]))..within(end)
    }

    fn queries(&self, head: usize, span: usize, row: usize) -> impl Iterator<Item = Query<'_>> {
        let (size, group) = (self.shape.head_size, self.shape.heads / self.shape.kv_heads);
        let (start, keys) =
            (row * Offsets::of(self.shape).end + head * group * size, self.keys(span, row));
        let vectors = self.qkv[start..].chunks_exact(size).take(group);
        vectors.map(move |vector| Query { vector, keys: keys.clone() })
    }

    fn page<'m>(&self, memory: &'m [Line], page: u32, head: usize) -> &'m [Line] {
        let length = self.shape.kv_format.page_lines(self.shape.head_size);
        let layer = page as usize * self.shape.windows.len() + self.layer;
        &memory[(layer * self.shape.kv_heads + head) * length..][..length]
    }
}

fn spans(rows: &[Row<'_>]) -> usize {
    rows.iter().map(|row| row.position / SPAN_TOKENS + 1).max().unwrap_or(0)
}
