//! The parameters that Triton's extensions give a meaning, on a request and on its tensors.

use std::time::Duration;

use despina_core::{Name, Parameter, Request, RequestedOutput};
use despina_tensor::{Error, Lease, Quoted, Result};

use crate::regions::{self, ReachableRegions};

/// The limit on a request's inputs, outputs and parameters. It is more than any model has, and few
/// enough that a request's lists stay small.
pub const MAX_ITEMS: usize = 65_536;

/// The parameter with which a stream's client asks for an empty response at a decoupled request's
/// end.
pub const EMPTY_FINAL: &str = "triton_enable_empty_final_response";

/// Applies a parameter to a request. A parameter that means nothing to the server is passed to the
/// model.
pub fn apply(request: &mut Request, key: &str, value: Parameter) -> Result<()> {
    match key {
        "priority" => request.priority = value.to_unsigned(key)?,
        "timeout" => {
            let timeout = Duration::from_micros(value.to_unsigned(key)?);
            request.timeout = (!timeout.is_zero()).then_some(timeout);
        }
        // A gRPC stream has read this parameter already, so only its type is checked here.
        EMPTY_FINAL => {
            value.to_bool(key)?;
        }
        despina_plane::REFERENCE_THRESHOLD_PARAMETER => {
            return Err(Error::unsupported("tensors travel by reference only over gRPC"));
        }
        _ if key.starts_with("triton_") => {
            return Err(Error::invalid(format!(
                "parameter {} is reserved, as are all that start with 'triton_'; rename it",
                Quoted(key)
            )));
        }
        _ => {
            check_count("parameters", request.parameters.len() + 1)?;
            request.parameters.push((key.into(), value.decoded(key)?));
        }
    }
    Ok(())
}

/// Refuses a request that has more than [`MAX_ITEMS`] of `what`.
pub fn check_count(what: &str, count: usize) -> Result<()> {
    if count > MAX_ITEMS {
        return Err(Error::invalid(format!("a request may have at most {MAX_ITEMS} {what}")));
    }
    Ok(())
}

/// The parameters of one input, or of one requested output.
#[derive(Default)]
pub struct TensorParameters {
    region: Option<Name>,
    offset: Option<u64>,
    byte_size: Option<u64>,
    /// The number of top classes that the classification extension is asked for, or 0.
    classes: u64,
    /// Over HTTP, how many of the bytes after the JSON are this input.
    pub binary_data_size: Option<u64>,
    /// Over HTTP, whether this output goes after the JSON.
    pub binary_data: Option<bool>,
}

impl TensorParameters {
    /// Records one parameter. As in Triton, an unknown key, such as KServe's `content_type`, is
    /// ignored.
    pub fn set(&mut self, key: &str, value: &Parameter) -> Result<()> {
        match key {
            "shared_memory_region" => self.region = Some(value.to_text(key)?.into()),
            "shared_memory_offset" => self.offset = Some(value.to_unsigned(key)?),
            "shared_memory_byte_size" => self.byte_size = Some(value.to_unsigned(key)?),
            "classification" => self.classes = value.to_unsigned(key)?,
            "binary_data_size" => self.binary_data_size = Some(value.to_unsigned(key)?),
            "binary_data" => self.binary_data = Some(value.to_bool(key)?),
            _ => {}
        }
        Ok(())
    }

    /// Returns a lease on the shared memory that the tensor is in, if its parameters name any.
    pub fn lease(&self, regions: ReachableRegions<'_>) -> Result<Option<Lease>> {
        match (&self.region, self.byte_size) {
            (None, None) if self.offset.is_none() => Ok(None),
            (Some(name), Some(byte_size)) => {
                let region = regions::allowed(regions)?.get(name)?;
                region.lease(self.offset.unwrap_or(0), byte_size).map(Some)
            }
            _ => Err(Error::invalid(
                "shared memory needs both shared_memory_region and shared_memory_byte_size",
            )),
        }
    }

    /// Returns the request for the output `name`, with these parameters.
    pub fn output(&self, name: Name, regions: ReachableRegions<'_>) -> Result<RequestedOutput> {
        let classes = usize::try_from(self.classes).unwrap_or(usize::MAX);
        Ok(RequestedOutput {
            name,
            classes,
            destination: self.lease(regions)?,
            output_allocator: None,
        })
    }
}

/// Returns a function that adds to an error which tensor it is about. `side` is "input" or
/// "output".
pub fn about_tensor<'a>(side: &'a str, name: &'a str) -> impl FnOnce(Error) -> Error + 'a {
    move |error| error.context(format_args!("{side} {}", Quoted(name)))
}
