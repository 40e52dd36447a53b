//! Gives each strip of each matrix its place in the arena, and then fills them all at once.

use despina_tensor::Result;

use super::{
    Arena, BLOCK, Format, Linear, Quantize, STRIP, Spacing, arena::Slot, linear::Part, pack::pack,
};
use crate::{
    files::{Stored, Tensors},
    kernels::Input,
    simd::Line,
    threads::Threads,
};

pub struct Layout<'a> {
    tensors: &'a Tensors,
    /// For the matrices that are placed from now on.
    pub quantize: Option<Quantize>,
    orders: Vec<Order<'a>>,
    /// Of each format's strips so far.
    blocks: [usize; Format::ALL.len()],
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
    slot: Slot,
}

impl<'a> Layout<'a> {
    pub fn new(tensors: &'a Tensors, quantize: Option<Quantize>) -> Self {
        Self { tensors, quantize, orders: Vec::new(), blocks: Default::default() }
    }

    /// A `stem` is a name without its `.weight`.
    pub fn vector(&mut self, stem: &str, length: usize) -> Result<Vec<f32>> {
        self.tensors.get(&format!("{stem}.weight"), &[length])?.vector()
    }

    pub fn matrix(&mut self, stem: &str, outputs: usize, inputs: usize) -> Result<Matrix<'a>> {
        let stored = self.tensors.get(&format!("{stem}.weight"), &[outputs, inputs])?;
        let bias = Some(format!("{stem}.bias"))
            .filter(|name| self.tensors.0.contains_key(name))
            .map(|name| self.tensors.get(&name, &[outputs])?.vector());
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
    /// `other_bytes` is the size of the model's weights that are no matrices of this layout.
    pub fn fill(self, threads: &mut Threads, other_bytes: usize) -> Result<(Arena, Format)> {
        let slots = Vec::from_iter(self.orders.iter().map(|order| order.slot));
        let mut arena = Arena::new(&slots, other_bytes)?;
        let mut strips = arena.divide(&slots);
        let mut outcomes = vec![Ok(()); threads.count()];
        threads.chunks(&mut outcomes, &mut strips, 1, |outcome, at, strip| {
            if outcome.is_ok() {
                *outcome = self.orders[at].carry_out(&mut strip[0]);
            }
        });
        outcomes.into_iter().collect::<Result<()>>()?;
        let count = |format| self.orders.iter().filter(|order| order.slot.format == format).count();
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
        let input = match self.quantize.is_none() && matrices.iter().any(is_float) {
            true => Input::Floats,
            false => Input::Quantized,
        };
        let blocks = matrices[0].stored.dims[1].div_ceil(BLOCK);
        let mut linear = Linear { input, blocks, task_strips, strips: Vec::new() };
        for (which, number) in strips {
            let matrix = &matrices[which];
            // All of a product takes one form of input, so in a mixture the integers become floats.
            let format = match (input, is_float(matrix)) {
                (_, true) if self.quantize == Some(Quantize::Q4_0) => Format::Q4_0,
                (Input::Quantized, true) => Format::Q8_0,
                (Input::Floats, false) => Format::F32,
                _ => matrix.stored.format,
            };
            let columns = number * STRIP..matrix.stored.dims[0].min((number + 1) * STRIP);
            let rows: Vec<_> = columns.map(|column| matrix.row(column)).collect();
            let bias = matrix.bias.as_ref().map(|bias| {
                Box::new(std::array::from_fn(|at| rows.get(at).map_or(0.0, |&row| bias[row])))
            });
            let slot = Slot { format, first: self.blocks[format as usize], blocks };
            self.blocks[format as usize] += blocks;
            linear.strips.push(Part { slot, bias });
            self.orders.push(Order { stored: matrix.stored, rows, slot });
        }
        linear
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
    fn carry_out(&self, pieces: &mut [&mut [Line]]) -> Result<()> {
        let (stored, row_bytes) = (self.stored, self.stored.row_bytes());
        let first = self.rows.iter().min().copied().unwrap_or(0);
        let last = self.rows.iter().max().copied().unwrap_or(0);
        let mut bytes = vec![0; (last + 1 - first) * row_bytes];
        stored.read(first, &mut bytes)?;
        let mut floats = vec![0.0; stored.dims[1].next_multiple_of(BLOCK)];
        let mut strip = vec![[0; 64]; Spacing::alone(self.slot.format, self.slot.blocks).1];
        for (column, row) in self.rows.iter().enumerate() {
            let row = &bytes[(row - first) * row_bytes..][..row_bytes];
            pack(stored.format, row, self.slot.format, &mut strip, column, &mut floats);
        }
        let mut rest = &strip[..];
        for piece in pieces {
            piece.copy_from_slice(rest.split_off(..piece.len()).expect("they are its pieces"));
        }
        Ok(())
    }
}
