//! Computes a request's cache key, which covers everything that could change the model's response.

use despina_tensor::Result;

use crate::{NamedTensor, backend::Job};

/// A cryptographic hash, so that a hit needs no comparison of the requests themselves.
pub(super) type CacheKey = blake3::Hash;

/// Returns the key of a job at the model with this id. It copies any input that is in shared
/// memory, and fails if that memory has gone.
///
/// The outputs' classification and destinations are not part of the key, since they are applied to
/// the response after the cache.
pub(super) fn cache_key(model_id: u64, job: &mut Job) -> Result<CacheKey> {
    let Job { request, reply, .. } = job;
    let signature = reply.signature();
    let mut outputs: Vec<_> = reply.outputs().iter().map(|output| &output.name).collect();
    // A model that keeps the caller's order may answer two orders differently. The inputs of any
    // other model have been sorted already.
    if !signature.keeps_order {
        outputs.sort_unstable();
    }
    let mut parameters: Vec<_> = request.parameters.iter().collect();
    parameters.sort_by_key(|(name, _)| name);
    let inputs: Vec<_> = request
        .inputs
        .iter()
        .map(|NamedTensor { name, tensor }| (name, tensor.data_type(), &**tensor.shape()))
        .collect();
    // Another server's answer may depend on whether the caller named the outputs or a version.
    let named_by_caller =
        signature.is_proxy.then_some((request.names_outputs, request.names_version));
    let description =
        (model_id, request.tenant.cache_scope(), named_by_caller, outputs, parameters, inputs);

    let mut hasher = blake3::Hasher::new();
    // A key never leaves this process, so the `Debug` form need not be stable.
    hasher.update(format!("{description:?}").as_bytes());
    for NamedTensor { tensor, .. } in &mut request.inputs {
        // The model must get the bytes that were hashed, and a client can change its shared memory.
        let source = tensor.buffer().clone();
        tensor.make_private();
        source.verify()?;
        hasher.update(&tensor.buffer().to_bytes());
    }
    Ok(hasher.finalize())
}
