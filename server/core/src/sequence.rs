//! A request's place in a sequence. It travels as three parameters, so whatever passes those on keeps it.

use std::fmt;

use despina_tensor::{Error, Quoted, Result};

use crate::{Name, Parameter, Parameters};

const MAX_ID_BYTES: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum SequenceId {
    Number(u64),
    Text(Name),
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
    /// In the error for a sequence that a model does not have, by which a gateway knows to ask another worker.
    pub const NOT_OPEN: &str = "is not open here";

    pub fn read(parameters: &Parameters) -> Result<Self> {
        let mut sequence = Self::default();
        for (key, value) in parameters {
            match (key.as_str(), value) {
                ("sequence_start", _) => sequence.starts = value.to_bool(key)?,
                ("sequence_end", _) => sequence.ends = value.to_bool(key)?,
                ("sequence_id", Parameter::Text(text)) if text.len() > MAX_ID_BYTES => {
                    return Err(Error::invalid(format!(
                        "'sequence_id' has {} bytes, over the limit of {MAX_ID_BYTES}",
                        text.len()
                    )));
                }
                ("sequence_id", Parameter::Text(text)) => {
                    sequence.id = (!text.is_empty()).then(|| SequenceId::Text(text.into()));
                }
                // Triton's clients send it as a signed number, whatever its size.
                ("sequence_id", &Parameter::Int(number)) => {
                    sequence.id = (number != 0).then_some(SequenceId::Number(number as u64));
                }
                ("sequence_id", _) => {
                    let number = value.to_unsigned(key)?;
                    sequence.id = (number != 0).then_some(SequenceId::Number(number));
                }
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

impl fmt::Display for SequenceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => Quoted(text).fmt(f),
        }
    }
}
