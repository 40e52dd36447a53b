//! The parameters that Triton's extensions give a meaning, on a request and on its tensors.

use std::time::Duration;

use despina_core::{Name, Parameter, Request, RequestedOutput};
use despina_tensor::{Error, Lease, Quoted, Result};

use crate::regions::{self, Reachable};

/// More than any model has, and few enough that a request's lists stay small.
pub const MAX_ITEMS: usize = 65_536;

pub const EMPTY_FINAL: &str = "triton_enable_empty_final_response";

/// Applies a request's parameter. One that means nothing to us goes to the model.
pub fn apply(request: &mut Request, key: &str, value: Parameter) -> Result<()> {
    match key {
        "priority" => request.priority = value.to_unsigned(key)?,
        "timeout" => {
            request.timeout = Some(Duration::from_micros(value.to_unsigned(key)?))
                .filter(|timeout| !timeout.is_zero())
        }
        EMPTY_FINAL => _ = value.to_bool(key)?,
        despina_plane::THRESHOLD => {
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

pub fn check_count(what: &str, count: usize) -> Result<()> {
    if count > MAX_ITEMS {
        return Err(Error::invalid(format!("a request may have at most {MAX_ITEMS} {what}")));
    }
    Ok(())
}

#[derive(Default)]
pub struct TensorParameters {
    region: Option<Name>,
    offset: Option<u64>,
    byte_size: Option<u64>,
    classes: u64,
    /// HTTP: how many of the bytes after the JSON are this input.
    pub binary_data_size: Option<u64>,
    /// HTTP: whether this output goes after the JSON.
    pub binary_data: Option<bool>,
}

impl TensorParameters {
    /// As in Triton, any other key is the client's own note, such as KServe's `content_type`.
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

    /// The shared memory that the tensor is in, if it names any.
    pub fn lease(&self, regions: Reachable<'_>) -> Result<Option<Lease>> {
        match (&self.region, self.byte_size) {
            (None, None) if self.offset.is_none() => Ok(None),
            (Some(region), Some(byte_size)) => regions::allowed(regions)?
                .get(region)?
                .lease(self.offset.unwrap_or(0), byte_size)
                .map(Some),
            _ => Err(Error::invalid(
                "shared memory needs both shared_memory_region and shared_memory_byte_size",
            )),
        }
    }

    pub fn output(&self, name: Name, regions: Reachable<'_>) -> Result<RequestedOutput> {
        let classes = usize::try_from(self.classes).unwrap_or(usize::MAX);
        Ok(RequestedOutput { name, classes, destination: self.lease(regions)?, outbox: None })
    }
}

/// Says which tensor an error is about.
pub fn about<'a>(side: &'a str, name: &'a str) -> impl FnOnce(Error) -> Error + 'a {
    move |error| error.context(format_args!("{side} {}", Quoted(name)))
}
