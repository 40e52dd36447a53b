//! Shares one layer's attention among threads.
//!
//! A sequence's keys are taken in *spans* of 128 tokens. Each span gives a query a *partial*
//! result, and a query's partials are merged from the first span to the last, as in FlashDecoding.
//! Spans are fixed by position, so the result is the same however the work is split.

use std::ops::Range;

use despina_engine::{PAGE_TOKENS, PageId, Row};

use super::{buffers::RowBuffer, kv_plan::LayerPlace};
use crate::{
    compute_pool::{ComputePool, ThreadScratch},
    kernels::{
        attention::{self, KvSpan, MAX_TILE_QUERIES, Query, SPAN_PAGES, SPAN_TOKENS, Vector},
        kv_page,
    },
    memory::grow_to,
    simd::{CacheLine, Isa, LANES},
};

/// More rows than this in one task gain little from sharing the keys that they load.
const MAX_TILE_ROWS: usize = 16;
/// With fewer tasks than this for each thread, some threads would stand idle.
const TASKS_PER_THREAD: usize = 4;
/// Spans become tasks of their own only while all of their partials take no more than this.
const MAX_SPLIT_BYTES: usize = 256 << 20;

/// Stands for the next span when there is none to prefetch.
const NO_SPAN: &KvSpan<'_> = &[&[]; SPAN_PAGES];

/// What one layer's attention reads.
pub struct LayerAttention<'a> {
    pub isa: Isa,
    pub layer: &'a LayerPlace,
    /// All of KV memory.
    pub memory: &'a [CacheLine],
    pub rows: &'a [Row<'a>],
    /// The buffer with each row's query heads, which begin at the column `first_query`.
    pub queries: &'a RowBuffer,
    pub first_query: usize,
    pub score_cap: Option<f32>,
    /// One more score for each query head.
    pub sinks: Option<&'a [f32]>,
}

/// How attention is split into tasks. A task is one KV head, one *tile* of consecutive rows, and
/// either every span or one span.
#[derive(Clone, Copy)]
pub struct WorkSplit {
    tile_rows: usize,
    tiles: usize,
    /// The number of tasks for each KV head and tile. If it is more than 1, each takes one span.
    span_tasks: usize,
    /// The number of vectors in the partials of one row's queries for one KV head.
    row_length: usize,
}

/// Consecutive rows that read the same pages of one span, and so share each load.
struct SharedSpan<'a> {
    span: usize,
    rows: Range<usize>,
    pages: KvSpan<'a>,
    /// The pages that any of the rows attends to.
    visible: Range<usize>,
}

impl<'a> LayerAttention<'a> {
    /// Fills `partials` with each task's results. Returns the split, which says where they are.
    pub fn compute_partials(
        &self,
        pool: &mut ComputePool,
        partials: &mut Vec<Vector>,
    ) -> WorkSplit {
        let split = self.split_work(pool.threads.count());
        let tasks = self.layer.heads.kv_heads * split.tiles * split.span_tasks;
        let task_length = split.tile_rows * split.row_length;
        pool.threads.for_each_chunk(
            &mut pool.scratch,
            grow_to(partials, tasks * task_length),
            task_length,
            |scratch, task, partials| self.run_task(split, task, scratch, partials),
        );
        split
    }

    /// Merges the partials of one query head of one row, and writes its output. `total` is scratch
    /// memory.
    pub fn finish_head(
        &self,
        split: WorkSplit,
        partials: &[Vector],
        row: usize,
        head: usize,
        total: &mut Vec<Vector>,
        output: &mut [f32],
    ) {
        let WorkSplit { tile_rows, tiles, span_tasks, row_length } = split;
        let group_size = self.layer.heads.group_size();
        let length = attention::partial_length(self.layer.value_dim);
        let first_task = (head / group_size * tiles + row / tile_rows) * span_tasks;
        let partial_of = |task: usize| {
            let row_start = (task * tile_rows + row % tile_rows) * row_length;
            &partials[row_start + head % group_size * length..][..length]
        };
        total.clear();
        total.extend_from_slice(partial_of(first_task));
        for task in first_task + 1..first_task + span_tasks {
            attention::merge(self.isa, total, partial_of(task));
        }
        if let Some(sinks) = self.sinks {
            attention::add_sink(total, sinks[head]);
        }
        attention::finish(total, output);
    }

    /// Makes tiles as tall as it can while every thread has enough tasks. If even that gives too
    /// few, as when one sequence generates, each span becomes a task of its own.
    fn split_work(&self, threads: usize) -> WorkSplit {
        let heads = self.layer.heads;
        let rows = self.rows.len();
        let wanted_tasks = if threads > 1 { threads * TASKS_PER_THREAD } else { 1 };
        let ideal_rows = (rows * heads.kv_heads / wanted_tasks).next_multiple_of(2);
        let tile_rows = ideal_rows.clamp(1, MAX_TILE_ROWS).min(rows);
        let tiles = rows.div_ceil(tile_rows);
        let row_length = heads.group_size() * attention::partial_length(self.layer.value_dim);
        let mut span_tasks = 1;
        if tiles * heads.kv_heads < wanted_tasks {
            let spans =
                self.rows.chunks(tile_rows).map(|tile| self.spans(tile).len()).max().unwrap_or(1);
            let vectors = spans * heads.kv_heads * tiles * tile_rows * row_length;
            if vectors * size_of::<Vector>() <= MAX_SPLIT_BYTES {
                span_tasks = spans;
            }
        }
        WorkSplit { tile_rows, tiles, span_tasks, row_length }
    }

    fn run_task(
        &self,
        split: WorkSplit,
        task: usize,
        scratch: &mut ThreadScratch,
        partials: &mut [Vector],
    ) {
        let WorkSplit { tile_rows, tiles, span_tasks, row_length } = split;
        let kv_head = task / span_tasks / tiles;
        let tile = task / span_tasks % tiles;
        let rows = tile * tile_rows..self.rows.len().min((tile + 1) * tile_rows);
        let takes_one_span = span_tasks > 1;
        let mut spans = self.spans(&self.rows[rows.clone()]);
        if takes_one_span {
            spans.start += task % span_tasks;
            spans.end = spans.start + 1;
        }
        let partial_length = attention::partial_length(self.layer.value_dim);
        for partial in partials.chunks_exact_mut(partial_length) {
            attention::clear(partial);
        }
        scratch.partials.resize(MAX_TILE_QUERIES * partial_length, [0.0; LANES]);

        // The task after a lone span is likely to be this thread's too, so its span is listed as
        // well, only to be prefetched.
        let mut reads = Vec::new();
        for span in spans.start..spans.end + usize::from(takes_one_span) {
            self.group_rows(kv_head, span, rows.clone(), &mut reads);
        }
        let mut queries = Vec::new();
        for (index, read) in reads.iter().enumerate() {
            if !spans.contains(&read.span) {
                break;
            }
            let next_pages = reads.get(index + 1).map_or(NO_SPAN, |next| &next.pages);
            if scratch.prefetched_span != read.pages[0].as_ptr().addr() {
                attention::prefetch(self.isa, &read.pages);
            }
            scratch.prefetched_span = next_pages[0].as_ptr().addr();
            queries.clear();
            for row in read.rows.clone() {
                queries.extend(self.queries(kv_head, read.span, row));
            }
            let first = (read.rows.start - rows.start) * row_length;
            let expanded = self.layer.is_latent.then(|| self.expand(read, &mut scratch.span));
            attention::attend(
                self.isa,
                self.layer.format,
                [expanded.as_ref().unwrap_or(&read.pages), next_pages],
                &queries,
                &mut partials[first..][..read.rows.len() * row_length],
                &mut scratch.partials,
            );
        }
    }

    /// Lays out a span of latents as keys and values.
    fn expand<'b>(&self, read: &SharedSpan<'_>, memory: &'b mut Vec<CacheLine>) -> KvSpan<'b> {
        let (key_dim, value_dim) = (self.layer.heads.head_dim, self.layer.value_dim);
        let lines = kv_page::expanded_lines(key_dim, value_dim);
        memory.resize(SPAN_PAGES * lines, [0; _]);
        for page in read.visible.clone() {
            kv_page::expand_latents(
                read.pages[page],
                key_dim,
                value_dim,
                &mut memory[page * lines..][..lines],
            );
        }
        std::array::from_fn(|page| &memory[page * lines..][..lines])
    }

    /// Adds to `reads` each run of `rows` that read the same pages in a span. Such rows belong to
    /// one chunk, or to sequences with a common prefix. A row that reads nothing there is left out.
    fn group_rows(
        &self,
        kv_head: usize,
        span: usize,
        mut rows: Range<usize>,
        reads: &mut Vec<SharedSpan<'a>>,
    ) {
        while !rows.is_empty() {
            // Of these, the pages that some row of the run attends to are known. They leave no gap.
            let mut pages: [PageId; SPAN_PAGES] = [0; _];
            let mut visible = 0..0;
            let mut end = rows.start;
            while end < rows.end {
                let keys = self.visible_keys(span, end);
                if keys.is_empty() {
                    break;
                }
                let own = keys.start / PAGE_TOKENS..keys.end.div_ceil(PAGE_TOKENS);
                let page_at =
                    |index| self.layer.page(self.rows[end].sequence, span * SPAN_PAGES + index);
                if end > rows.start {
                    let mut common = own.start.max(visible.start)..own.end.min(visible.end);
                    if common.is_empty() || common.any(|index| pages[index] != page_at(index)) {
                        break;
                    }
                    visible = own.start.min(visible.start)..own.end.max(visible.end);
                } else {
                    visible = own.clone();
                }
                own.for_each(|index| pages[index] = page_at(index));
                end += 1;
            }
            if end > rows.start {
                let pages = std::array::from_fn(|index| {
                    let page = pages[index.clamp(visible.start, visible.end - 1)];
                    &self.memory[self.layer.head_in_page(page, kv_head)]
                });
                reads.push(SharedSpan { span, rows: rows.start..end, pages, visible });
            }
            rows.start = end.max(rows.start + 1);
        }
    }

    /// Returns the spans from the first to the last that any of `rows` attends to.
    fn spans(&self, rows: &[Row<'_>]) -> Range<usize> {
        let slots = rows.iter().map(|row| row.slot);
        let first_key = (slots.clone().min().unwrap_or(0) + 1).saturating_sub(self.layer.window);
        first_key / SPAN_TOKENS..slots.max().unwrap_or(0) / SPAN_TOKENS + 1
    }

    /// Returns the tokens of a span that a row attends to, counted from the start of the span.
    fn visible_keys(&self, span: usize, row: usize) -> Range<usize> {
        let span_start = span * SPAN_TOKENS;
        let in_span = |slot: usize| slot.clamp(span_start, span_start + SPAN_TOKENS) - span_start;
        let end = self.rows[row].slot + 1;
        in_span(end.saturating_sub(self.layer.window))..in_span(end)
    }

    /// Returns a row's queries that share one KV head.
    fn queries(&self, kv_head: usize, span: usize, row: usize) -> impl Iterator<Item = Query<'a>> {
        let heads = self.layer.heads;
        let group_size = heads.group_size();
        let start = self.first_query + kv_head * group_size * heads.head_dim;
        let keys = self.visible_keys(span, row);
        let vectors = self.queries.row(row)[start..].chunks_exact(heads.head_dim).take(group_size);
        let score_cap = self.score_cap;
        vectors.map(move |vector| Query { vector, keys: keys.clone(), score_cap })
    }
}
