//! The forward pass of a decoder, over the rows of one step.

use crate::{
    KvFormat, Shape, Token,
    attention::{Attention, Offsets},
    crew::{Crew, Product, first},
    kernels::{self, attention::Floats},
    pages::Page,
    simd::{Isa, Line},
    threads::Threads,
    weights::{Arena, BLOCK, Layer, Linear, STRIP, Weights},
};

/// One token of a step.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub position: usize,
    pub pages: &'a [Page],
    /// Its logits are given after those of the row before it, on the same thread.
    pub is_guess: bool,
}

pub struct Decoder {
    pub shape: Shape,
    pub weights: Weights,
    crew: Crew,
    buffers: Buffers,
}

/// Each has a row for each token, and keeps the size of the largest step.
#[derive(Default)]
struct Buffers {
    residual: Vec<f32>,
    angles: Vec<f32>,
    /// The next product's input, and the input of the down projection.
    input: Vec<f32>,
    wide: Vec<f32>,
    qkv: Vec<f32>,
    partials: Vec<Floats>,
    logits: Vec<f32>,
}

impl Decoder {
    pub fn new(shape: Shape, weights: Weights, isa: Isa, threads: Threads) -> Self {
        Self { shape, weights, crew: Crew::new(isa, threads), buffers: Buffers::default() }
    }

    /// Stores each row's keys and values, and gives the logits of the `wanted` rows, by their
    /// place in that ascending list.
    pub fn run(
        &mut self,
        tokens: &[Token],
        mut rows: Vec<Row<'_>>,
        wanted: &[usize],
        memory: &mut [Line],
        on_logits: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        let Self { shape, weights, crew, buffers } = self;
        let mut pass = Pass { shape, weights, arena: &weights.arena, crew, buffers };
        pass.embed(tokens, &rows);
        for (number, layer) in weights.layers.iter().enumerate() {
            let next = weights.layers.get(number + 1).map(|layer| &layer.qkv);
            pass.project(number, layer, &rows, memory);
            if next.is_none() {
                // The other rows have given their last keys and values, and are done.
                if wanted.is_empty() {
                    return;
                }
                rows = pass.keep(&rows, wanted);
            }
            pass.attend(number, layer, &rows, memory);
            pass.feed_forward(layer, rows.len(), next.unwrap_or(&weights.head));
        }
        pass.predict(&rows, on_logits);
    }
}

struct Pass<'a> {
    shape: &'a Shape,
    weights: &'a Weights,
    arena: &'a Arena,
    crew: &'a mut Crew,
    buffers: &'a mut Buffers,
}

impl Pass<'_> {
    /// The length of a row of the residual, whose padding stays zero.
    fn width(&self) -> usize {
        self.shape.hidden.next_multiple_of(BLOCK)
    }

    fn embed(&mut self, tokens: &[Token], rows: &[Row<'_>]) {
        let (width, size) = (self.width(), self.shape.head_size);
        let residual = first(&mut self.buffers.residual, rows.len() * width);
        self.crew.rows(residual, width, |_, at, row| {
            self.weights.embeddings.column(self.arena, tokens[at] as usize, row);
        });
        let angles = first(&mut self.buffers.angles, rows.len() * size);
        self.crew.rows(angles, size, |_, at, row| self.shape.rope.angles(rows[at].position, row));
    }

    /// Computes the queries, and stores the keys and values.
    fn project(&mut self, number: usize, layer: &Layer, rows: &[Row<'_>], memory: &mut [Line]) {
        let (shape, isa, offsets) = (self.shape, self.crew.isa, Offsets::of(self.shape));
        self.normalize(&layer.attention_norm, &layer.qkv, rows.len());
        let Buffers { input, qkv, angles, .. } = &mut *self.buffers;
        let (qkv, size) = (first(qkv, rows.len() * offsets.end), shape.head_size);
        let product = Product { arena: self.arena, linear: &layer.qkv, input, next: &layer.output };
        self.crew.multiply(product, qkv, STRIP, |from, to| to.copy_from_slice(from));
        self.crew.rows(qkv, offsets.end, |_, at, row| {
            let (queries, keys) = row.split_at_mut(offsets.keys);
            let sides = [
                (&mut queries[..shape.heads * size], (size as f32).sqrt().recip()),
                (&mut keys[..shape.kv_heads * size], 1.0),
            ];
            for (side, (heads, scale)) in sides.into_iter().enumerate() {
                if let Some(norms) = &layer.head_norms {
                    for head in heads.chunks_exact_mut(size) {
                        kernels::normalize(isa, head, &norms[side], shape.epsilon);
                    }
                }
                kernels::rotate(isa, heads, &angles[at * size..][..size], scale);
                if shape.kv_format == KvFormat::Int8 {
                    kernels::page::spread(isa, heads, size);
                }
            }
        });
        let attention = Attention { isa, shape, layer: number, rows, qkv };
        attention.store(&mut self.crew.threads, &mut self.crew.locals, memory);
    }

    fn keep<'r>(&mut self, rows: &[Row<'r>], wanted: &[usize]) -> Vec<Row<'r>> {
        let (width, qkv_width) = (self.width(), Offsets::of(self.shape).end);
        for (to, &from) in wanted.iter().enumerate() {
            self.buffers.residual.copy_within(from * width..(from + 1) * width, to * width);
            self.buffers.qkv.copy_within(from * qkv_width..(from + 1) * qkv_width, to * qkv_width);
        }
        wanted.iter().map(|&at| rows[at]).collect()
    }

    fn attend(&mut self, number: usize, layer: &Layer, rows: &[Row<'_>], memory: &[Line]) {
        let (width, crew) = (self.width(), &mut *self.crew);
        let Buffers { input, qkv, partials, residual, .. } = &mut *self.buffers;
        let attention = Attention { isa: crew.isa, shape: self.shape, layer: number, rows, qkv };
        let division = attention.attend(&mut crew.threads, &mut crew.locals, memory, partials);
        crew.prepare(&layer.output, rows.len(), input, |local, at| {
            attention.finish(division, partials, at, &mut local.partials, &mut local.row);
        });
        let product =
            Product { arena: self.arena, linear: &layer.output, input, next: &layer.gate_up };
        crew.multiply(product, &mut residual[..rows.len() * width], STRIP, accumulate);
    }

    fn feed_forward(&mut self, layer: &Layer, rows: usize, next: &Linear) {
        self.normalize(&layer.feed_norm, &layer.gate_up, rows);
        let (width, arena, isa, down) = (self.width(), self.arena, self.crew.isa, &layer.down);
        let Buffers { input, wide, residual, .. } = &mut *self.buffers;
        let wide = first(wide, rows * down.row_length());
        let product = Product { arena, linear: &layer.gate_up, input, next: down };
        self.crew.multiply(product, wide, down.input.block_length(), |from, to| {
            kernels::prepare(isa, down.input, from, to);
        });
        let product = Product { arena, linear: down, input: wide, next };
        self.crew.multiply(product, &mut residual[..rows * width], STRIP, accumulate);
    }

    fn predict(&mut self, rows: &[Row<'_>], on_logits: impl Fn(usize, &mut [f32]) + Sync) {
        let Weights { norm, head, layers, .. } = self.weights;
        self.normalize(norm, head, rows.len());
        let (width, vocabulary) = (head.tasks() * STRIP, self.shape.vocabulary);
        let Buffers { input, logits, .. } = &mut *self.buffers;
        let mut logits = first(logits, rows.len() * width);
        let product = Product { arena: self.arena, linear: head, input, next: &layers[0].qkv };
        self.crew.multiply(product, logits, STRIP, |from, to| to.copy_from_slice(from));
        let Crew { threads, locals, .. } = self.crew;
        let (mut runs, mut start) = (Vec::new(), 0);
        for run in rows.chunk_by(|_, next| next.is_guess) {
            runs.push((
                start,
                logits.split_off_mut(..run.len() * width).expect("it has every row"),
            ));
            start += run.len();
        }
        threads.chunks(locals, &mut runs, 1, |_, _, run| {
            let (start, logits) = &mut run[0];
            for (at, row) in (*start..).zip(logits.chunks_exact_mut(width)) {
                on_logits(at, &mut row[..vocabulary]);
            }
        });
    }

    /// Makes the normalised residual the input of `linear`.
    fn normalize(&mut self, weights: &[f32], linear: &Linear, rows: usize) {
        let (width, isa, epsilon) = (self.width(), self.crew.isa, self.shape.epsilon);
        let Buffers { input, residual, .. } = &mut *self.buffers;
        self.crew.prepare(linear, rows, input, |local, at| {
            local.row.copy_from_slice(&residual[at * width..][..width]);
            kernels::normalize(isa, &mut local.row, weights, epsilon);
        });
    }
}

fn accumulate(from: &[f32], to: &mut [f32]) {
    kernels::add(to, from);
}
