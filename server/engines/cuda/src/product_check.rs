//! Checks every tile of the matrix product for one weight format against the host, on seeded input.

use bytemuck::cast_slice;
use despina_models::{
    files::{Tensors, WeightFormat, dequantize_row},
    spec::Projection,
};
use despina_tensor::{Error, Result};
use fastrand::Rng;

use crate::{
    driver::{Gpu, PinnedBuffer, Stream},
    kernels::{
        Kernels, Rows,
        matmul::{Epilogue, Input, ProductRows, Tile},
        rows::PrepareArgs,
    },
    memory::{self, Partition},
    weights::{WeightPlan, start_threads},
};

/// The outputs and the rows reach every warp of the largest tile, and fill no tile exactly.
const OUTPUTS: usize = 270;
const ROWS: usize = 131;
/// The inputs go round the longest ring of stages. Small tiles get few rows, which keeps that quick.
const INPUTS: usize = 2304;
/// An output may be off by this share of the root mean square of its row's outputs. Rounding the
/// operands gives less than a tenth of it, and one wrong product in each output gives twice as much.
const TOLERANCE: f32 = 0.01;
/// The host computes one in so many outputs of each row. All are compared between the tiles.
const HOST_STRIDE: usize = 13;

/// Returns an error that says what differed, unless all tiles give the same bits and those are right.
pub fn check(gpu: &Gpu, format: WeightFormat) -> Result<()> {
    let mut rng = Rng::with_seed(format as u64);
    let stored: Vec<_> = (0..OUTPUTS).map(|_| seeded_row(format, &mut rng)).collect();
    let inputs: Vec<_> = (0..ROWS * INPUTS).map(|_| rng.f32() - 0.5).collect();
    let results = multiply(gpu, format, stored.concat(), &inputs)?;
    let failure = |tile: Tile, finding: String| {
        let Tile { outputs, rows, .. } = tile;
        Err(Error::internal(format!(
            "a {format:?} product in tiles of {outputs} by {rows} {finding}"
        )))
    };

    let (reference_tile, reference) =
        results.iter().max_by_key(|(_, outputs)| outputs.len()).expect("there are tiles");
    for (tile, outputs) in &results {
        if outputs.iter().zip(reference).any(|(own, other)| own.to_bits() != other.to_bits()) {
            return failure(*tile, "has other bits than in other tiles".to_owned());
        }
    }
    let mut weights = vec![0.0; INPUTS];
    for (output, stored) in stored.iter().enumerate() {
        dequantize_row(format, stored, &mut weights);
        // The inputs have a variance of 1/12.
        let typical = (dot(&weights, &weights) / 12.0).sqrt();
        let rows = inputs.chunks(INPUTS).zip(reference.chunks(OUTPUTS));
        for (input, outputs) in rows.skip(output % HOST_STRIDE).step_by(HOST_STRIDE) {
            let expected = dot(input, &weights);
            let is_close = (outputs[output] - expected).abs() <= TOLERANCE * typical;
            if !is_close {
                return failure(
                    *reference_tile,
                    format!("gives {} in place of {expected}", outputs[output]),
                );
            }
        }
    }
    Ok(())
}

/// Returns each tile's outputs, for as many of the first rows as it was given.
fn multiply(
    gpu: &Gpu,
    format: WeightFormat,
    stored: Vec<u8>,
    inputs: &[f32],
) -> Result<Vec<(Tile, Vec<f32>)>> {
    let device = gpu.device();
    let mut tensors = Tensors::default();
    tensors.insert_bytes("matrix.weight", &[OUTPUTS, INPUTS], format, stored);
    let projection = Projection::new("matrix".to_owned(), INPUTS, OUTPUTS, false);
    let (weights, _) = WeightPlan::load(gpu, &tensors, &start_threads(1)?, |plan, partition| {
        plan.add_concatenated(partition, [&projection], None)
    })?;
    let matrix = &weights.matrices[0];
    let segment = &matrix.segments[0];
    let width = matrix.width();
    let tiles: Vec<_> = segment.kernels.tiles().collect();
    let (buffers, (source, prepared, targets)) = Partition::allocate(device, |partition| {
        let source = Rows::new(partition.take::<f32>(inputs.len()), INPUTS);
        let prepared = Input {
            values: partition.take::<u16>(inputs.len()),
            scales: partition.take::<f32>(ROWS),
        };
        let targets: Vec<_> = tiles.iter().map(|_| partition.take::<f32>(ROWS * width)).collect();
        (source, prepared, targets)
    })?;
    memory::write(&buffers, source.values, inputs)?;

    let kernels = Kernels::load(gpu)?;
    let mut pinned = PinnedBuffer::new(device, ROWS * width)?;
    let stream = Stream::new(device)?;
    let rows_of = |tile: &Tile| ROWS.min(tile.rows + 3);
    let mut recorder = kernels.recorder();
    let most_rows = tiles.iter().map(rows_of).max().unwrap_or(0);
    recorder.prepare(most_rows, PrepareArgs::new(source, INPUTS, prepared));
    for (tile, &target) in tiles.iter().zip(&targets) {
        let store = Epilogue::store(Rows::new(target, width));
        recorder.matmul_with_tile(
            *tile,
            matrix,
            segment,
            prepared,
            ProductRows::Dense(rows_of(tile)),
            store,
        );
    }
    stream.launch(&recorder.launches)?;
    let mut results = Vec::new();
    for (tile, target) in tiles.into_iter().zip(targets) {
        let range = target.range_in::<f32>(&buffers, rows_of(&tile) * width);
        let outputs: &[f32] = cast_slice(stream.download(&buffers, &[range], &mut pinned)?);
        results
            .push((tile, outputs.chunks(width).flat_map(|row| &row[..OUTPUTS]).copied().collect()));
    }
    Ok(results)
}

/// Returns a stored row whose weights are finite, and have like magnitudes.
fn seeded_row(format: WeightFormat, rng: &mut Rng) -> Vec<u8> {
    let unit = format.storage_unit();
    let mut row = vec![0; INPUTS / unit.weights * unit.byte_size];
    let mut weights = vec![0.0; unit.weights];
    // Any bytes are a unit of some weights, so each is drawn until its weights will do.
    for bytes in row.chunks_mut(unit.byte_size) {
        loop {
            rng.fill(bytes);
            if format.is_float() {
                // No byte stays an 8-bit NaN. The last holds the sign and the high bits of the
                // exponent, of a weight or of the scale of 8-bit weights.
                bytes.iter_mut().filter(|byte| **byte & 0x7f == 0x7f).for_each(|byte| *byte -= 1);
                bytes[unit.byte_size - 1] = bytes[unit.byte_size - 1] & 0x81 | 0x3e;
                break;
            }
            dequantize_row(format, bytes, &mut weights);
            if (0.1..1000.0).contains(&dot(&weights, &weights).sqrt()) {
                break;
            }
        }
    }
    row
}

fn dot(left: &[f32], right: &[f32]) -> f32 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}
