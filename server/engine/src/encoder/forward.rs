//! The forward pass of an encoder.
//!
//! Between one attention and the next, each row is on its own. So with enough rows, each thread takes
//! a block of them through all four products, and the block stays in its cache. With few rows, the
//! threads share each product, so that the weights are read only once.

use std::panic::{AssertUnwindSafe, catch_unwind};

use despina_tensor::{Error, Result};

use super::{
    EncoderCheckpoint, EncoderShape, Text,
    attention::{Head, Scratch},
    shape::Family,
    weights::{Layer, Norm, Weights},
};
use crate::{
    crew::{Crew, Product, first},
    kernels,
    simd::Isa,
    threads::Threads,
    weights::{BLOCK, Linear, STRIP},
};

/// Under the first, a block does too little with each weight. Over the second, it leaves the cache.
const BLOCK_ROWS: [usize; 2] = [24, 96];

pub struct Encoder {
    pub shape: EncoderShape,
    weights: Weights,
    shared: Desk,
    /// One for each thread, with a crew of that thread alone.
    own: Vec<Desk>,
    residual: Vec<f32>,
    qkv: Vec<f32>,
    /// Attention's results: for each head, a row for each query.
    mixed: Vec<f32>,
}

/// A crew, and the memory for one block.
#[repr(align(128))]
struct Desk {
    crew: Crew,
    input: Vec<f32>,
    wide: Vec<f32>,
    attention: Scratch,
}

/// Some rows of a step.
struct Block<'a> {
    first: usize,
    residual: &'a mut [f32],
    qkv: &'a mut [f32],
}

/// What every block of a stage reads.
struct Stage<'a> {
    shape: &'a EncoderShape,
    weights: &'a Weights,
    /// Each row's token, position and type.
    rows: &'a [[usize; 3]],
    mixed: &'a [f32],
    /// The layer to finish, or else the tokens are looked up. The next one's attention is prepared.
    layer: Option<usize>,
}

impl Encoder {
    /// With `quantize`, the layers' matrices become Q8_0.
    pub fn load(
        checkpoint: EncoderCheckpoint,
        isa: Isa,
        threads: usize,
        quantize: bool,
    ) -> Result<Self> {
        let desk = |count| {
            let threads = Threads::start(count)
                .map_err(|error| Error::unavailable(format!("cannot start a thread: {error}")))?;
            let (input, wide, attention) = Default::default();
            Ok::<_, Error>(Desk { crew: Crew::new(isa, threads), input, wide, attention })
        };
        let mut shared = desk(threads)?;
        let weights = Weights::load(&checkpoint, quantize, &mut shared.crew.threads)?;
        let own = (0..shared.crew.threads.count()).map(|_| desk(1)).collect::<Result<_>>()?;
        let (residual, qkv, mixed) = Default::default();
        Ok(Self { shape: checkpoint.shape, weights, shared, own, residual, qkv, mixed })
    }

    pub fn weight_bytes(&self) -> usize {
        self.weights.arena.byte_size() + self.weights.words.byte_size()
    }

    /// The architecture, and the format of its matrices.
    pub fn describe(&self) -> String {
        format!("{} {:?}", self.shape.name, self.weights.format)
    }

    /// Gives the last states of each text in turn, a row for each token or with `first_only` for the
    /// first. Each text must have 1 to `context` tokens, all of them in the vocabulary.
    pub fn run(
        &mut self,
        texts: &[Text<'_>],
        first_only: bool,
    ) -> Result<impl Iterator<Item = &[f32]>> {
        let rows = catch_unwind(AssertUnwindSafe(|| self.compute(texts, first_only)))
            .map_err(|_| Error::internal("the engine panicked; the log has the details"))?;
        let (hidden, rows) =
            (self.shape.hidden, self.residual.chunks(width(&self.shape)).take(rows));
        Ok(rows.map(move |row| &row[..hidden]))
    }

    fn compute(&mut self, texts: &[Text<'_>], first_only: bool) -> usize {
        let rows = Vec::from_iter(texts.iter().flat_map(|text| describe_rows(&self.shape, text)));
        let (mut count, width) = (rows.len(), width(&self.shape));
        self.stage(&rows, count, None);
        for layer in 0..self.shape.layers {
            let is_narrowed = first_only && layer + 1 == self.shape.layers;
            self.attend(texts, count, is_narrowed);
            if is_narrowed {
                let mut from = 0;
                for (to, text) in texts.iter().enumerate() {
                    self.residual.copy_within(from * width..(from + 1) * width, to * width);
                    from += text.tokens.len();
                }
                count = texts.len();
            }
            self.stage(&rows, count, Some(layer));
        }
        count
    }

    fn attend(&mut self, texts: &[Text<'_>], rows: usize, first_only: bool) {
        let (width, size, isa) = (width(&self.shape), self.shape.head_size(), self.shared.crew.isa);
        let (mut mixed, mut tasks) = (first(&mut self.mixed, rows * self.shape.hidden), Vec::new());
        for head in 0..self.shape.heads {
            let distances = self.weights.distances.as_ref().map(|heads| &heads[head][..]);
            let mut rest = &self.qkv[..];
            for length in texts.iter().map(|text| text.tokens.len()) {
                let qkv = rest.split_off(..length * 3 * width).expect("it has every row");
                let results = mixed.split_off_mut(..if first_only { size } else { length * size });
                let head = Head { qkv, width, start: head * size, size, distances };
                tasks.push((head, results.expect("it has every row")));
            }
        }
        self.shared.crew.threads.chunks(&mut self.own, &mut tasks, 1, |desk, _, task| {
            let (head, results) = &mut task[0];
            head.attend(isa, &mut desk.attention, results);
        });
    }

    fn stage(&mut self, rows: &[[usize; 3]], count: usize, layer: Option<usize>) {
        let Self { shape, weights, shared, own, residual, qkv, mixed } = self;
        let (width, threads) = (width(shape), own.len());
        let mixed = first(mixed, count * shape.hidden);
        let stage = Stage { shape, weights, rows, mixed, layer };
        let is_apart = count >= threads * BLOCK_ROWS[0];
        let blocks =
            count.div_ceil(BLOCK_ROWS[1]).next_multiple_of(if is_apart { threads } else { 1 });
        let height = count.div_ceil(blocks.max(1)).max(1);
        let parts = (first(residual, count * width).chunks_mut(height * width))
            .zip(first(qkv, count * 3 * width).chunks_mut(height * 3 * width));
        let blocks = (0..).step_by(height).zip(parts);
        let mut blocks =
            Vec::from_iter(blocks.map(|(first, (residual, qkv))| Block { first, residual, qkv }));
        if is_apart {
            let run = |desk: &mut Desk, _, block: &mut [Block<'_>]| stage.run(desk, &mut block[0]);
            shared.crew.threads.chunks(own, &mut blocks, 1, run);
        } else {
            blocks.iter_mut().for_each(|block| stage.run(shared, block));
        }
    }
}

/// The length of a row of the residual, whose padding stays zero.
fn width(shape: &EncoderShape) -> usize {
    shape.hidden.next_multiple_of(BLOCK)
}

fn describe_rows<'a>(
    shape: &'a EncoderShape,
    text: &'a Text<'_>,
) -> impl Iterator<Item = [usize; 3]> {
    let mut counted = shape.padding;
    text.tokens.iter().enumerate().map(move |(at, &token)| {
        let is_padding = token as usize == shape.padding;
        counted += usize::from(!is_padding);
        let position = match shape.family {
            Family::Bert => at,
            _ if is_padding => shape.padding,
            _ => counted,
        };
        let kind = text.types.get(at).filter(|_| shape.types > 1).map_or(0, |&kind| kind.into());
        [token as usize, position, kind]
    })
}

impl Stage<'_> {
    fn run(&self, desk: &mut Desk, block: &mut Block<'_>) {
        let layers = &self.weights.layers;
        let next = layers.get(self.layer.map_or(0, |layer| layer + 1));
        match self.layer.map(|layer| &layers[layer]) {
            Some(layer) => {
                self.finish(desk, block, layer, next.map_or(&layer.output, |next| &next.qkv))
            }
            None => self.embed(desk, block),
        }
        if let Some(Layer { qkv: linear, output: next, .. }) = next {
            self.take_in(desk, linear, block.residual);
            let product = Product { arena: &self.weights.arena, linear, input: &desk.input, next };
            desk.crew.multiply(product, block.qkv, STRIP, |from, to| to.copy_from_slice(from));
        }
    }

    fn embed(&self, desk: &mut Desk, block: &mut Block<'_>) {
        let (Weights { words, positions, types, norm, .. }, hidden) =
            (self.weights, self.shape.hidden);
        desk.crew.rows(block.residual, width(self.shape), |local, at, row| {
            let ([token, position, kind], row) = (self.rows[block.first + at], &mut row[..hidden]);
            words.copy(token, row);
            let others = types.iter().map(|types| (types, kind)).chain([(positions, position)]);
            for (table, index) in others {
                table.copy(index, first(&mut local.row, hidden));
                kernels::add(row, &local.row);
            }
        });
        self.standardize(desk, norm, block.residual);
    }

    fn finish(&self, desk: &mut Desk, block: &mut Block<'_>, layer: &Layer, next: &Linear) {
        let (shape, arena, isa) = (self.shape, &self.weights.arena, desk.crew.isa);
        let (rows, size) = (block.residual.len() / width(shape), shape.head_size());
        let accumulate = |from: &[f32], to: &mut [f32]| kernels::add(to, from);
        let Layer { output, up, down, .. } = layer;
        desk.crew.prepare(output, rows, &mut desk.input, |local, at| {
            let heads = self.mixed.chunks_exact(self.mixed.len() / shape.heads);
            for (head, to) in heads.zip(local.row.chunks_exact_mut(size)) {
                to.copy_from_slice(&head[(block.first + at) * size..][..size]);
            }
        });
        let product = Product { arena, linear: output, input: &desk.input, next: up };
        desk.crew.multiply(product, block.residual, STRIP, accumulate);
        self.standardize(desk, &layer.attention_norm, block.residual);

        self.take_in(desk, up, block.residual);
        let wide = first(&mut desk.wide, rows * down.row_length());
        let product = Product { arena, linear: up, input: &desk.input, next: down };
        desk.crew.multiply(product, wide, down.input.block_length(), |from, to| {
            kernels::activate(isa, shape.activation, down.input, from, to);
        });
        let product = Product { arena, linear: down, input: wide, next };
        desk.crew.multiply(product, block.residual, STRIP, accumulate);
        self.standardize(desk, &layer.feed_norm, block.residual);
    }

    fn standardize(&self, desk: &mut Desk, [scales, shifts]: &Norm, residual: &mut [f32]) {
        let (isa, epsilon) = (desk.crew.isa, self.shape.epsilon);
        desk.crew.rows(residual, width(self.shape), |_, _, row| {
            kernels::standardize(isa, row, scales, shifts, epsilon);
        });
    }

    /// Makes the residual the input of `linear`.
    fn take_in(&self, desk: &mut Desk, linear: &Linear, residual: &[f32]) {
        let width = width(self.shape);
        desk.crew.prepare(linear, residual.len() / width, &mut desk.input, |local, at| {
            local.row.copy_from_slice(&residual[at * width..][..width]);
        });
    }
}
