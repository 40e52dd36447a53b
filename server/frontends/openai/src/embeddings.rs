//! The codec of `/v1/embeddings`.

use std::slice::ChunksExactMut;

use base64::{Engine, prelude::BASE64_STANDARD};
use despina_tensor::{Error, Result};
use despina_text::{
    Encoding, Fields, Token,
    encoding::{EncoderInput, InputBuilder, normalize, truncation},
    json::{self, RawInputs},
    mismatch,
};
use serde_json::Value;

use crate::{
    context::DecodeContext,
    encoder::{EncoderModel, EncoderRequest, VectorFormat, float_array},
    json_text::write_array,
    models::Capability,
};

const INPUT_FORMS: &str = "a string, an array of token ids, or an array of either";

/// The form in which a request wants its embeddings.
pub struct EmbeddingFormat {
    is_base64: bool,
    /// The number of leading dimensions to keep of each vector.
    dimensions: usize,
}

pub fn read(
    context: &DecodeContext,
    fields: &mut Fields,
) -> Result<EncoderRequest<EmbeddingFormat>> {
    let model = EncoderModel::read(context, fields, Capability::Embed)?;
    let reader = model.encoding.reader(truncation(fields)?)?;
    let is_base64 = match fields.text("encoding_format")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(other) => return Err(mismatch("encoding_format", "float or base64", &other.into())),
    };
    let all_dimensions = model.encoding.dimensions;
    let dimensions = fields.count("dimensions", 1..=all_dimensions)?.unwrap_or(all_dimensions);
    let inputs = read_inputs(fields, &reader)?;
    model.into_request(context, fields, &inputs, EmbeddingFormat { is_base64, dimensions })
}

fn read_inputs(fields: &mut Fields, reader: &InputBuilder<'_>) -> Result<Vec<EncoderInput>> {
    match fields.inputs("input") {
        Some(RawInputs::One(item)) => Ok(vec![read_input("input", item, reader)?]),
        Some(RawInputs::List(items)) => {
            Encoding::check_count("input", items.len())?;
            let read = |(index, item)| read_input(&format!("input[{index}]"), item, reader);
            items.into_iter().enumerate().map(read).collect()
        }
        None => Err(Error::invalid_field("input", format_args!("is required: {INPUT_FORMS}"))),
    }
}

fn read_input(path: &str, item: json::RawInput, reader: &InputBuilder<'_>) -> Result<EncoderInput> {
    match item {
        json::RawInput::Json(Value::String(text)) => reader.text(path, &text),
        ids => {
            // The reader checks the ids against the model's vocabulary.
            let tokens = ids.into_tokens(path, INPUT_FORMS, Token::MAX as usize)?;
            reader.ids(path, EncoderInput { types: vec![0; tokens.len()], tokens })
        }
    }
}

impl VectorFormat for EmbeddingFormat {
    fn write_start(self, vectors: ChunksExactMut<'_, f32>, encoding: &Encoding) -> String {
        let Self { is_base64, dimensions } = self;
        let item = |(index, vector): (usize, &mut [f32])| {
            let vector = &mut vector[..dimensions];
            if dimensions < encoding.dimensions && encoding.is_normalized {
                normalize(vector);
            }
            let embedding = if is_base64 { base64_string(vector) } else { float_array(vector) };
            format!(r#"{{"object":"embedding","index":{index},"embedding":{embedding}}}"#)
        };
        let mut body = r#"{"object":"list","data":"#.to_owned();
        write_array(&mut body, vectors.enumerate().map(item));
        body
    }
}

/// Returns a JSON string that holds the vector's little-endian bytes in Base64.
fn base64_string(vector: &[f32]) -> String {
    let bytes: Vec<_> = vector.iter().flat_map(|value| value.to_le_bytes()).collect();
    Value::from(BASE64_STANDARD.encode(bytes)).to_string()
}
