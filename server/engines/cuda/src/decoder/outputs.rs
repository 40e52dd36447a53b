//! Copies a step's tokens and logits to the host, and reports them.

use bytemuck::cast_slice_mut;
use despina_engine::{DeviceDraws, Draw, OnLogits, Row};
use despina_tensor::{Device, Result};
use rayon::prelude::*;

use super::{Model, buffers::BAND_ROWS};
use crate::driver::{PinnedBuffer, Stream};

/// The most rows whose logits the host holds at once.
const HOST_ROWS: usize = 32;

/// The host's side of a step's results.
pub struct Outputs {
    tokens: PinnedBuffer,
    logits: PinnedBuffer,
    /// They sample from the logits of the rows that the GPU does not draw for.
    threads: rayon::ThreadPool,
}

/// The wanted rows whose logits the GPU holds at once, and who is told of their results.
#[derive(Clone, Copy)]
pub struct Band<'a> {
    pub rows: &'a [&'a Row<'a>],
    /// The draw of each of the rows.
    pub draws: &'a [Option<Draw>],
    pub on_token: Option<&'a dyn DeviceDraws>,
    pub on_logits: OnLogits<'a>,
}

/// What is reported for one row.
struct Report<'a> {
    /// The row's index in its band.
    index: usize,
    logits: Option<&'a mut [f32]>,
}

impl Outputs {
    pub fn new(
        device: Device,
        vocab_size: usize,
        max_rows: usize,
        threads: rayon::ThreadPool,
    ) -> Result<Self> {
        Ok(Self {
            tokens: PinnedBuffer::new(device, BAND_ROWS)?,
            logits: PinnedBuffer::new(device, HOST_ROWS.min(max_rows) * vocab_size)?,
            threads,
        })
    }

    /// Waits for the stream's work, and then reports a band. Nothing is reported if that work failed.
    pub fn report(&mut self, model: &Model, stream: &Stream, band: Band<'_>) -> Result<()> {
        let Model { buffers, buffer_memory: memory, .. } = model;
        let vocab_size = model.program.vocab_size;
        let mut tokens: &[u32] = &[];
        if band.draws.iter().any(Option::is_some) {
            let range = buffers.tokens.range_in::<u32>(memory, band.rows.len());
            tokens = stream.download(memory, &[range], &mut self.tokens)?;
        }
        let deliver = |&mut Report { index, ref mut logits }: &mut Report<'_>| {
            let Row { chunk, slot, .. } = *band.rows[index];
            match (band.on_token.filter(|_| band.draws[index].is_some()), logits.take()) {
                (Some(receiver), logits) => {
                    let token = Some(tokens[index]).filter(|&token| (token as usize) < vocab_size);
                    receiver.on_token(chunk, slot, token, logits);
                }
                (None, logits) => (band.on_logits)(chunk, slot, logits.expect("they were copied")),
            }
        };

        let needs_logits =
            |&index: &usize| band.draws[index].as_ref().is_none_or(|draw| draw.needs_logits);
        for first in (0..band.rows.len()).step_by(HOST_ROWS) {
            let indices = first..band.rows.len().min(first + HOST_ROWS);
            let range_of = |index: usize| {
                let row = buffers.logits.values.at::<f32>(index * buffers.logits.stride as usize);
                row.range_in::<f32>(memory, vocab_size)
            };
            let ranges: Vec<_> = indices.clone().filter(needs_logits).map(range_of).collect();
            let words = if ranges.is_empty() {
                &mut []
            } else {
                stream.download(memory, &ranges, &mut self.logits)?
            };
            let mut logits = cast_slice_mut::<_, f32>(words).chunks_exact_mut(vocab_size);
            let mut reports: Vec<_> = indices
                .map(|index| Report {
                    index,
                    logits: needs_logits(&index).then(|| logits.next()).flatten(),
                })
                .collect();
            if ranges.len() < 2 {
                reports.iter_mut().for_each(deliver);
                continue;
            }
            // A row and the draft rows after it make one task, so that they are reported in order.
            let tasks = reports.par_chunk_by_mut(|_, next| band.rows[next.index].is_draft());
            self.threads.install(|| tasks.for_each(|task| task.iter_mut().for_each(deliver)));
        }
        Ok(())
    }
}
