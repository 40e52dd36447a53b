//! Quantised weights in safetensors files, whose scales are tensors of their own. This module pairs
//! the two, and joins them as rows are read.

use despina_tensor::{Error, Quoted, Result};

use super::{
    BLOCK, StoredQuantization, StoredTensor, WeightFormat,
    blocks::{e4m3_to_f32, power_of_two},
    dequantize_row,
    safetensors::{Entries, Entry},
    weight_file::{FileRange, invalid_file},
};

/// How the names end of scales that bear only on FP8 activations and caches, which we never use.
const ACTIVATION_SCALES: [&str; 6] =
    [".activation_scale", "_activation_scale", ".input_scale", ".k_scale", ".v_scale", ".kv_scale"];

/// The scales of a tensor. Each matrix in the tensor has a grid of them, with one for each block.
pub struct SeparateScales {
    pub data: FileRange,
    /// The format of a scale, or `None` for a byte that holds only an exponent.
    format: Option<WeightFormat>,
    /// The rows and the columns of weights that share a scale. The last blocks may be smaller.
    pub block_size: [usize; 2],
    /// The rows of weights that one grid covers.
    matrix_rows: usize,
}

/// Takes the quantised weights and their scales out of `entries`. Returns each pair as one tensor,
/// or as the error for whoever asks for it.
pub fn take_pairs(
    entries: &mut Entries,
    quantization: StoredQuantization,
) -> Vec<(String, Result<StoredTensor>)> {
    let mut pairs = Vec::new();
    match quantization {
        StoredQuantization::None => {}
        StoredQuantization::Mxfp4 => {
            let packed = entries.extract_if(.., |name, _| name.ends_with("_blocks"));
            for (name, blocks) in packed.collect::<Vec<_>>() {
                let name = name.strip_suffix("_blocks").expect("it was chosen by this ending");
                let scales = entries.remove(&format!("{name}_scales"));
                pairs.push((name.to_owned(), pair_mxfp4(name, blocks, scales)));
            }
        }
        StoredQuantization::Fp8 { block_size } => {
            entries.retain(|name, _| !ACTIVATION_SCALES.iter().any(|end| name.ends_with(end)));
            let floats = entries.extract_if(.., |_, entry| entry.dtype == "F8_E4M3");
            for (name, weights) in floats.collect::<Vec<_>>() {
                // Whichever name a scale has, it multiplies the weights.
                let mut names = ["_scale_inv", "_scale"].iter().map(|end| format!("{name}{end}"));
                let scales = names.find_map(|name| entries.remove(&name));
                let tensor = pair_fp8(&name, weights, scales, block_size);
                pairs.push((name, tensor));
            }
        }
    }
    pairs
}

/// The blocks have the shape `[.., rows, blocks, 16]`, and the scales `[.., rows, blocks]`.
fn pair_mxfp4(name: &str, blocks: Entry, scales: Option<Entry>) -> Result<StoredTensor> {
    let scales = scales.ok_or_else(|| missing_scales(name, &blocks, "_scales"))?;
    let fits = blocks.dtype == "U8"
        && scales.holds_exponents()
        && scales.shape.len() >= 2
        && !scales.shape.contains(&0)
        && blocks.shape.split_last() == Some((&(BLOCK / 2), &scales.shape[..]));
    if !fits {
        return Err(mismatch(name, &blocks, &scales, "MXFP4 has a byte of scale for 16 bytes"));
    }
    let mut dims = scales.shape;
    *dims.last_mut().expect("it has two dimensions") *= BLOCK;
    let scales =
        SeparateScales { data: scales.data, format: None, block_size: [1, BLOCK], matrix_rows: 1 };
    let tensor = StoredTensor::new(blocks.data, dims, WeightFormat::MXFP4);
    Ok(StoredTensor { scales: Some(scales), ..tensor })
}

fn pair_fp8(
    name: &str,
    weights: Entry,
    scales: Option<Entry>,
    configured: [usize; 2],
) -> Result<StoredTensor> {
    let scales = scales.ok_or_else(|| missing_scales(name, &weights, "_scale_inv"))?;
    let scale_format = scales.float_format();
    let layout = fp8_layout(&weights.shape, &scales.shape, configured)
        .filter(|_| scale_format.is_some() || scales.holds_exponents());
    let Some((block_size, matrix_rows)) = layout else {
        let rule = format!("FP8 has a float for each block of {configured:?}, row or matrix");
        return Err(mismatch(name, &weights, &scales, &rule));
    };
    // A unit of `F8_E4M3` has one scale, so narrower blocks are decoded as they are read.
    let width = block_size[1];
    let fits_units = width.is_multiple_of(WeightFormat::F8_E4M3.storage_unit().weights)
        || weights.shape.last().is_some_and(|&columns| columns <= width);
    let format = if fits_units { WeightFormat::F8_E4M3 } else { WeightFormat::F32 };
    let scales =
        SeparateScales { data: scales.data, format: scale_format, block_size, matrix_rows };
    let tensor = StoredTensor::new(weights.data, weights.shape, format);
    Ok(StoredTensor { scales: Some(scales), ..tensor })
}

/// Returns the size of a block and the rows that one grid covers, if the shapes fit each other.
fn fp8_layout(
    weights: &[usize],
    scales: &[usize],
    configured: [usize; 2],
) -> Option<([usize; 2], usize)> {
    let (matrices, &[rows, columns]) = weights.split_last_chunk()?;
    if weights.contains(&0) || scales.contains(&0) {
        return None;
    }
    if scales.iter().all(|&dim| dim == 1) {
        let all_rows = matrices.iter().product::<usize>() * rows;
        return Some(([all_rows, columns], all_rows));
    }
    let grid = match *scales.strip_prefix(matrices)? {
        [] => [1, 1],
        [grid_rows] => [grid_rows, 1],
        [grid_rows, grid_columns] => [grid_rows, grid_columns],
        _ => return None,
    };
    if grid == [rows.div_ceil(configured[0]), columns.div_ceil(configured[1])] {
        return Some((configured, rows));
    }
    // As in `transformers`, any other grid must divide the matrix evenly.
    let divides = rows.is_multiple_of(grid[0]) && columns.is_multiple_of(grid[1]);
    divides.then(|| ([rows / grid[0], columns / grid[1]], rows))
}

fn missing_scales(name: &str, weights: &Entry, ending: &str) -> Error {
    let scales = format!("{name}{ending}");
    let problem =
        format!("the weights lack the scales {}; check that they are whole", Quoted(&scales));
    invalid_file(weights.data.path(), problem)
}

fn mismatch(name: &str, weights: &Entry, scales: &Entry, rule: &str) -> Error {
    let describe = |entry: &Entry| format!("{} of shape {:?}", Quoted(&entry.dtype), entry.shape);
    let problem = format!(
        "{} is {}, and its scales are {}; {rule}",
        Quoted(name),
        describe(weights),
        describe(scales)
    );
    invalid_file(weights.data.path(), problem)
}

impl SeparateScales {
    /// Does the work of [`StoredTensor::read_rows`] for the tensor that these scales belong to.
    #[inline]
    pub fn read_rows(
        &self,
        tensor: &StoredTensor,
        first_row: usize,
        rows: &mut [u8],
    ) -> Result<()> {
        let count = rows.len() / tensor.row_bytes();
        if count == 0 {
            return Ok(());
        }
        let columns = tensor.columns();
        let is_mxfp4 = tensor.format == WeightFormat::MXFP4;
        let stored_row_bytes = if is_mxfp4 { columns / 2 } else { columns };
        let mut weights = vec![0; count * stored_row_bytes];
        tensor.data.read_at(first_row * stored_row_bytes, &mut weights)?;

        let scale_bytes = self.format.map_or(1, |format| format.storage_unit().byte_size);
        let grid_columns = columns.div_ceil(self.block_size[1]);
        let first_grid_row = self.grid_row(first_row);
        let grid_rows = self.grid_row(first_row + count - 1) + 1 - first_grid_row;
        let mut stored_scales = vec![0; grid_rows * grid_columns * scale_bytes];
        self.data.read_at(first_grid_row * grid_columns * scale_bytes, &mut stored_scales)?;
        if is_mxfp4 {
            join_mxfp4(&weights, &stored_scales, rows);
            return Ok(());
        }

        let scales = self.decode(&stored_scales, grid_rows * grid_columns);
        let pairs = weights.chunks(columns).zip(rows.chunks_mut(tensor.row_bytes()));
        for (row, (weights, joined)) in (first_row..).zip(pairs) {
            let scales = &scales[(self.grid_row(row) - first_grid_row) * grid_columns..];
            join_fp8(weights, |column| scales[column / self.block_size[1]], tensor.format, joined);
        }
        Ok(())
    }

    /// Returns the row of scales for a row of weights. Both are counted through all matrices.
    #[inline]
    fn grid_row(&self, row: usize) -> usize {
        let height = self.block_size[0];
        row / self.matrix_rows * self.matrix_rows.div_ceil(height) + row % self.matrix_rows / height
    }

    #[inline]
    fn decode(&self, stored: &[u8], count: usize) -> Vec<f32> {
        let Some(format) = self.format else {
            return stored.iter().map(|&byte| power_of_two(i32::from(byte) - 127)).collect();
        };
        let mut scales = vec![0.0; count];
        dequantize_row(format, stored, &mut scales);
        scales
    }
}

/// Writes GGUF's blocks. A byte of those holds weights that are 16 apart, where a byte of a
/// safetensors file holds two neighbours.
#[inline]
fn join_mxfp4(weights: &[u8], exponents: &[u8], joined: &mut [u8]) {
    let stored = weights.as_chunks::<16>().0.iter().zip(exponents);
    for (block, (bytes, &exponent)) in joined.as_chunks_mut::<17>().0.iter_mut().zip(stored) {
        block[0] = exponent;
        for pair in 0..8 {
            block[1 + 2 * pair] = bytes[pair] & 15 | bytes[8 + pair] << 4;
            block[2 + 2 * pair] = bytes[pair] >> 4 | bytes[8 + pair] & 0xf0;
        }
    }
}

/// Writes one row in `format`, which is `F8_E4M3` or `F32`.
#[inline]
fn join_fp8(
    weights: &[u8],
    scale_of_column: impl Fn(usize) -> f32,
    format: WeightFormat,
    joined: &mut [u8],
) {
    let unit = format.storage_unit();
    let units = weights.chunks(unit.weights).zip(joined.chunks_mut(unit.byte_size));
    for (index, (weights, joined)) in units.enumerate() {
        let scale = scale_of_column(index * unit.weights);
        if format == WeightFormat::F32 {
            joined.copy_from_slice(&(e4m3_to_f32(weights[0]) * scale).to_le_bytes());
        } else {
            joined[..weights.len()].copy_from_slice(weights);
            joined[weights.len()..unit.weights].fill(0);
            joined[unit.weights..].copy_from_slice(&scale.to_le_bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, json};

    use super::*;
    use crate::files::{Tensors, safetensors};

    /// Opens a file of tensors, each of which is given as its name, type, shape and bytes.
    fn open(quantization: StoredQuantization, stored: &[(&str, &str, &[usize], &[u8])]) -> Tensors {
        let mut header = Map::new();
        let mut data = Vec::new();
        for &(name, dtype, shape, bytes) in stored {
            let offsets = [data.len(), data.len() + bytes.len()];
            let info = json!({"dtype": dtype, "shape": shape, "data_offsets": offsets});
            header.insert(name.to_owned(), info);
            data.extend(bytes);
        }
        let header = json!(header).to_string();
        let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("model.safetensors"), file).unwrap();
        safetensors::open(folder.path(), quantization).unwrap()
    }

    /// Checks every range of a tensor's rows against `weight_at(row, column)`.
    #[track_caller]
    fn check_rows(tensors: &Tensors, dims: [usize; 3], weight_at: impl Fn(usize, usize) -> f32) {
        assert_eq!(tensors.names().collect::<Vec<_>>(), ["w"]);
        let tensor = tensors.get("w", &dims).unwrap();
        let [experts, rows, columns] = dims;
        for first in 0..experts * rows {
            for count in 1..=experts * rows - first {
                let mut values = vec![0.0; count * columns];
                tensor.read_row_values(first, &mut values).unwrap();
                for (index, &value) in values.iter().enumerate() {
                    assert_eq!(value, weight_at(first + index / columns, index % columns));
                }
            }
        }
    }

    #[test]
    fn any_rows_of_mxfp4_experts_can_be_read() {
        let blocks: Vec<u8> = (0..2 * 3 * 32).map(|index| (index * 37) as u8).collect();
        let exponents: Vec<u8> = (120..132).collect();
        let tensors = open(
            StoredQuantization::Mxfp4,
            &[
                ("w_blocks", "U8", &[2, 3, 2, 16], &blocks),
                ("w_scales", "U8", &[2, 3, 2], &exponents),
            ],
        );
        check_rows(&tensors, [2, 3, 64], |row, column| {
            let nibble = usize::from(blocks[row * 32 + column / 2] >> (column % 2 * 4) & 15);
            let magnitude = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][nibble % 8];
            let scale = 2f32.powi(i32::from(exponents[row * 2 + column / 32]) - 127);
            [1.0, -1.0][nibble / 8] * magnitude * scale
        });
    }

    #[test]
    fn each_fp8_expert_has_its_own_scales() {
        const DIMS: [usize; 3] = [2, 3, 130];
        let floats: Vec<u8> = (0..2 * 3 * 130).map(|index| (index % 127) as u8).collect();
        let check = |shape: &[usize], scale_index: fn(usize, usize) -> usize| {
            let exponents: Vec<u8> = (127..).take(shape.iter().product()).collect();
            let tensors = open(
                StoredQuantization::Fp8 { block_size: [2, 128] },
                &[("w", "F8_E4M3", &DIMS, &floats), ("w_scale_inv", "F8_E8M0", shape, &exponents)],
            );
            check_rows(&tensors, DIMS, |row, column| {
                e4m3_to_f32(floats[row * 130 + column]) * (1 << scale_index(row, column)) as f32
            });
        };
        check(&[2, 2, 2], |row, column| [0, 0, 2, 4, 4, 6][row] + column / 128);
        check(&[2, 3, 1], |row, _| row);
        check(&[2, 1, 2], |row, column| row / 3 * 2 + column / 65);
        check(&[2], |row, _| row / 3);
        check(&[], |_, _| 0);
    }

    #[test]
    fn a_digest_covers_the_scales() {
        let digest = |exponent: u8| {
            let stored: [(_, _, &[usize], &[u8]); 2] = [
                ("w_blocks", "U8", &[1, 1, 16], &[1; 16]),
                ("w_scales", "U8", &[1, 1], &[exponent]),
            ];
            open(StoredQuantization::Mxfp4, &stored).digest(&()).unwrap()
        };
        assert_ne!(digest(127), digest(128));
    }
}
