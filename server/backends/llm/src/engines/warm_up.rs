//! The first step of a newly loaded engine.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use despina_cpu::Isa;
use despina_engine::{Engine, PAGE_TOKENS, Prompt, Token};
use despina_tensor::{Error, Result};

/// Runs a short prompt. That reads every weight once, and also shows whether any is not a number.
pub fn warm_up(engine: &mut dyn Engine, isa: Isa, context: usize, vocab_size: usize) -> Result<()> {
    // The prompt is shorter than a page, so it leaves no page in the prefix cache.
    let length = context.min(PAGE_TOKENS - 1);
    let tokens: Vec<_> = (0..length).map(|index| (index % vocab_size) as Token).collect();
    let prompt = Prompt::new(&tokens, b"");
    let sequence = engine.admit(prompt, 0).expect("KV memory holds the context");
    let is_finite = AtomicBool::new(false);
    engine.add_chunk(sequence, prompt, length - 1);
    let result = engine.step(&|_, _, logits| {
        is_finite.store(despina_cpu::maximum(isa, logits).is_finite(), Relaxed);
    });
    engine.free(sequence);
    result?;
    if !is_finite.into_inner() {
        return Err(Error::invalid("the model's logits are not finite")
            .with_advice("its weights are damaged, so download them again"));
    }
    Ok(())
}
