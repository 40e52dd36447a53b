//! Waits for what a request needs before it can be submitted: a model that loads on demand, and the
//! inputs that come by reference. Most requests need neither, and skip this.

use std::{collections::BTreeMap, sync::Arc};

use despina_core::{CallContext, Model, Name};
use despina_plane::{Descriptor, REFERENCE_PARAMETER};
use despina_proto::{InferParameter, ModelInferRequest, model_infer_request::InferInputTensor};
use despina_tensor::{Buffer, DataType, Error, Result, Shape};
use futures_util::future::try_join_all;
use prost::Message;

use super::{connection::GrpcConnection, wire_parameter};
use crate::parameters::about_tensor;

/// What a request has waited for.
#[derive(Default)]
pub struct Prefetched {
    /// The inputs that came by reference, in the request's order.
    pub inputs: Vec<Buffer>,
    /// Keeps a model that loads on demand in memory until it has the request.
    _loaded_model: Option<Arc<Model>>,
}

/// Returns whether [`run`] has anything to do for this request.
pub fn is_needed(connection: &GrpcConnection, message: &ModelInferRequest) -> bool {
    connection.server.models.is_on_demand() || has_references(message)
}

/// Waits for the request's model, and then fetches its inputs by reference. Nothing is fetched
/// unless every reference has passed [`checked_descriptor`].
pub async fn run(
    connection: &GrpcConnection,
    message: &ModelInferRequest,
    context: &CallContext,
) -> Result<Prefetched> {
    let server = &connection.server;
    let _loaded_model =
        server.models.ensure_loaded(&message.model_name, message.encoded_len(), context).await?;
    if !has_references(message) {
        return Ok(Prefetched { inputs: Vec::new(), _loaded_model });
    }
    let model = server.model(&message.model_name, &message.model_version)?;
    let input_types: BTreeMap<_, _> =
        model.signature().inputs().iter().map(|spec| (spec.name.clone(), spec.data_type)).collect();
    // A tensor's owner may be slow, and must not keep the model from being unloaded.
    drop(model);

    let mut descriptors = Vec::new();
    for input in &message.inputs {
        let Some(reference) = input.parameters.get(REFERENCE_PARAMETER) else { continue };
        let descriptor = checked_descriptor(input, reference, &input_types)
            .map_err(about_tensor("input", &input.name))?;
        if descriptors.len() == input_types.len() {
            let error = Error::invalid(format!("the model has only {} inputs", input_types.len()));
            return Err(about_tensor("input", &input.name)(error));
        }
        descriptors.push((&input.name, descriptor));
    }
    let fetches = descriptors.iter().map(async |(name, descriptor)| {
        let fetched = server.references.take(descriptor, connection.source.as_ref()).await;
        fetched.map_err(about_tensor("input", name))
    });
    let fetches: Vec<_> = fetches.collect();
    let inputs = try_join_all(fetches).await?;
    Ok(Prefetched { inputs, _loaded_model })
}

fn has_references(message: &ModelInferRequest) -> bool {
    message.inputs.iter().any(|input| input.parameters.contains_key(REFERENCE_PARAMETER))
}

/// Parses an input's reference. Checks that the model has such an input, and that the reference has
/// the size that the input's type and shape call for.
fn checked_descriptor(
    input: &InferInputTensor,
    reference: &InferParameter,
    input_types: &BTreeMap<Name, DataType>,
) -> Result<Descriptor> {
    let descriptor: Descriptor = wire_parameter::decode(REFERENCE_PARAMETER, reference.clone())?
        .to_text(REFERENCE_PARAMETER)?
        .parse()?;
    let data_type: DataType = input.datatype.parse()?;
    let shape = Shape::from_signed(&input.shape)?;
    if input_types.get(input.name.as_str()) != Some(&data_type) {
        let known = input_types.iter().map(|(name, data_type)| format!("'{name}' ({data_type})"));
        let known = known.collect::<Vec<_>>().join(", ");
        return Err(Error::invalid(format!(
            "the model has no such input of type {data_type}; it has {known}"
        )));
    }
    if let Some(expected) = data_type.byte_size().map(|size| size * shape.element_count())
        && expected != descriptor.byte_size
    {
        return Err(Error::invalid(format!(
            "{data_type} of shape {shape} takes {expected} bytes, but the reference has {}",
            descriptor.byte_size
        )));
    }
    Ok(descriptor)
}
