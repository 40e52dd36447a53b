//! Divides a step's attention into tasks. Any division gives the same bits.
//!
//! A task usually folds all spans of its queries. Where that would leave most of the GPU idle, as
//! with a few sequences that generate, the spans are *split* among several tasks, and then merged.

use super::{Section, StepData};
use crate::kernels::{
    NONE,
    attention::{AttentionTask, SECTION_SPANS, SPAN_KEYS, SplitQuery, TASK_QUERIES},
};

/// Each multiprocessor should get about so many blocks.
const BLOCKS_PER_MULTIPROCESSOR: usize = 4;
/// Up to this share of the spans for a task, each span gets a partial. Above it, each section does.
const MAX_SPANS_APART: u32 = 2;
/// There is room for so many partials of a whole row, unless they take more than
/// [`MAX_PARTIALS_LENGTH`]. Queries for whose partials there is no room are not split.
const ROW_PARTIALS: usize = 8192;
const MAX_PARTIALS_LENGTH: usize = 32 << 20;

/// All that the division depends on. Layers of one class share their tasks.
#[derive(Clone, Copy, PartialEq)]
pub struct AttentionClass {
    /// The layer's KV group.
    pub group: usize,
    /// The number of query heads that share a KV head.
    pub group_size: usize,
    pub window: usize,
    pub blocks_per_task: usize,
    pub partial_length: usize,
}

/// Consecutive rows of one sequence.
#[derive(Clone, Copy)]
pub struct Run {
    pub first_row: usize,
    pub rows: usize,
    pub first_slot: usize,
    /// Where the step's tables have an entry for each KV group of the sequence.
    pub groups: usize,
    /// Whether the rows are a whole text, in which each token sees all others.
    pub is_bidirectional: bool,
}

/// The lists that one class of layers works through.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct AttentionWork {
    pub tasks: Section,
    pub split_queries: Section,
}

/// Returns the number of F32 values that the buffer of partials has for these classes.
pub fn partials_length(classes: &[AttentionClass]) -> usize {
    classes.iter().map(|class| class.max_partials() * class.partial_length).max().unwrap_or(0)
}

impl AttentionClass {
    /// Adds the work for these runs to the step. Each list is filled up to a power of two, so that
    /// the same graph serves a sequence for long as it grows.
    pub fn plan(
        &self,
        runs: &[Run],
        tables: &[u32],
        multiprocessors: usize,
        data: &mut StepData,
    ) -> AttentionWork {
        let (mut tasks, mut split_queries) = self.divide(runs, tables, multiprocessors);
        tasks.resize(tasks.len().next_power_of_two(), AttentionTask::default());
        if !split_queries.is_empty() {
            split_queries.resize(split_queries.len().next_power_of_two(), SplitQuery::default());
        }
        AttentionWork { tasks: data.push(&tasks), split_queries: data.push(&split_queries) }
    }

    fn max_partials(&self) -> usize {
        (ROW_PARTIALS * self.group_size).min(MAX_PARTIALS_LENGTH / self.partial_length)
    }

    fn divide(
        &self,
        runs: &[Run],
        tables: &[u32],
        multiprocessors: usize,
    ) -> (Vec<AttentionTask>, Vec<SplitQuery>) {
        let spans_of = |task: &AttentionTask| task.end_span - task.first_span;
        let mut whole_tasks: Vec<_> =
            runs.iter().flat_map(|run| self.whole_tasks(run, tables)).collect();
        // The longest go first, so that none is still running when all others have ended.
        whole_tasks.sort_by_key(|task| std::cmp::Reverse(spans_of(task)));
        let all_spans: usize = whole_tasks.iter().map(|task| spans_of(task) as usize).sum();
        let fair_spans = (all_spans * self.blocks_per_task)
            .div_ceil(multiprocessors * BLOCKS_PER_MULTIPROCESSOR);

        let mut tasks = Vec::new();
        let mut split_queries = Vec::new();
        let mut used_partials = 0;
        for whole in whole_tasks {
            // The more queries a task has, the more its partials cost.
            let part_spans = (fair_spans as u32).max(whole.queries.div_ceil(16));
            let is_by_span = part_spans <= MAX_SPANS_APART;
            let unit_spans = if is_by_span { 1 } else { SECTION_SPANS };
            let units = whole.first_span / unit_spans..whole.end_span.div_ceil(unit_spans);
            let part_units = (part_spans / unit_spans).max(1);
            let partials = units.len() * whole.queries as usize;
            let is_long = spans_of(&whole) > (2 * part_spans).max(unit_spans);
            if !is_long || used_partials + partials > self.max_partials() {
                tasks.push(whole);
                continue;
            }
            let first_partial = used_partials as u32;
            used_partials += partials;
            tasks.extend(units.clone().step_by(part_units as usize).map(|unit| AttentionTask {
                first_span: whole.first_span.max(unit * unit_spans),
                end_span: whole.end_span.min((unit + part_units) * unit_spans),
                partials: first_partial + (unit - units.start) * whole.queries,
                unit_spans,
                ..whole
            }));
            split_queries.extend((0..whole.queries).map(|index| SplitQuery {
                query: whole.first_query + index,
                first_partial: first_partial + index,
                stride: whole.queries,
                count: units.len() as u32,
                first_span: if is_by_span { whole.first_span } else { NONE },
            }));
        }
        (tasks, split_queries)
    }

    /// Cuts a run's queries into tasks, each of which has all the spans that its queries see.
    fn whole_tasks(&self, run: &Run, tables: &[u32]) -> impl Iterator<Item = AttentionTask> {
        let end_query = (run.first_row + run.rows) * self.group_size;
        let slot_of = |query: usize| query / self.group_size - run.first_row + run.first_slot;
        (run.first_row * self.group_size..end_query).step_by(TASK_QUERIES).map(move |first_query| {
            let queries = TASK_QUERIES.min(end_query - first_query);
            let text_length = if run.is_bidirectional { run.rows } else { 0 };
            let first_key = (slot_of(first_query) + 1).saturating_sub(self.window);
            let end_key = text_length.max(slot_of(first_query + queries - 1) + 1);
            AttentionTask {
                first_query: first_query as u32,
                queries: queries as u32,
                slot_offset: run.first_slot.wrapping_sub(run.first_row) as u32,
                pages: tables[run.groups + self.group],
                first_span: (first_key / SPAN_KEYS) as u32,
                end_span: end_key.div_ceil(SPAN_KEYS) as u32,
                partials: NONE,
                unit_spans: SECTION_SPANS,
                text_length: text_length as u32,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use super::*;

    /// This is the shape of Llama 3 8B.
    const CLASS: AttentionClass = AttentionClass {
        group: 0,
        group_size: 4,
        window: usize::MAX,
        blocks_per_task: 8,
        partial_length: 1040,
    };

    /// Each chunk is its first slot and its number of rows.
    fn runs(chunks: &[(usize, usize)]) -> Vec<Run> {
        let mut end = 0;
        let run = |&(first_slot, rows): &(usize, usize)| {
            end += rows;
            Run { first_row: end - rows, rows, first_slot, groups: 0, is_bidirectional: false }
        };
        chunks.iter().map(run).collect()
    }

    #[test]
    fn spans_are_split_only_where_the_gpu_would_idle() {
        let counts = |chunks: &[(usize, usize)]| {
            let (tasks, split_queries) = CLASS.divide(&runs(chunks), &[0], 132);
            (tasks.len(), split_queries.len())
        };
        assert_eq!(counts(&[(1023, 1)]), (16, 4));
        assert_eq!(counts(&[(1023, 1); 64]), (64, 0));
        assert_eq!(counts(&[(0, 2048)]), (128, 0));
        // A long conversation stays split, even with 15 draft tokens.
        assert_eq!(counts(&[(131_000, 16)]), (64, 64));
    }

    #[test]
    fn each_query_gets_each_span_that_it_sees_once_and_partials_stay_apart() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..100 {
            let window = [5, 1500, usize::MAX][rng.usize(..3)];
            let partial_length = [66, MAX_PARTIALS_LENGTH / 300][rng.usize(..2)];
            let class =
                AttentionClass { group_size: rng.usize(1..80), window, partial_length, ..CLASS };
            let chunks: Vec<_> =
                (0..rng.usize(1..4)).map(|_| (rng.usize(..5000), rng.usize(1..5))).collect();
            let (tasks, split_queries) = class.divide(&runs(&chunks), &[0], rng.usize(1..200));

            let mut spans = BTreeMap::<_, Vec<_>>::new();
            let mut written = BTreeSet::new();
            for task in tasks {
                for (index, span) in (0..task.queries).flat_map(|index| {
                    (task.first_span..task.end_span).map(move |span| (index, span))
                }) {
                    let query = task.first_query + index;
                    spans.entry(query).or_default().push(span as usize);
                    if task.partials != NONE {
                        written.insert((
                            task.partials
                                + (span / task.unit_spans - task.first_span / task.unit_spans)
                                    * task.queries
                                + index,
                            query,
                        ));
                    }
                }
            }
            let slots = chunks.iter().flat_map(|&(first, rows)| first..first + rows);
            for (query, slot) in (0..).zip(slots.flat_map(|slot| vec![slot; class.group_size])) {
                let own = &spans[&query];
                assert!(own.windows(2).all(|pair| pair[0] + 1 == pair[1]));
                assert!(own[0] <= (slot + 1).saturating_sub(window) / SPAN_KEYS);
                assert!(own.contains(&(slot / SPAN_KEYS)));
            }
            let reads_of = |split: SplitQuery| {
                (0..split.count)
                    .map(move |span| (split.first_partial + span * split.stride, split.query))
            };
            assert_eq!(written, split_queries.into_iter().flat_map(reads_of).collect());
            assert!(written.len() <= class.max_partials());
            assert!((0..).zip(written).all(|(index, (partial, _))| partial == index));
        }
    }
}
