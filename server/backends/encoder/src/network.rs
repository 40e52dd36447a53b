//! From inputs to vectors, on our engine or on an ONNX export.

use despina_core::{
    Name, Named, RequestedOutput,
    scheduler::{Function, call_contained},
    spelling,
};
use despina_cpu::{CpuEncoder, EncoderInput, EncoderOutput};
use despina_engine::MemoryReservation;
use despina_models::{
    Quantization,
    encoder::{EncoderCheckpoint, EncoderSpec},
};
use despina_onnx::Export;
use despina_tensor::{DataType, Error, Quoted, Result, Shape, Tensor};
use despina_text::{encoding::Input, portable::Identity};
use serde_json::Value;

use crate::{EncoderBackend, head::Head};

const INPUTS: [&str; 4] = ["input_ids", "attention_mask", "token_type_ids", "position_ids"];

/// A network that has been checked, and not loaded.
pub enum Blueprint {
    Native(Box<EncoderCheckpoint>),
    Onnx(Box<Graph>),
}

pub struct Graph {
    export: Export,
    inputs: Vec<(Name, DataType)>,
    pub output: Name,
    /// Whether the output has one row for a text, and not one for each token.
    pub is_pooled: bool,
    width: usize,
    /// What `position_ids` begins with.
    first_position: usize,
}

impl Blueprint {
    pub fn is_onnx(&self) -> bool {
        matches!(self, Self::Onnx(_))
    }

    pub fn likely_bytes(&self, quantize: Option<Quantization>) -> usize {
        match self {
            Self::Native(checkpoint) => checkpoint.likely_bytes(quantize),
            Self::Onnx(graph) => graph.export.byte_size(),
        }
    }

    /// It reads every weight.
    pub fn identity(&self, quantize: Option<Quantization>) -> Result<Identity> {
        Ok(match self {
            Self::Native(checkpoint) => {
                Identity::of("native").with(&CpuEncoder::fingerprint(checkpoint, quantize)?)
            }
            Self::Onnx(graph) => Identity::of("onnx")
                .with(&graph.export.digest()?)
                .with(graph.output.as_bytes())
                .with(&(graph.first_position as u64).to_le_bytes()),
        })
    }

    /// The length of each row that it gives.
    pub fn width(&self) -> usize {
        match self {
            Self::Native(checkpoint) => checkpoint.spec.hidden_size,
            Self::Onnx(graph) => graph.width,
        }
    }
}

impl Graph {
    pub const LOGITS: &str = "logits";

    /// With `pools`, an output with a row for each token is the best.
    pub fn new(export: Export, config: &Value, pools: bool) -> Result<Self> {
        let input = |(name, data_type): (&str, Option<DataType>)| match data_type {
            Some(data_type @ (DataType::Int64 | DataType::Int32)) if INPUTS.contains(&name) => {
                Ok((name.into(), data_type))
            }
            _ => Err(Error::unsupported(format!(
                "input {} is not supported; an encoder's are INT64 or INT32, and among {}",
                Quoted(name),
                spelling::list(INPUTS)
            ))),
        };
        let inputs = export.inputs().map(input).collect::<Result<_>>()?;
        let rank = |&(name, dims): &(&str, &[i64])| match (name, dims.len()) {
            (Self::LOGITS, 3) => None,
            (_, 3) if pools => Some(0),
            ("sentence_embedding", _) => Some(1),
            (Self::LOGITS, _) => Some(2),
            (_, 0 | 3) => Some(3),
            (_, 2) => Some(4),
            _ => None,
        };
        let (output, dims) =
            export.outputs().filter(|it| rank(it).is_some()).min_by_key(rank).ok_or_else(|| {
                Error::unsupported(
                    "it has no FP32 output with a text's states, its embedding or its logits",
                )
            })?;
        let is_pooled = dims.len() == 2 || [Self::LOGITS, "sentence_embedding"].contains(&output);
        let stated = match output {
            Self::LOGITS => config["id2label"].as_object().map(|labels| labels.len()),
            _ => config["hidden_size"].as_u64().map(|size| size as usize),
        };
        let width = dims
            .last()
            .and_then(|&size| usize::try_from(size).ok())
            .or(stated)
            .filter(|&size| size > 0);
        let width = width.ok_or_else(|| {
            Error::invalid(format!(
                "the size of output '{output}' is not stated; put the model's config.json beside it"
            ))
        })?;
        let first_position =
            EncoderSpec::from_config(config).map_or(0, |spec| spec.first_position());
        Ok(Self { inputs, output: output.into(), is_pooled, width, first_position, export })
    }

    /// Alone, since padding costs more than batching saves.
    fn run(&self, function: &mut dyn Function, input: &Input) -> Result<Vec<f32>> {
        let count = input.tokens.len();
        let tensor = |(name, data_type): &(Name, DataType)| {
            let value = |at: usize| match name.as_str() {
                "input_ids" => input.tokens[at],
                "token_type_ids" => input.types[at].into(),
                "position_ids" => (self.first_position + at) as u32,
                _ => 1,
            };
            let size = data_type.byte_size().unwrap_or(0);
            let bytes =
                (0..count).flat_map(|at| u64::from(value(at)).to_le_bytes().into_iter().take(size));
            let tensor = Tensor::new(*data_type, Shape::new([1, count])?, Vec::from_iter(bytes))?;
            Ok(Named { name: name.clone(), tensor })
        };
        let mut inputs = self.inputs.iter().map(tensor).collect::<Result<Vec<_>>>()?;
        let wanted = [RequestedOutput { name: self.output.clone(), ..Default::default() }];
        let outputs = call_contained(function, &mut inputs, &wanted)?;
        let bytes =
            outputs.first().map(|output| output.tensor.buffer().to_bytes()).unwrap_or_default();
        let values =
            Vec::from_iter(bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)));
        match values.len() == self.width * if self.is_pooled { 1 } else { count } {
            true => Ok(values),
            false => Err(Error::internal(format!(
                "output '{}' has {} values for {count} tokens, in rows of {}",
                self.output,
                values.len(),
                self.width
            ))),
        }
    }
}

pub struct Network {
    body: Body,
    head: Head,
    /// The room for an export. Our own engine reserves its own.
    _reservation: Option<MemoryReservation>,
}

enum Body {
    Native(Box<CpuEncoder>),
    Onnx(Box<Graph>, Box<dyn Function>),
}

impl Network {
    /// Also gives what runs it, for the log.
    pub fn start(
        blueprint: Blueprint,
        head: Head,
        backend: &EncoderBackend,
        quantize: Option<Quantization>,
    ) -> Result<(String, Self)> {
        let reservation =
            blueprint.is_onnx().then(|| MemoryReservation::new(blueprint.likely_bytes(None)));
        let reservation = reservation.transpose()?;
        let (engine, body) = match blueprint {
            Blueprint::Native(checkpoint) => {
                let model_type = checkpoint.spec.model_type;
                let encoder =
                    CpuEncoder::load(*checkpoint, backend.isa, backend.threads, quantize)?;
                (
                    format!(
                        "{model_type} {:?} {} kernels",
                        encoder.weight_format(),
                        backend.isa.name()
                    ),
                    Body::Native(encoder.into()),
                )
            }
            Blueprint::Onnx(graph) => {
                let (engine, function) = graph.export.start(&graph.output)?;
                (engine, Body::Onnx(graph, function))
            }
        };
        Ok((engine, Self { body, head, _reservation: reservation }))
    }

    pub fn weight_bytes(&self) -> usize {
        match &self.body {
            Body::Native(encoder) => encoder.weight_bytes(),
            Body::Onnx(graph, _) => graph.export.byte_size(),
        }
    }

    pub fn run(&mut self, inputs: &[&Input]) -> Result<Vec<Vec<f32>>> {
        let head = &self.head;
        match &mut self.body {
            Body::Native(encoder) => {
                let texts = Vec::from_iter(inputs.iter().map(|input| EncoderInput {
                    tokens: &input.tokens,
                    token_types: &input.types,
                }));
                let first_only = head.needs_only_the_first();
                let output =
                    if first_only { EncoderOutput::FirstToken } else { EncoderOutput::EveryToken };
                let mut rows = encoder.run(&texts, output)?;
                let counts =
                    inputs.iter().map(|input| if first_only { 1 } else { input.tokens.len() });
                Ok(counts
                    .map(|count| head.apply(&Vec::from_iter(rows.by_ref().take(count))))
                    .collect())
            }
            Body::Onnx(graph, function) => {
                let states = inputs.iter().map(|input| graph.run(&mut **function, input));
                states
                    .map(|states| Ok(head.apply(&Vec::from_iter(states?.chunks(graph.width)))))
                    .collect()
            }
        }
    }
}
