//! Turns a batch into the lists that the kernels read.

use despina_engine::{Draw, PageId, PageTable, Row, RowInput};

use super::Model;
use crate::{
    kernels::{self, NONE, recurrent::Chunk},
    step::{AttentionWork, Run, Section, StepData},
};

/// The size and the place of each of a step's lists. A pass sees nothing else of its batch, so two
/// steps of the same shape have the same launches, and one graph serves both.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct StepShape {
    pub all: RowSet,
    /// The rows that want logits, unless that is all of them. There may be none.
    pub wanted: Option<RowSet>,
    pub chunks: Section,
    /// It has an entry for each wanted row, unless no token is drawn.
    pub draws: Section,
    /// Its count is left at 0, since no launch depends on it.
    pub tables: Section,
}

/// Some rows, and the attention that they need.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct RowSet {
    pub rows: Section,
    /// The work of each class of attention layers.
    pub attention: Vec<AttentionWork>,
}

/// The page tables of a step's sequences, and the lists of their recurrent states' pages.
#[derive(Default)]
struct Tables(Vec<u32>);

impl StepShape {
    /// Replaces `data` with the lists for these rows. `draws` has an element for each wanted row.
    pub fn describe(
        model: &Model,
        rows: &[Row<'_>],
        draws: &[Option<Draw>],
        data: &mut StepData,
    ) -> Self {
        let mut tables = Tables::default();
        let mut described = Vec::with_capacity(rows.len());
        let mut runs = Vec::new();
        let mut wanted_runs = Vec::new();
        let mut wanted_rows = 0;
        let mut chunks = Vec::new();
        for chunk in rows.chunk_by(|row, next| row.chunk == next.chunk) {
            let first_row = described.len();
            let groups = tables.add_groups(chunk[0].sequence, model);
            described.extend(
                (first_row..).zip(chunk).map(|(index, row)| describe_row(row, index, groups)),
            );
            let run = Run {
                first_row,
                rows: chunk.len(),
                first_slot: chunk[0].slot,
                groups,
                is_bidirectional: false,
            };
            runs.push(run);
            // The wanted rows of a chunk are its last.
            if let Some(first) = chunk.iter().position(Row::is_wanted) {
                let rows = chunk.len() - first;
                wanted_runs.push(Run {
                    first_row: wanted_rows,
                    rows,
                    first_slot: chunk[first].slot,
                    ..run
                });
                wanted_rows += rows;
            }
            if !model.kv_plan.states.is_empty() {
                chunks.push(tables.add_states(chunk, first_row));
            }
        }

        data.clear();
        let all = RowSet::new(model, &described, &runs, &tables, data);
        let wanted = (wanted_rows < rows.len()).then(|| {
            described.retain(|row| rows[row.origin as usize].is_wanted());
            RowSet::new(model, &described, &wanted_runs, &tables, data)
        });
        let chunks = data.push(&chunks);
        let mut kernel_draws = Vec::new();
        if draws.iter().any(Option::is_some) {
            kernel_draws.extend(draws.iter().map(|draw| kernels::draw::Draw::new(draw.as_ref())));
        }
        let draws = data.push(&kernel_draws);
        // The tables come last, since their length changes from step to step.
        let mut tables = data.push(&tables.0);
        tables.count = 0;
        Self { all, wanted, chunks, draws, tables }
    }

    pub fn wanted_rows(&self) -> usize {
        self.wanted.as_ref().unwrap_or(&self.all).rows.count
    }
}

impl RowSet {
    fn new(
        model: &Model,
        rows: &[kernels::Row],
        runs: &[Run],
        tables: &Tables,
        data: &mut StepData,
    ) -> Self {
        let multiprocessors = model.kernels.gpu.multiprocessors;
        let rows = data.push(rows);
        let classes = model.kv_plan.classes.iter();
        Self {
            rows,
            attention: classes
                .map(|class| class.plan(runs, &tables.0, multiprocessors, data))
                .collect(),
        }
    }
}

fn describe_row(row: &Row<'_>, index: usize, groups: usize) -> kernels::Row {
    let RowInput::Token(token) = row.input;
    kernels::Row {
        token,
        position: row.position as u32,
        token_type: 0,
        slot: row.slot as u32,
        origin: index as u32,
        groups: groups as u32,
        uses_long_rope: row.sequence.uses_long_rope.into(),
    }
}

impl Tables {
    /// Adds some entries, and returns the place of the first.
    fn add(&mut self, entries: &[u32]) -> u32 {
        let place = self.0.len() as u32;
        self.0.extend_from_slice(entries);
        place
    }

    /// Adds the pages of each of a sequence's KV groups. Returns the place of an entry for each group,
    /// which says where the pages of its block 0 would be.
    fn add_groups(&mut self, sequence: &PageTable, model: &Model) -> usize {
        let first_entry = self.0.len();
        self.0.resize(first_entry + sequence.groups.len(), 0);
        for (index, (group, sizes)) in
            sequence.groups.iter().zip(&model.kv_plan.geometry.groups).enumerate()
        {
            let (first_block, pages): (_, &[PageId]) = group.held_pages();
            self.0[first_entry + index] =
                self.add(pages).wrapping_sub((first_block * sizes.block_pages) as u32);
        }
        first_entry
    }

    /// Adds the pages of the recurrent state and of the checkpoints of one chunk's sequence.
    fn add_states(&mut self, chunk: &[Row<'_>], first_row: usize) -> Chunk {
        let sequence = chunk[0].sequence;
        let checkpoints: Vec<_> = (sequence.new_checkpoints.iter())
            .flat_map(|checkpoint| [checkpoint.tokens as u32, self.add(&checkpoint.pages)])
            .collect();
        Chunk {
            first_row: first_row as u32,
            rows: chunk.len() as u32,
            confirmed_rows: chunk.iter().filter(|row| !row.is_draft()).count() as u32,
            first_slot: chunk[0].slot as u32,
            live_pages: self.add(&sequence.state),
            resumed_pages: sequence
                .resumed_checkpoint
                .as_ref()
                .map_or(NONE, |pages| self.add(pages)),
            checkpoints: self.add(&checkpoints),
            checkpoint_count: sequence.new_checkpoints.len() as u32,
        }
    }
}
