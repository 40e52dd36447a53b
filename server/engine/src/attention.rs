//! One layer's attention for a step: stores the keys and values, and shares the rest among threads.

use half::f16;

use crate::{
    Shape,
    crew::Local,
    forward::Row,
    kernels::{
        self,
        attention::{self, Floats, Halves, Query, SPAN_PAGES, SPAN_TOKENS},
    },
    pages::PAGE_TOKENS,
    simd::{Isa, LANES},
    threads::Threads,
    weights::STRIP,
};

/// More rows than this gain little from sharing the keys that they load.
const MAX_TILE_ROWS: usize = 16;
/// With fewer tasks than this for each thread, some would stand idle.
const TASKS_A_THREAD: usize = 4;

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

impl Attention<'_> {
    pub fn store(&self, threads: &mut Threads, locals: &mut [Local], memory: &mut [Halves]) {
        let &Shape { kv_heads, head_size: size, .. } = self.shape;
        let (offsets, length) = (Offsets::of(self.shape), attention::page_length(size));
        let (first, width) = (self.layer * kv_heads, size.div_ceil(LANES));
        let page_length = self.shape.windows.len() * kv_heads * length;
        let store_row =
            |local: &mut Local, head: usize, row: &Row<'_>, qkv: &[f32], page: &mut [Halves]| {
                let ((keys, values), slot) = (page.split_at_mut(size), row.position % PAGE_TOKENS);
                let value = &qkv[offsets.values + head * size..][..size];
                kernels::to_halves(self.isa, value, &mut values[slot * width..][..width]);
                local.key.resize(width, [f16::ZERO; LANES]);
                kernels::to_halves(
                    self.isa,
                    &qkv[offsets.keys + head * size..][..size],
                    &mut local.key,
                );
                keys.iter_mut()
                    .zip(local.key.as_flattened())
                    .for_each(|(to, from)| to[slot] = *from);
            };
        let rows = || self.rows.iter().zip(self.qkv.chunks_exact(offsets.end));
        let page_of = |row: &Row<'_>| row.pages[row.position / PAGE_TOKENS] as usize;
        if let [row] = self.rows {
            // Too little work to be worth a phase.
            let heads = memory[page_of(row) * page_length + first * length..].chunks_mut(length);
            for (head, page) in heads.take(kv_heads).enumerate() {
                store_row(&mut locals[0], head, row, self.qkv, page);
            }
            return;
        }
        let heads = first..first + kv_heads;
        threads.columns(locals, memory, page_length, heads, length, |local, at, mut pages| {
            for (row, qkv) in rows() {
                store_row(local, at - first, row, qkv, pages.row(page_of(row)));
            }
        });
    }

    pub fn attend(
        &self,
        threads: &mut Threads,
        locals: &mut [Local],
        memory: &[Halves],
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
            let mut queries = Vec::with_capacity(rows.len() * row_length / length);
            for span in spans {
                let mut first = rows.start;
                while first < rows.end {
                    let (count, pages) = self.gather(head, span, first..rows.end, &mut queries);
                    if let Some(pages) = pages {
                        let pages = pages.map(|page| self.page(memory, page, head));
                        let partials = &mut partials[(first - rows.start) * row_length..];
                        let partials = &mut partials[..count * row_length];
                        attention::attend(
                            self.isa,
                            &pages,
                            &queries,
                            partials,
                            &mut local.partials,
                        );
                    }
                    first += count;
                }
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

    /// Takes the leading `rows` that read the same pages in a span: those of one chunk, or of
    /// sequences with a common prefix. Gives their count, and the pages unless they read none.
    fn gather<'q>(
        &'q self,
        head: usize,
        span: usize,
        rows: std::ops::Range<usize>,
        queries: &mut Vec<Query<'q>>,
    ) -> (usize, Option<[u32; SPAN_PAGES]>) {
        let (size, group) = (self.shape.head_size, self.shape.heads / self.shape.kv_heads);
        let (start, row_length) = (span * SPAN_TOKENS, Offsets::of(self.shape).end);
        let mut common: &[u32] = &[];
        queries.clear();
        for at in rows {
            let Row { position, pages } = self.rows[at];
            let within = |token: usize| token.clamp(start, start + SPAN_TOKENS) - start;
            let earliest = (position + 1).saturating_sub(self.shape.windows[self.layer]);
            let keys = within(earliest)..within(position + 1);
            if keys.is_empty() {
                break;
            }
            let pages = &pages[span * SPAN_PAGES..][..keys.end.div_ceil(PAGE_TOKENS)];
            if pages.iter().zip(common).any(|(own, other)| own != other) {
                break;
            }
            common = if pages.len() > common.len() { pages } else { common };
            let vectors = self.qkv[at * row_length + head * group * size..].chunks_exact(size);
            queries.extend(vectors.take(group).map(|vector| Query { vector, keys: keys.clone() }));
        }
        let pages =
            common.last().map(|last| std::array::from_fn(|at| *common.get(at).unwrap_or(last)));
        ((queries.len() / group).max(1), pages)
    }

    fn page<'m>(&self, memory: &'m [Halves], page: u32, head: usize) -> &'m [Halves] {
        let length = attention::page_length(self.shape.head_size);
        let layer = page as usize * self.shape.windows.len() + self.layer;
        &memory[(layer * self.shape.kv_heads + head) * length..][..length]
    }
}

fn spans(rows: &[Row<'_>]) -> usize {
    rows.iter().map(|row| row.position / SPAN_TOKENS + 1).max().unwrap_or(0)
}
