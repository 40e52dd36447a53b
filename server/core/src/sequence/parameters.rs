//! Reads and writes a request's `sequence_id`, `sequence_start` and `sequence_end`.
//!
//! They travel as ordinary request parameters, so a model that passes its parameters on also passes
//! the sequence on.

use std::fmt;

use despina_tensor::{Error, ErrorCode, Quoted, Result};

use crate::{Name, Parameter, Parameters, Request, Tenant};

const MAX_ID_BYTES: usize = 128;

/// The id that a caller gives a sequence. Triton also calls it the correlation id.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum SequenceId {
    Number(u64),
    Text(Name),
}

/// Identifies a sequence among all of a model's. The id alone does not, since each tenant has its
/// own ids.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SequenceKey {
    pub tenant: Tenant,
    pub id: SequenceId,
}

/// A request's three sequence parameters.
#[derive(Clone, Debug, Default)]
pub struct Sequence {
    /// The sequence's id, or `None` if the request gives none, 0 or the empty string.
    pub id: Option<SequenceId>,
    /// Whether the request is the first step of its sequence.
    pub starts: bool,
    /// Whether the request is the last step of its sequence.
    pub ends: bool,
}

impl Sequence {
    /// The names of the three parameters.
    pub const PARAMETERS: [&str; 3] = ["sequence_id", "sequence_start", "sequence_end"];
    const NOT_OPEN: &str = "is not open here";

    /// Returns the error for a step of a sequence that the model does not have.
    pub(crate) fn not_open(id: &SequenceId, reason: impl fmt::Display) -> Error {
        Error::invalid(format!("sequence {id} {}: {reason}", Self::NOT_OPEN))
            .with_advice("begin one with 'sequence_start'")
            .with_code(ErrorCode::SequenceNotOpen)
    }

    /// Restores [`ErrorCode::SequenceNotOpen`] on an error that has been outside our processes,
    /// where errors are only text: in a model's Python code, or in the answer of another server.
    pub fn recognise_refusal(foreign: Error) -> Error {
        if foreign.message().contains(Self::NOT_OPEN) {
            foreign.with_code(ErrorCode::SequenceNotOpen)
        } else {
            foreign
        }
    }

    /// Reads the three parameters. It fails if one has the wrong type, or the id is too long.
    pub fn read(parameters: &Parameters) -> Result<Self> {
        let mut sequence = Self::default();
        for (key, value) in parameters {
            match (key.as_str(), value) {
                ("sequence_start", _) => sequence.starts = value.to_bool(key)?,
                ("sequence_end", _) => sequence.ends = value.to_bool(key)?,
                ("sequence_id", _) => sequence.id = SequenceId::read(value)?,
                _ => {}
            }
        }
        Ok(sequence)
    }

    /// Replaces the three parameters. For a request that is in no sequence, it only removes them.
    pub fn write(&self, parameters: &mut Parameters) {
        parameters.retain(|(key, _)| !Self::PARAMETERS.contains(&key.as_str()));
        let id = match &self.id {
            None if !self.starts && !self.ends => return,
            None => Parameter::Int(0),
            Some(SequenceId::Number(number)) => Parameter::Int(*number as i64),
            Some(SequenceId::Text(text)) => Parameter::Text(text.to_string()),
        };
        let values = [id, Parameter::Bool(self.starts), Parameter::Bool(self.ends)];
        parameters.extend(Self::PARAMETERS.map(Name::new_static).into_iter().zip(values));
    }
}

impl SequenceKey {
    /// Returns the sequence that a request names, even if its other parameters are invalid. A
    /// request that is refused still ends its sequence.
    pub fn of(request: &Request) -> Option<Self> {
        let (_, value) = request.parameters.iter().rfind(|(key, _)| key == "sequence_id")?;
        let id = SequenceId::read(value).ok().flatten()?;
        Some(Self { tenant: request.tenant, id })
    }
}

impl SequenceId {
    /// Reads the value of the parameter `sequence_id`. Returns `None` for 0 and for the empty
    /// string.
    pub fn read(value: &Parameter) -> Result<Option<Self>> {
        let number = match *value {
            Parameter::Text(ref text) if text.len() > MAX_ID_BYTES => {
                return Err(Error::invalid(format!(
                    "'sequence_id' has {} bytes, over the limit of {MAX_ID_BYTES}",
                    text.len()
                )));
            }
            Parameter::Text(ref text) => {
                return Ok((!text.is_empty()).then(|| Self::Text(text.into())));
            }
            // Triton's clients send the id as a signed number, even if it needs all 64 bits.
            Parameter::Int(number) => number as u64,
            _ => value.to_unsigned("sequence_id")?,
        };
        Ok((number != 0).then_some(Self::Number(number)))
    }

    /// Returns the id as a model that takes string ids gets it. Such a model cannot tell a number
    /// from the string of its digits.
    pub(crate) fn to_text(&self) -> Name {
        match self {
            Self::Number(number) => smol_str::format_smolstr!("{number}"),
            Self::Text(text) => text.clone(),
        }
    }
}

impl fmt::Display for SequenceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => Quoted(text).fmt(f),
        }
    }
}
