//! One layer's attention for a step: storing keys and values, and sharing the rest among threads.
//!
//! A sequence's keys are taken in *spans* of 128 tokens. Each span gives a query a *partial*
//! result, and a query's partials are merged from the first span to the last, as in FlashDecoding.
//! Spans are fixed by position, so the result is the same however the work is split.

use std::ops::Range;

use despina_engine::{PAGE_TOKENS, PageId, Row};
use despina_models::spec::AttentionHeads;

use super::kv_memory::KvLayer;
use crate::{
    compute_pool::{ComputePool, ThreadScratch},
    kernels::{
        attention::{self, KvSpan, MAX_TILE_QUERIES, Query, SPAN_PAGES, SPAN_TOKENS, Vector},
        kv_page,
    },
    memory::grow_to,
    packing::STRIP,
    simd::{CacheLine, Isa, LANES},
};

/// More rows than this in one task gain little from sharing the keys that they load.
const MAX_TILE_ROWS: usize = 16;
/// With fewer tasks than this for each thread, some threads would stand idle.
const TASKS_PER_THREAD: usize = 4;

/// Stands for the next span when there is none to prefetch.
const NO_SPAN: &KvSpan<'_> = &[&[]; SPAN_PAGES];

/// Where the parts of a row of the QKV buffer start, and where the row ends. The queries come
/// first, and each part is padded to whole strips.
pub struct QkvOffsets {
    pub keys: usize,
    pub values: usize,
    pub end: usize,
}

impl QkvOffsets {
    pub fn new(heads: AttentionHeads) -> Self {
        let keys = heads.query_size().next_multiple_of(STRIP);
        let kv_width = heads.kv_size().next_multiple_of(STRIP);
        Self { keys, values: keys + kv_width, end: keys + 2 * kv_width }
    }
}

/// Copies each row's keys and values from `qkv` to its slot. Each KV head is one task.
pub fn store_kv(
    pool: &mut ComputePool,
    layer: &KvLayer,
    rows: &[Row<'_>],
    qkv: &[f32],
    memory: &mut [CacheLine],
) {
    let isa = pool.isa;
    let head_dim = layer.heads.head_dim;
    let offsets = QkvOffsets::new(layer.heads);
    let page_of = |row: &Row<'_>| row.sequence.pages[row.slot / PAGE_TOKENS];
    let store_head = |kv_head: usize, row: &Row<'_>, qkv: &[f32], page: &mut [CacheLine]| {
        let key_and_value = [offsets.keys, offsets.values]
            .map(|start| &qkv[start + kv_head * head_dim..][..head_dim]);
        kv_page::store(isa, layer.format, page, row.slot % PAGE_TOKENS, key_and_value);
    };
    if let [row] = rows {
        // One row is too little work to be worth a phase.
        for kv_head in 0..layer.heads.kv_heads {
            store_head(kv_head, row, qkv, &mut memory[layer.head_in_page(page_of(row), kv_head)]);
        }
        return;
    }
    pool.threads.for_each_column_block(
        &mut pool.scratch,
        memory,
        layer.page_lines,
        layer.lines_in_page(),
        layer.head_lines,
        |_, kv_head, mut pages| {
            for (row, qkv) in rows.iter().zip(qkv.chunks_exact(offsets.end)) {
                store_head(kv_head, row, qkv, pages.row(page_of(row) as usize));
            }
        },
    );
}

/// What one layer's attention reads.
pub struct LayerAttention<'a> {
    pub isa: Isa,
    pub layer: KvLayer,
    /// How many tokens a row attends to, itself included.
    pub window: usize,
    /// All of KV memory.
    pub memory: &'a [CacheLine],
    pub rows: &'a [Row<'a>],
    /// The QKV buffer, whose rows [`QkvOffsets`] describes.
    pub qkv: &'a [f32],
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

    /// Merges one row's partials, and writes its output for one query head after another. `total`
    /// is scratch memory.
    pub fn finish_row(
        &self,
        split: WorkSplit,
        partials: &[Vector],
        row: usize,
        total: &mut Vec<Vector>,
        output: &mut [f32],
    ) {
        let WorkSplit { tile_rows, tiles, span_tasks, row_length } = split;
        let heads = self.layer.heads;
        let group_size = heads.group_size();
        let length = attention::partial_length(heads.head_dim);
        let outputs = output.chunks_exact_mut(heads.head_dim).take(heads.query_heads);
        for (head, output) in outputs.enumerate() {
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
            attention::finish(total, output);
        }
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
        let span_tasks =
            if tiles * heads.kv_heads < wanted_tasks { count_spans(self.rows) } else { 1 };
        let row_length = heads.group_size() * attention::partial_length(heads.head_dim);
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
        let spans = if takes_one_span {
            let span = task % span_tasks;
            span..span + 1
        } else {
            0..count_spans(&self.rows[rows.clone()])
        };
        let partial_length = attention::partial_length(self.layer.heads.head_dim);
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
            attention::attend(
                self.isa,
                self.layer.format,
                [&read.pages, next_pages],
                &queries,
                &mut partials[first..][..read.rows.len() * row_length],
                &mut scratch.partials,
            );
        }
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
            // The pages of each row in the run are a prefix of these.
            let mut longest: &[PageId] = &[];
            let mut end = rows.start;
            while end < rows.end {
                let keys = self.visible_keys(span, end);
                if keys.is_empty() {
                    break;
                }
                let span_pages = &self.rows[end].sequence.pages[span * SPAN_PAGES..];
                let pages = &span_pages[..keys.end.div_ceil(PAGE_TOKENS)];
                if pages.iter().zip(longest).any(|(own, other)| own != other) {
                    break;
                }
                if pages.len() > longest.len() {
                    longest = pages;
                }
                end += 1;
            }
            if let Some(last_page) = longest.last() {
                let pages = std::array::from_fn(|index| {
                    let page = *longest.get(index).unwrap_or(last_page);
                    &self.memory[self.layer.head_in_page(page, kv_head)]
                });
                reads.push(SharedSpan { span, rows: rows.start..end, pages });
            }
            rows.start = end.max(rows.start + 1);
        }
    }

    /// Returns the tokens of a span that a row attends to, counted from the start of the span.
    fn visible_keys(&self, span: usize, row: usize) -> Range<usize> {
        let span_start = span * SPAN_TOKENS;
        let in_span = |slot: usize| slot.clamp(span_start, span_start + SPAN_TOKENS) - span_start;
        let end = self.rows[row].slot + 1;
        in_span(end.saturating_sub(self.window))..in_span(end)
    }

    /// Returns a row's queries that share one KV head.
    fn queries(&self, kv_head: usize, span: usize, row: usize) -> impl Iterator<Item = Query<'a>> {
        let heads = self.layer.heads;
        let group_size = heads.group_size();
        let start = row * QkvOffsets::new(heads).end + kv_head * group_size * heads.head_dim;
        let keys = self.visible_keys(span, row);
        let vectors = self.qkv[start..].chunks_exact(heads.head_dim).take(group_size);
        vectors.map(move |vector| Query { vector, keys: keys.clone() })
    }
}

/// Returns the number of spans in the longest of the rows' sequences.
fn count_spans(rows: &[Row<'_>]) -> usize {
    rows.iter().map(|row| row.slot / SPAN_TOKENS + 1).max().unwrap_or(0)
}
