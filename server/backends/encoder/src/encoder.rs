//! A model in memory, which turns a batch of inputs into their vectors.

use despina_core::scheduler::TensorFunction;
use despina_cpu::{CpuEncoder, Isa};
use despina_engine::{EncoderOutput, EncoderTokens, MemoryReservation};
use despina_models::Quantization;
use despina_tensor::{Error, Result};
use despina_text::{Encoding, encoding::EncoderInput};

use crate::{checkpoint::TransformerCheckpoint, head::EncoderHead, onnx::OnnxTransformer};

/// A loaded transformer and its head.
pub struct LoadedEncoder {
    transformer: LoadedTransformer,
    head: EncoderHead,
    /// The memory that is reserved for an ONNX export. Our CPU engine makes its own reservation.
    _reservation: Option<MemoryReservation>,
}

/// A transformer in the engine that runs it.
enum LoadedTransformer {
    Native(Box<CpuEncoder>),
    Onnx { export: Box<OnnxTransformer>, instance: Box<dyn TensorFunction> },
}

impl LoadedEncoder {
    /// Loads the transformer's weights. Returns a description of the engine for the log, and the
    /// model. `isa`, `threads` and `quantization` apply only to our CPU engine.
    pub fn load(
        checkpoint: TransformerCheckpoint,
        head: EncoderHead,
        isa: Isa,
        threads: usize,
        quantization: Option<Quantization>,
    ) -> Result<(String, Self)> {
        match checkpoint {
            TransformerCheckpoint::Native(checkpoint) => {
                let model_type = checkpoint.spec.model_type;
                let engine = CpuEncoder::load(*checkpoint, isa, threads, quantization)?;
                let engine_name =
                    format!("{model_type} {:?} {} kernels", engine.weight_format(), isa.name());
                let transformer = LoadedTransformer::Native(Box::new(engine));
                Ok((engine_name, Self { transformer, head, _reservation: None }))
            }
            TransformerCheckpoint::Onnx(export) => {
                let reservation = MemoryReservation::new(export.weight_bytes())?;
                let (engine_name, instance) = export.start()?;
                let transformer = LoadedTransformer::Onnx { export, instance };
                Ok((engine_name, Self { transformer, head, _reservation: Some(reservation) }))
            }
        }
    }

    pub fn weight_bytes(&self) -> usize {
        match &self.transformer {
            LoadedTransformer::Native(engine) => engine.weight_bytes(),
            LoadedTransformer::Onnx { export, .. } => export.weight_bytes(),
        }
    }

    /// Runs a batch, and returns the vector of each input in order.
    pub fn run(&mut self, inputs: &[&EncoderInput]) -> Result<Vec<Vec<f32>>> {
        let head = &self.head;
        match &mut self.transformer {
            LoadedTransformer::Native(engine) => run_native(engine, head, inputs),
            LoadedTransformer::Onnx { export, instance } => {
                let vectors = inputs.iter().map(|input| {
                    let values = export.run(instance.as_mut(), input)?;
                    let states: Vec<&[f32]> = values.chunks(export.output_size).collect();
                    Ok(head.apply(&states))
                });
                vectors.collect()
            }
        }
    }
}

/// Runs the whole batch in one forward pass, and then the head on each input's hidden states.
fn run_native(
    engine: &mut CpuEncoder,
    head: &EncoderHead,
    inputs: &[&EncoderInput],
) -> Result<Vec<Vec<f32>>> {
    let batch: Vec<_> = inputs
        .iter()
        .map(|input| EncoderTokens { tokens: &input.tokens, token_types: &input.types })
        .collect();
    let first_token_only = head.reads_only_first_token();
    let output =
        if first_token_only { EncoderOutput::FirstToken } else { EncoderOutput::EveryToken };
    let mut batch_states = engine.run(&batch, output)?;
    let vectors = inputs.iter().map(|input| {
        let state_count = if first_token_only { 1 } else { input.tokens.len() };
        let states: Vec<&[f32]> = batch_states.by_ref().take(state_count).collect();
        head.apply(&states)
    });
    Ok(vectors.collect())
}

/// Checks that a vector has the model's number of dimensions, and no value that is NaN or infinite.
pub fn check_vector(vector: &[f32], encoding: &Encoding) -> Result<()> {
    let (actual, expected) = (vector.len(), encoding.dimensions);
    if actual != expected {
        return Err(Error::internal(format!(
            "the model's output has {actual} values, not {expected}"
        )));
    }
    if !vector.iter().all(|value| value.is_finite()) {
        return Err(Error::internal(
            "the model's output is not finite; its weights may be damaged, so download them again",
        ));
    }
    Ok(())
}
