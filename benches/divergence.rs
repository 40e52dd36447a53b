//! Prints the mean KL divergence of each variant of a model from the first, on the tokens and at the
//! positions that `llama-perplexity` scores.

use std::{error::Error, fs::File, io::Read, path::PathBuf, sync::Mutex, thread};

use clap::Parser;
use despina_engine::{Checkpoint, Engine, Isa, KvFormat, Native, Options, Quantize, Token};

#[derive(Parser)]
struct Arguments {
    /// What `llama-perplexity --kl-divergence-base` wrote
    base: PathBuf,
    /// Each is FILE,QUANTIZE,KV_CACHE_DTYPE
    variants: Vec<String>,
}

fn main() -> Result<(), Box<dyn Error>> {
    let Arguments { base, variants } = Arguments::parse();
    let mut file = File::open(base)?;
    let mut words = |count: usize| {
        let mut bytes = vec![0; 4 * count];
        file.read_exact(&mut bytes)?;
        std::io::Result::Ok(Vec::from_iter(
            bytes.as_chunks().0.iter().map(|it| u32::from_le_bytes(*it)),
        ))
    };
    // Eight bytes of a name, and then the context, the vocabulary and the count of chunks.
    let head = words(5)?;
    let texts = (0..head[4]).map(|_| words(head[2] as usize)).collect::<Result<Vec<_>, _>>()?;
    let mut first = None;
    for variant in variants {
        let mut engine = load(&variant)?;
        let own = texts
            .iter()
            .map(|text| score(&mut engine, text))
            .collect::<Result<Vec<_>, _>>()?
            .concat();
        let Some(base) = &first else {
            first = Some(own);
            continue;
        };
        let pairs = base.iter().flatten().zip(own.iter().flatten());
        let sum: f64 = pairs.map(|(p, q)| f64::from(p.exp() * (p - q))).sum();
        println!("{}", sum / own.len() as f64);
    }
    Ok(())
}

fn load(variant: &str) -> Result<Native, Box<dyn Error>> {
    let [kv, quantize, file] = Vec::from_iter(variant.rsplitn(3, ','))[..] else {
        return Err("a variant is FILE,QUANTIZE,KV_CACHE_DTYPE".into());
    };
    let mut checkpoint = Checkpoint::open(file.as_ref())?;
    checkpoint.shape.kv_format = KvFormat::parse(kv)?;
    let (threads, quantize) = (thread::available_parallelism()?.get(), Quantize::parse(quantize)?);
    Ok(Native::load(checkpoint, &Options { isa: Isa::best(), threads, quantize, pages: 1024 })?)
}

/// Every token's log-probability, after each position of the second half but the last.
fn score(engine: &mut Native, text: &[Token]) -> Result<Vec<Vec<f32>>, Box<dyn Error>> {
    let (text, first) = (&text[..text.len() - 1], text.len() / 2);
    let rows = Mutex::new(vec![Vec::new(); text.len() - first]);
    let sequence = engine.admit(text, 0, b"").ok_or("the context is too long")?;
    engine.enlist(sequence, text, first);
    engine.step(&|_, position, logits| {
        let total = logits.iter().map(|&it| f64::from(it).exp()).sum::<f64>().ln();
        let row = logits.iter().map(|&it| (f64::from(it) - total) as f32).collect();
        rows.lock().expect("nothing panics under it")[position - first] = row;
    })?;
    engine.free(sequence);
    Ok(rows.into_inner()?)
}
