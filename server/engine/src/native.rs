//! The [`Engine`] on our own kernels.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytemuck::cast_slice_mut;
use despina_tensor::{Error, Result};
use memmap2::MmapMut;

use crate::{
    Cache, Checkpoint, Engine, Isa, OnLogits, Prefix, Quantize, Sequence, Token,
    forward::{Decoder, Row},
    pages::{Pages, Table},
    threads::Threads,
    weights::{self, Weights},
};

pub struct Options {
    pub isa: Isa,
    pub threads: usize,
    /// What float weights become.
    pub quantize: Option<Quantize>,
    pub pages: usize,
}

pub struct Native {
    decoder: Decoder,
    memory: MmapMut,
    pages: Pages,
    /// By sequence.
    tables: Vec<Option<Table>>,
    chunks: Vec<Chunk>,
}

struct Chunk {
    sequence: Sequence,
    position: usize,
    tokens: Vec<Token>,
    logits_from: usize,
    /// The position of the first guess.
    known: usize,
}

const LIVE: &str = "a sequence is used only until it is freed";

impl Native {
    pub fn load(checkpoint: Checkpoint, options: &Options) -> Result<Self> {
        let mut threads = Threads::start(options.threads)
            .map_err(|error| Error::unavailable(format!("cannot start a thread: {error}")))?;
        let weights = Weights::load(&checkpoint, options.quantize, &mut threads)?;
        let byte_size = options.pages.saturating_mul(checkpoint.shape.page_bytes());
        let memory = weights::reserve(byte_size).map_err(|error| {
            Error::unavailable(format!(
                "cannot allocate {byte_size} bytes of KV memory: {error}; lower --kv-cache-memory-bytes"
            ))
        })?;
        Ok(Self {
            decoder: Decoder::new(checkpoint.shape, weights, options.isa, threads),
            memory,
            pages: Pages::new(options.pages),
            tables: Vec::new(),
            chunks: Vec::new(),
        })
    }

    pub fn weight_bytes(&self) -> usize {
        self.decoder.weights.arena.byte_size()
    }

    /// The architecture, and the format that most weights have.
    pub fn describe(&self) -> String {
        format!("{} {:?}", self.decoder.shape.architecture.name, self.decoder.weights.format)
    }
}

impl Engine for Native {
    fn admit(&mut self, tokens: &[Token], reusable: usize, salt: &[u8]) -> Option<Sequence> {
        let table = self.pages.admit(tokens, reusable, salt)?;
        let at = self.tables.iter().position(Option::is_none).unwrap_or_else(|| {
            self.tables.push(None);
            self.tables.len() - 1
        });
        self.tables[at] = Some(table);
        Some(Sequence(at))
    }

    fn reuse(&mut self, sequence: Sequence, tokens: &[Token]) -> usize {
        let table = self.tables[sequence.0].as_mut().expect(LIVE);
        self.pages.reuse(table, tokens);
        table.computed
    }

    fn grow(&mut self, sequence: Sequence, length: usize) -> bool {
        self.pages.grow(self.tables[sequence.0].as_mut().expect(LIVE), length)
    }

    fn enlist(&mut self, sequence: Sequence, tokens: &[Token], logits_from: usize) {
        let table = self.tables[sequence.0].as_mut().expect(LIVE);
        let position = table.computed;
        self.pages.advance(table, tokens);
        let (tokens, known) = (tokens[position..].to_vec(), tokens.len());
        self.chunks.push(Chunk { sequence, position, tokens, logits_from, known });
    }

    fn takes_guesses(&self) -> bool {
        true
    }

    /// A guess lies in a page that nobody else can find, until it is confirmed or written over.
    fn guess(&mut self, chunk: usize, guesses: &[Token]) -> bool {
        let Chunk { sequence, known, .. } = self.chunks[chunk];
        // A grammar can force its own end token, which the model lacks.
        let exist = guesses.iter().all(|&token| (token as usize) < self.decoder.shape.vocabulary);
        let fits = exist && self.grow(sequence, known + guesses.len());
        self.chunks[chunk].tokens.extend(guesses.iter().filter(|_| fits));
        fits
    }

    fn confirm(&mut self, sequence: Sequence, tokens: &[Token]) {
        self.pages.advance(self.tables[sequence.0].as_mut().expect(LIVE), tokens);
    }

    fn step(&mut self, on_logits: OnLogits<'_>) -> Result<()> {
        let pages = |chunk: &Chunk| &self.tables[chunk.sequence.0].as_ref().expect(LIVE).pages[..];
        let mut chunks: Vec<_> = self.chunks.drain(..).enumerate().collect();
        // Sequences with a common prefix become neighbours, which read it together.
        chunks.sort_by_key(|(_, chunk)| pages(chunk));
        let (mut tokens, mut rows, mut wanted, mut places) = (vec![], vec![], vec![], vec![]);
        for (number, chunk) in &chunks {
            tokens.extend_from_slice(&chunk.tokens);
            for position in chunk.position..chunk.position + chunk.tokens.len() {
                if position >= chunk.logits_from {
                    wanted.push(rows.len());
                    places.push((*number, position));
                }
                rows.push(Row { position, pages: pages(chunk), is_guess: position >= chunk.known });
            }
        }
        if rows.is_empty() {
            return Ok(());
        }
        let memory = cast_slice_mut(&mut self.memory);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            self.decoder.run(&tokens, rows, &wanted, memory, |at, logits| {
                on_logits(places[at].0, places[at].1, logits);
            });
        }));
        outcome.map_err(|_| {
            self.pages.forget();
            Error::internal("the engine panicked; the log has the details")
        })
    }

    fn free(&mut self, sequence: Sequence) {
        self.pages.free(self.tables[sequence.0].take().expect(LIVE));
    }

    fn usage(&self) -> f64 {
        self.pages.held() as f64 / self.pages.capacity() as f64
    }

    fn cache(&mut self) -> Option<&mut dyn Cache> {
        Some(self)
    }
}

impl Cache for Native {
    fn changes(&mut self) -> Vec<(Prefix, bool)> {
        self.pages.changes()
    }

    fn count(&self, chain: &[Prefix]) -> usize {
        self.pages.lookup(chain).count()
    }

    fn export(&self, chain: &[Prefix]) -> Vec<u8> {
        let size = self.decoder.shape.page_bytes();
        let pages =
            self.pages.lookup(chain).map(|page| &self.memory[page as usize * size..][..size]);
        Vec::from_iter(pages).concat()
    }

    fn import(&mut self, chain: &[Prefix], first: usize, pages: &[u8]) -> usize {
        let size = self.decoder.shape.page_bytes();
        let given = &chain[..chain.len().min(first + pages.len() / size)];
        self.pages.import(given, first, |at, page| {
            let bytes = &pages[(at - first) * size..][..size];
            self.memory[page as usize * size..][..size].copy_from_slice(bytes);
        });
        self.count(chain)
    }
}
