//! The forward pass of a decoder, over the rows of one step.

use bytemuck::cast_slice;

use crate::{
    Shape, Token,
    attention::{Attention, Offsets},
    kernels::{
        self, Outputs,
        attention::{Floats, Halves},
    },
    pages::Page,
    simd::{Isa, Line},
    threads::Threads,
    weights::{BLOCK, Layer, Linear, STRIP, Weights},
};

/// Work on fewer rows than this takes less time than handing it over.
const ROWS_A_TASK: usize = 4;

/// One token of a step.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub position: usize,
    pub pages: &'a [Page],
}

pub struct Decoder {
    pub shape: Shape,
    pub weights: Weights,
    crew: Crew,
    buffers: Buffers,
}

struct Crew {
    isa: Isa,
    threads: Threads,
    locals: Vec<Local>,
}

/// One thread's scratch memory.
#[derive(Default)]
#[repr(align(128))]
pub struct Local {
    thread: usize,
    outputs: Vec<Outputs>,
    row: Vec<f32>,
    pub key: Vec<Halves>,
    pub partials: Vec<Floats>,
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
        let locals = (0..threads.count()).map(|thread| Local { thread, ..Local::default() });
        let crew = Crew { isa, locals: locals.collect(), threads };
        Self { shape, weights, crew, buffers: Buffers::default() }
    }

    /// Stores each row's keys and values, and gives the logits of the `wanted` rows, by their
    /// place in that ascending list.
    pub fn run(
        &mut self,
        tokens: &[Token],
        mut rows: Vec<Row<'_>>,
        wanted: &[usize],
        memory: &mut [Halves],
        on_logits: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        let Self { shape, weights, crew, buffers } = self;
        let mut pass = Pass { shape, weights, arena: cast_slice(&weights.arena), crew, buffers };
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
        pass.predict(rows.len(), on_logits);
    }
}

struct Pass<'a> {
    shape: &'a Shape,
    weights: &'a Weights,
    arena: &'a [Line],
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
    fn project(&mut self, number: usize, layer: &Layer, rows: &[Row<'_>], memory: &mut [Halves]) {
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

    fn attend(&mut self, number: usize, layer: &Layer, rows: &[Row<'_>], memory: &[Halves]) {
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

    fn predict(&mut self, rows: usize, on_logits: impl Fn(usize, &mut [f32]) + Sync) {
        let Weights { norm, head, layers, .. } = self.weights;
        self.normalize(norm, head, rows);
        let (width, vocabulary) = (head.tasks() * STRIP, self.shape.vocabulary);
        let Buffers { input, logits, .. } = &mut *self.buffers;
        let logits = first(logits, rows * width);
        let product = Product { arena: self.arena, linear: head, input, next: &layers[0].qkv };
        self.crew.multiply(product, logits, STRIP, |from, to| to.copy_from_slice(from));
        let Crew { threads, locals, .. } = self.crew;
        threads.chunks(locals, logits, width, |_, at, row| on_logits(at, &mut row[..vocabulary]));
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

struct Product<'a> {
    arena: &'a [Line],
    linear: &'a Linear,
    input: &'a [f32],
    /// The product after this one, whose first weights are fetched meanwhile.
    next: &'a Linear,
}

impl Crew {
    fn rows(
        &mut self,
        buffer: &mut [f32],
        length: usize,
        work: impl Fn(&mut Local, usize, &mut [f32]) + Sync,
    ) {
        self.threads.chunks(&mut self.locals, buffer, ROWS_A_TASK * length, |local, task, rows| {
            for (at, row) in (task * ROWS_A_TASK..).zip(rows.chunks_exact_mut(length)) {
                work(local, at, row);
            }
        });
    }

    /// Writes the input of `linear`. `fill` puts each row's values into the local's zeroed row.
    fn prepare(
        &mut self,
        linear: &Linear,
        rows: usize,
        input: &mut Vec<f32>,
        fill: impl Fn(&mut Local, usize) + Sync,
    ) {
        let (isa, length) = (self.isa, linear.row_length());
        self.rows(first(input, rows * length), length, |local, at, to| {
            local.row.clear();
            local.row.resize(linear.blocks * BLOCK, 0.0);
            fill(local, at);
            kernels::prepare(isa, linear.input, &local.row, to);
        });
    }

    /// `deliver` takes a task's outputs for one row to their `width` elements of `target`. Where a
    /// task has two strips, the first gates the second.
    fn multiply(
        &mut self,
        Product { arena, linear, input, next }: Product<'_>,
        target: &mut [f32],
        width: usize,
        deliver: impl Fn(&[f32], &mut [f32]) + Sync,
    ) {
        let (isa, threads, tasks) = (self.isa, self.threads.count(), linear.tasks());
        let (length, locals) = (tasks * width, &mut self.locals);
        let rows = target.len() / length;
        self.threads.columns(locals, target, length, 0..tasks, width, |local, task, mut part| {
            let outputs = first(&mut local.outputs, rows * linear.task_strips);
            for (strip, outputs) in (task * linear.task_strips..).zip(outputs.chunks_mut(rows)) {
                let ahead = linear.after(strip, next, local.thread, threads);
                linear.apply(isa, arena, strip, input, outputs, ahead);
            }
            let (outputs, gated) = outputs.split_at_mut(rows);
            if !gated.is_empty() {
                kernels::gate(isa, outputs, gated);
            }
            outputs.iter().enumerate().for_each(|(row, from)| deliver(from, part.row(row)));
        });
    }
}

fn accumulate(from: &[f32], to: &mut [f32]) {
    kernels::add(to, from);
}

/// The first `length` elements of a buffer, which grows to have them.
fn first<T: Copy + Default>(buffer: &mut Vec<T>, length: usize) -> &mut [T] {
    if buffer.len() < length {
        buffer.resize(length, T::default());
    }
    &mut buffer[..length]
}
