//! A request's place in a sequence. It travels as three parameters, so whatever passes those on keeps it.

mod gate;
mod open;

use std::fmt;

use despina_tensor::{Error, ErrorCode, Quoted, Result};

pub use self::gate::{Destination, Fence, Passed, SequenceGate, SequenceLanes, Turn};
use crate::{Name, Parameter, Parameters, Request, Tenant};

const MAX_ID_BYTES: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum SequenceId {
    Number(u64),
    Text(Name),
}

/// What tells one sequence from all others. Each tenant has its own ids.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SequenceKey {
    pub tenant: Tenant,
    pub id: SequenceId,
}

/// Whether the order of a sequence's steps matters to a model, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Statefulness {
    Stateless,
    /// It may pass its steps on to a model that keeps state.
    Unknown,
    Stateful,
}

#[derive(Clone, Debug, Default)]
pub struct Sequence {
    /// 0 and the empty string mean none.
    pub id: Option<SequenceId>,
    pub starts: bool,
    pub ends: bool,
}

impl Sequence {
    pub const PARAMETERS: [&str; 3] = ["sequence_id", "sequence_start", "sequence_end"];
    const NOT_OPEN: &str = "is not open here";

    /// Returns the error for a step of a sequence that the model does not have.
    pub(crate) fn not_open(id: &SequenceId, reason: impl std::fmt::Display) -> Error {
        Error::invalid(format!("sequence {id} {}: {reason}", Self::NOT_OPEN))
            .with_advice("begin one with 'sequence_start'")
            .with_code(ErrorCode::SequenceNotOpen)
    }

    /// Restores the code of such an error after it has been outside our processes, where errors
    /// are only text: in a model's Python code, or in the answer of another server.
    pub fn recognise_refusal(foreign: Error) -> Error {
        if foreign.message().contains(Self::NOT_OPEN) {
            foreign.with_code(ErrorCode::SequenceNotOpen)
        } else {
            foreign
        }
    }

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
    /// The sequence that a request names, whatever else is wrong with it.
    pub fn of(request: &Request) -> Option<Self> {
        let (_, id) = request.parameters.iter().rfind(|(key, _)| key == "sequence_id")?;
        Some(Self { tenant: request.tenant, id: SequenceId::read(id).ok()?? })
    }
}

impl SequenceId {
    /// From the parameter `sequence_id`.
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
            // Triton's clients send it as a signed number, whatever its size.
            Parameter::Int(number) => number as u64,
            _ => value.to_unsigned("sequence_id")?,
        };
        Ok((number != 0).then_some(Self::Number(number)))
    }

    /// The id as a model gets it, where that is a string. A number and its digits are then the same.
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
