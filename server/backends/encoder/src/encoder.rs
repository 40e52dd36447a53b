//! A model in memory, which turns a batch of inputs into their vectors.

use std::sync::Arc;

use despina_core::scheduler::TensorFunction;
use despina_cpu::{CpuEncoder, Isa};
use despina_cuda::CudaEncoder;
use despina_engine::{EncoderOutput, EncoderTokens, MemoryReservation};
use despina_models::Quantization;
use despina_placement::{GpuLease, InstanceHealth};
use despina_tensor::{Error, Result};
use despina_text::{Encoding, encoding::EncoderInput};

use crate::{checkpoint::TransformerCheckpoint, head::EncoderHead, onnx::OnnxTransformer};

/// A loaded transformer and its head.
pub struct LoadedEncoder {
    transformer: LoadedTransformer,
    head: Arc<EncoderHead>,
    /// The hold on the transformer's GPU, which is dropped after the transformer.
    gpu_lease: Option<GpuLease>,
    /// The memory that is reserved for an ONNX export. Our CPU engine makes its own reservation.
    _reservation: Option<MemoryReservation>,
}

/// A transformer in the engine that runs it.
enum LoadedTransformer {
    Cpu(Box<CpuEncoder>),
    Cuda(Box<CudaEncoder>),
    Onnx { export: Box<OnnxTransformer>, instance: Box<dyn TensorFunction> },
}

impl LoadedEncoder {
    /// Loads the transformer's weights. Returns a description of the engine for the log, and the
    /// model. `isa`, `threads` and `quantization` apply only to our CPU engine.
    pub fn on_cpu(
        checkpoint: TransformerCheckpoint,
        head: Arc<EncoderHead>,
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
                let transformer = LoadedTransformer::Cpu(Box::new(engine));
                Ok((engine_name, Self { transformer, head, gpu_lease: None, _reservation: None }))
            }
            TransformerCheckpoint::Onnx(export) => {
                let reservation = MemoryReservation::new(export.weight_bytes())?;
                let (engine_name, instance) = export.start()?;
                let transformer = LoadedTransformer::Onnx { export, instance };
                Ok((
                    engine_name,
                    Self { transformer, head, gpu_lease: None, _reservation: Some(reservation) },
                ))
            }
        }
    }

    pub fn on_gpu(engine: CudaEncoder, head: Arc<EncoderHead>) -> Self {
        let transformer = LoadedTransformer::Cuda(Box::new(engine));
        Self { transformer, head, gpu_lease: None, _reservation: None }
    }

    pub fn with_gpu_lease(self, lease: GpuLease) -> Self {
        Self { gpu_lease: Some(lease), ..self }
    }

    pub fn health(&self) -> InstanceHealth {
        self.gpu_lease.as_ref().map(|lease| lease.health().clone()).unwrap_or_default()
    }

    /// Fails if the encoder can compute nothing more. Its model is not ready from then on.
    pub fn check_device(&self) -> Result<()> {
        let (LoadedTransformer::Cuda(engine), Some(lease)) = (&self.transformer, &self.gpu_lease)
        else {
            return Ok(());
        };
        match engine.failure() {
            Some(cause) => Err(lease.report_failure(cause)),
            None => lease.health().failure().cloned().map_or(Ok(()), Err),
        }
    }

    pub fn weight_bytes(&self) -> usize {
        match &self.transformer {
            LoadedTransformer::Cpu(engine) => engine.weight_bytes(),
            LoadedTransformer::Cuda(engine) => engine.weight_bytes(),
            LoadedTransformer::Onnx { export, .. } => export.weight_bytes(),
        }
    }

    /// Runs a batch, and returns the vector of each input in order.
    pub fn run(&mut self, inputs: &[&EncoderInput]) -> Result<Vec<Vec<f32>>> {
        let head = &self.head;
        let batch: Vec<_> = inputs
            .iter()
            .map(|input| EncoderTokens { tokens: &input.tokens, token_types: &input.types })
            .collect();
        let first_token_only = head.reads_only_first_token();
        let output =
            if first_token_only { EncoderOutput::FirstToken } else { EncoderOutput::EveryToken };
        match &mut self.transformer {
            LoadedTransformer::Cpu(engine) => {
                Ok(apply_head(head, inputs, engine.run(&batch, output)?))
            }
            LoadedTransformer::Cuda(engine) => {
                Ok(apply_head(head, inputs, engine.run(&batch, output)?))
            }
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

/// Runs the head on each input's part of the hidden states of one forward pass.
fn apply_head<'a>(
    head: &EncoderHead,
    inputs: &[&EncoderInput],
    mut batch_states: impl Iterator<Item = &'a [f32]>,
) -> Vec<Vec<f32>> {
    let first_token_only = head.reads_only_first_token();
    let vectors = inputs.iter().map(|input| {
        let state_count = if first_token_only { 1 } else { input.tokens.len() };
        let states: Vec<&[f32]> = batch_states.by_ref().take(state_count).collect();
        head.apply(&states)
    });
    vectors.collect()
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
