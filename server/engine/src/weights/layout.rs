//! Gives each strip of each matrix its place in the arena, and then fills them all at once.

use std::collections::BTreeSet;

use bytemuck::cast_slice_mut;
use despina_tensor::{Error, Quoted, Result};
use memmap2::MmapMut;

use super::{BLOCK, Format, Linear, STRIP, linear::Strip, pack::pack};
use crate::{Checkpoint, files::Stored, kernels::Input, simd::Line, threads::Threads};

/// In a Hugging Face folder, and in GGUF.
pub type Name = [&'static str; 2];

pub struct Layout<'a> {
    /// The layer that names are looked up in.
    pub layer: Option<usize>,
    checkpoint: &'a Checkpoint,
    quantize: bool,
    used: BTreeSet<String>,
    /// In the arena's order.
    orders: Vec<Order<'a>>,
}

pub struct Matrix<'a> {
    stored: &'a Stored,
    bias: Option<Vec<f32>>,
    /// The size of a head whose two halves are stored a row of each by turns.
    pub interleaved_head: Option<usize>,
}

/// What goes into one strip.
struct Order<'a> {
    stored: &'a Stored,
    /// The stored row of each column.
    rows: Vec<usize>,
    strip: Strip,
}

impl<'a> Layout<'a> {
    pub fn new(checkpoint: &'a Checkpoint, quantize: bool) -> Self {
        Self { layer: None, checkpoint, quantize, used: BTreeSet::new(), orders: Vec::new() }
    }

    pub fn find(&self, name: Name) -> Option<&'a Stored> {
        self.checkpoint.tensors.0.get(&self.spell(name, "weight"))
    }

    pub fn vector(&mut self, name: Name, length: usize) -> Result<Vec<f32>> {
        self.take(self.spell(name, "weight"), &[length])?.vector()
    }

    pub fn matrix(&mut self, name: Name, outputs: usize, inputs: usize) -> Result<Matrix<'a>> {
        let stored = self.take(self.spell(name, "weight"), &[outputs, inputs])?;
        let bias = Some(self.spell(name, "bias"))
            .filter(|name| self.checkpoint.tensors.0.contains_key(name))
            .map(|name| self.take(name, &[outputs])?.vector());
        Ok(Matrix { stored, bias: bias.transpose()?, interleaved_head: None })
    }

    /// One product from matrices with the same input, each after the other.
    pub fn join(&mut self, matrices: Vec<Matrix<'a>>) -> Linear {
        let strips = (matrices.iter().enumerate())
            .flat_map(|(which, matrix)| (0..matrix.strips()).map(move |strip| (which, strip)));
        self.place(&matrices, strips, 1)
    }

    /// One product from matrices of the same shape, with a strip of each by turns.
    pub fn alternate(&mut self, matrices: Vec<Matrix<'a>>) -> Linear {
        let count = matrices.len();
        let strips = (0..matrices[0].strips() * count).map(|at| (at % count, at / count));
        self.place(&matrices, strips, count)
    }

    /// Reads and packs every matrix. Gives the arena, and the format of most of its strips.
    pub fn fill(self, threads: &mut Threads) -> Result<(MmapMut, Format)> {
        self.refuse_unused()?;
        let byte_size = self.end() * size_of::<Line>();
        let mut arena = super::reserve(byte_size).map_err(|error| {
            Error::unavailable(format!(
                "cannot allocate {byte_size} bytes for the weights: {error}"
            ))
        })?;
        let mut rest: &mut [Line] = cast_slice_mut(&mut arena);
        let mut strips: Vec<_> = (self.orders.iter())
            .map(|order| {
                rest.split_off_mut(..order.strip.lines.len()).expect("the arena holds all")
            })
            .collect();
        let mut outcomes = vec![Ok(()); threads.count()];
        threads.chunks(&mut outcomes, &mut strips, 1, |outcome, at, strip| {
            if outcome.is_ok() {
                *outcome = self.orders[at].carry_out(strip[0]);
            }
        });
        outcomes.into_iter().collect::<Result<()>>()?;
        let count =
            |format| self.orders.iter().filter(|order| order.strip.format == format).count();
        let format = Format::ALL.into_iter().map(|(_, format)| format).max_by_key(|&at| count(at));
        Ok((arena, format.unwrap_or(Format::F32)))
    }

    fn place(
        &mut self,
        matrices: &[Matrix<'a>],
        strips: impl Iterator<Item = (usize, usize)>,
        task_strips: usize,
    ) -> Linear {
        let is_float = |matrix: &Matrix<'_>| matrix.stored.format.integers().is_none();
        let input = match !self.quantize && matrices.iter().any(is_float) {
            true => Input::Floats,
            false => Input::Quantized,
        };
        let blocks = matrices[0].stored.dims[1].div_ceil(BLOCK);
        let mut linear = Linear { input, blocks, task_strips, strips: Vec::new() };
        for (which, number) in strips {
            let matrix = &matrices[which];
            // All of a product takes one form of input, so in a mixture the integers become floats.
            let format = match (input, is_float(matrix)) {
                (Input::Quantized, true) => Format::Q8_0,
                (Input::Floats, false) => Format::F32,
                _ => matrix.stored.format,
            };
            let columns = number * STRIP..matrix.stored.dims[0].min((number + 1) * STRIP);
            let rows: Vec<_> = columns.map(|column| matrix.row(column)).collect();
            let bias = matrix.bias.as_ref().map(|bias| {
                Box::new(std::array::from_fn(|at| rows.get(at).map_or(0.0, |&row| bias[row])))
            });
            let lines = self.end()..self.end() + format.strip_lines(blocks);
            let strip = Strip { lines, format, bias };
            linear.strips.push(strip.clone());
            self.orders.push(Order { stored: matrix.stored, rows, strip });
        }
        linear
    }

    fn end(&self) -> usize {
        self.orders.last().map_or(0, |order| order.strip.lines.end)
    }

    fn spell(&self, [folder, gguf]: Name, kind: &str) -> String {
        match (self.checkpoint.metadata.is_some(), self.layer) {
            (true, Some(layer)) => format!("blk.{layer}.{gguf}.{kind}"),
            (true, None) => format!("{gguf}.{kind}"),
            (false, Some(layer)) => format!("model.layers.{layer}.{folder}.{kind}"),
            (false, None) if folder == "lm_head" => format!("{folder}.{kind}"),
            (false, None) => format!("model.{folder}.{kind}"),
        }
    }

    fn take(&mut self, name: String, dims: &[usize]) -> Result<&'a Stored> {
        let stored = self.checkpoint.tensors.get(&name, dims);
        self.used.insert(name);
        stored
    }

    /// A weight that we would leave out means a model that we would get wrong.
    fn refuse_unused(&self) -> Result<()> {
        let is_spare = |name: &str| {
            ["lm_head.weight", "output.weight", "rope_freqs.weight"].contains(&name)
                || name.ends_with(".inv_freq")
        };
        let mut names = self.checkpoint.tensors.0.keys();
        match names.find(|name| !self.used.contains(*name) && !is_spare(name)) {
            Some(name) => Err(Error::invalid(format!(
                "the weights hold {}, which has no place in a {} model of {} layers",
                Quoted(name),
                self.checkpoint.shape.architecture.name,
                self.checkpoint.shape.windows.len()
            ))),
            None => Ok(()),
        }
    }
}

impl Matrix<'_> {
    fn strips(&self) -> usize {
        self.stored.dims[0].div_ceil(STRIP)
    }

    fn row(&self, column: usize) -> usize {
        self.interleaved_head.map_or(column, |size| {
            let (within, half) = (column % size, size / 2);
            column - within + within % half * 2 + within / half
        })
    }
}

impl Order<'_> {
    fn carry_out(&self, strip: &mut [Line]) -> Result<()> {
        let (stored, row_bytes) = (self.stored, self.stored.row_bytes());
        let first = self.rows.iter().min().copied().unwrap_or(0);
        let last = self.rows.iter().max().copied().unwrap_or(0);
        let mut bytes = vec![0; (last + 1 - first) * row_bytes];
        stored.read(first, &mut bytes)?;
        let mut floats = vec![0.0; stored.dims[1].next_multiple_of(BLOCK)];
        for (column, row) in self.rows.iter().enumerate() {
            let row = &bytes[(row - first) * row_bytes..][..row_bytes];
            pack(stored.format, row, self.strip.format, strip, column, &mut floats);
        }
        Ok(())
    }
}
