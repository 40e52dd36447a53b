//! Prints the mean KL divergence of each variant of a model from the first, on the tokens and at
//! the positions that `llama-perplexity` scores.

use std::{
    error::Error,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::Mutex,
    thread,
};

use clap::Parser;
use despina_cpu::{CpuExecutor, CpuOptions, Isa};
use despina_engine::{Engine, KvFormat, PagedEngine, Program, Prompt, Token};
use despina_models::{Checkpoint, Quantization};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[derive(Parser)]
struct Arguments {
    /// The file that `llama-perplexity --kl-divergence-base` wrote
    base: PathBuf,
    /// The variants to compare, each as FILE,QUANTIZE,KV_CACHE_DTYPE
    variants: Vec<String>,
}

fn main() -> Result<()> {
    let Arguments { base, variants } = Arguments::parse();
    let texts = read_texts(&base)?;
    let context = texts.first().ok_or("the file holds no text")?.len();
    let mut reference = None;
    for variant in variants {
        let mut engine = load(&variant, context)?;
        let mut rows = Vec::new();
        for text in &texts {
            rows.extend(log_probabilities(&mut engine, text)?);
        }
        let Some(reference) = &reference else {
            reference = Some(rows);
            continue;
        };
        let pairs = reference.iter().flatten().zip(rows.iter().flatten());
        let divergence: f64 = pairs.map(|(p, q)| f64::from(p.exp() * (p - q))).sum();
        println!("{}", divergence / rows.len() as f64);
    }
    Ok(())
}

/// Reads the tokens of each chunk of text that `llama-perplexity` scored.
fn read_texts(path: &Path) -> io::Result<Vec<Vec<Token>>> {
    let mut file = File::open(path)?;
    let mut read_words = |count: u32| -> io::Result<Vec<u32>> {
        let mut bytes = vec![0; 4 * count as usize];
        file.read_exact(&mut bytes)?;
        Ok(bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect())
    };
    // The header has eight bytes of a name, and then the context, the size of the vocabulary and
    // the count of chunks.
    let header = read_words(5)?;
    let context = header[2];
    let chunks = header[4];
    (0..chunks).map(|_| read_words(context)).collect()
}

/// Starts an engine for a variant, with KV memory for one sequence of `context` tokens.
fn load(variant: &str, context: usize) -> Result<impl Engine + use<>> {
    let fields: Vec<_> = variant.rsplitn(3, ',').collect();
    let [kv_cache_dtype, quantize, file] = fields[..] else {
        return Err("a variant is FILE,QUANTIZE,KV_CACHE_DTYPE".into());
    };
    let model = Checkpoint::open(file.as_ref())?.resolve()?;
    let program = Program::lower(&model.spec, KvFormat::parse(kv_cache_dtype)?);
    let options = CpuOptions {
        isa: Isa::best(),
        threads: thread::available_parallelism()?.get(),
        quantization: Quantization::parse(quantize)?,
        pages: CpuExecutor::kv_geometry_for(&program.kv_layout).pages_to_run(context, context),
    };
    Ok(PagedEngine::new(CpuExecutor::load(program, &model.tensors, &options)?, context))
}

/// Returns every token's log-probability after each position in the second half of a text, except
/// the last position.
fn log_probabilities(engine: &mut impl Engine, text: &[Token]) -> Result<Vec<Vec<f32>>> {
    let first_scored = text.len() / 2;
    let prompt = Prompt::new(&text[..text.len() - 1], b"");
    let rows = Mutex::new(vec![Vec::new(); prompt.tokens.len() - first_scored]);
    let sequence = engine.admit(prompt, 0).expect("KV memory holds the context");
    engine.add_chunk(sequence, prompt, first_scored);
    engine.step(&|_, position, logits| {
        let log_total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        let row = logits.iter().map(|&logit| (f64::from(logit) - log_total) as f32).collect();
        rows.lock().expect("nothing panics under the lock")[position - first_scored] = row;
    })?;
    engine.free(sequence);
    Ok(rows.into_inner()?)
}
