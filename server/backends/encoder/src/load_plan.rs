//! Starts a model whose files have been checked: loads it on GPUs or else on the CPU, and warms it up.

use std::sync::Arc;

use despina_core::backend::{LoadPlan, StartContext, StartedModel};
use despina_cuda::{CudaEncoder, self_check};
use despina_models::encoder::EncoderCheckpoint;
use despina_placement::{GpuLease, Instance, KvDemand, MemoryDemand, Placement, Started};
use despina_proto::ModelConfig;
use despina_tensor::Result;
use despina_text::{Encoding, ModelIdentity, TextInterface, encoding::EncoderInput};

use crate::{
    backend::EncoderBackend,
    batcher::{GPU_BATCH_TOKENS, default_max_batch_tokens},
    checkpoint::TransformerCheckpoint,
    definition::EncoderDefinition,
    encoder::{LoadedEncoder, check_vector},
    head::EncoderHead,
    scheduler::EncoderScheduler,
    settings::EncoderSettings,
};

/// A model whose files have been checked, and whose transformer has not been loaded.
pub struct EncoderPlan {
    pub backend: EncoderBackend,
    pub settings: EncoderSettings,
    pub placement: Placement,
    pub definition: EncoderDefinition,
}

/// What loading a transformer takes on any device, besides its weights.
struct TransformerLoader<'a> {
    backend: &'a EncoderBackend,
    settings: &'a EncoderSettings,
    encoding: &'a Encoding,
    head: Arc<EncoderHead>,
}

/// A model's warmed-up copies. Only a model on GPUs has more than one.
struct LoadedInstances {
    encoders: Vec<LoadedEncoder>,
    /// Names the engine and its devices, for the log.
    description: String,
    max_batch_tokens: usize,
    /// The transformer's identity, which only a cluster's worker computes.
    identity: Option<ModelIdentity>,
}

impl LoadPlan for EncoderPlan {
    fn estimated_bytes(&self, _: &ModelConfig) -> usize {
        self.definition.checkpoint.estimated_bytes(self.settings.quantize)
    }

    fn start(self: Box<Self>, context: &StartContext<'_>) -> Result<StartedModel> {
        let Self { backend, settings, placement, definition } = *self;
        let EncoderDefinition { mut encoding, checkpoint, head, .. } = definition;
        let head = Arc::new(head);
        let loader = TransformerLoader {
            backend: &backend,
            settings: &settings,
            encoding: &encoding,
            head: Arc::clone(&head),
        };
        let on_gpus = match &checkpoint {
            TransformerCheckpoint::Native(checkpoint) => {
                loader.load_on_gpus(&placement, context, checkpoint)?
            }
            TransformerCheckpoint::Onnx(_) => None,
        };
        let LoadedInstances { encoders, description, max_batch_tokens, identity } = match on_gpus {
            Some(loaded) => loaded,
            None => loader.load_on_cpu(checkpoint)?,
        };
        context.lease.add_bytes(encoders.iter().map(LoadedEncoder::weight_bytes).sum());
        encoding.identity = identity.map(|identity| head.extend_identity(identity));

        let encoding = Arc::new(encoding);
        let scheduler =
            EncoderScheduler::start(context, encoders, Arc::clone(&encoding), max_batch_tokens)?;
        Ok(StartedModel {
            engine: format!("{description}, with a context of {}", encoding.context),
            scheduler: Box::new(scheduler),
            text: Some(TextInterface::Encoding(encoding)),
        })
    }
}

impl TransformerLoader<'_> {
    fn load_on_cpu(&self, checkpoint: TransformerCheckpoint) -> Result<LoadedInstances> {
        let &EncoderBackend { isa, threads, is_worker, .. } = self.backend;
        let &EncoderSettings { quantize, max_num_batched_tokens, .. } = self.settings;
        let identity = is_worker.then(|| checkpoint.identity(quantize)).transpose()?;
        let (description, mut encoder) =
            LoadedEncoder::on_cpu(checkpoint, Arc::clone(&self.head), isa, threads, quantize)?;
        self.warm_up(&mut encoder)?;
        let max_batch_tokens = max_num_batched_tokens.unwrap_or(default_max_batch_tokens(threads));
        Ok(LoadedInstances { encoders: vec![encoder], description, max_batch_tokens, identity })
    }

    /// Returns `None` if the model is to run on the CPU.
    fn load_on_gpus(
        &self,
        placement: &Placement,
        context: &StartContext<'_>,
        checkpoint: &EncoderCheckpoint,
    ) -> Result<Option<LoadedInstances>> {
        let &EncoderBackend { threads, is_worker, .. } = self.backend;
        let &EncoderSettings { quantize, max_num_batched_tokens, .. } = self.settings;
        let max_batch_tokens = max_num_batched_tokens.unwrap_or(GPU_BATCH_TOKENS);
        // An input that is longer than the budget gets a batch to itself.
        let max_rows = max_batch_tokens.max(self.encoding.context);
        let demand = || {
            let footprint = CudaEncoder::footprint(checkpoint, quantize, max_rows)?;
            let fixed_bytes = footprint.weight_bytes + footprint.buffer_bytes;
            Ok(MemoryDemand { fixed_bytes, kv: KvDemand::default() })
        };
        let load = |lease: &GpuLease| {
            self_check::encoder(lease.gpu(), checkpoint, quantize)?;
            let engine = CudaEncoder::load(lease.gpu(), checkpoint, threads, quantize, max_rows)?;
            let weight_format = engine.weight_format();
            let mut encoder = LoadedEncoder::on_gpu(engine, Arc::clone(&self.head));
            self.warm_up(&mut encoder)?;
            Ok((weight_format, encoder))
        };
        let Started::OnGpus(instances) = placement.start(context, demand, load)? else {
            return Ok(None);
        };

        let gpus: Vec<_> =
            instances.iter().map(|instance| instance.lease.gpu().to_string()).collect();
        let Instance { engine: (weight_format, _), lease } = &instances[0];
        let model_type = checkpoint.spec.model_type;
        let description =
            format!("{model_type} {weight_format:?} CUDA kernels on {}", gpus.join(" and "));
        let fingerprint = || CudaEncoder::fingerprint(lease.gpu(), checkpoint, quantize);
        let identity = is_worker.then(fingerprint).transpose()?;
        let identity = identity.map(|digest| ModelIdentity::of("native").with(&digest));
        let encoders = instances
            .into_iter()
            .map(|Instance { engine: (_, encoder), lease }| encoder.with_gpu_lease(lease))
            .collect();
        Ok(Some(LoadedInstances { encoders, description, max_batch_tokens, identity }))
    }

    /// Runs one short input. That reads every weight of the layers, and so a model with a NaN among
    /// them fails as it loads.
    fn warm_up(&self, encoder: &mut LoadedEncoder) -> Result<()> {
        let input = EncoderInput { tokens: vec![0; 2], types: vec![0; 2] };
        for vector in encoder.run(&[&input])? {
            check_vector(&vector, self.encoding)?;
        }
        Ok(())
    }
}
