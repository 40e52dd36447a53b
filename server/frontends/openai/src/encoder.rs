//! What the codecs of embeddings and reranking have in common: the request to an encoder, and the
//! vectors in its response.

use std::{slice::ChunksExactMut, sync::Arc};

use despina_core::{Model, NamedTensor, Request, Response};
use despina_tensor::{DataType, Error, Result, Tensor};
use despina_text::{Encoding, Fields, encoding::EncoderInput};
use serde_json::json;

use crate::{context::DecodeContext, foreign_options, models::Capability};

/// A model that embeds or scores text.
pub struct EncoderModel {
    model: Arc<Model>,
    pub encoding: Arc<Encoding>,
    /// The model's name as the request spelt it, which may be an alias.
    pub name: String,
}

/// The way in which an endpoint writes a model's vectors.
pub trait VectorFormat: Send + 'static {
    /// Returns whether the format keeps the request's documents, in order to repeat them.
    fn holds_documents(&self) -> bool {
        false
    }

    /// Returns the answer's JSON object without its `model`, its `usage` and its closing brace. There
    /// is one vector for each input.
    fn write_start(self, vectors: ChunksExactMut<'_, f32>, encoding: &Encoding) -> String;
}

/// A request that is ready for its encoder, with the way to write its answer.
pub struct EncoderRequest<F> {
    pub model: Arc<Model>,
    pub request: Request,
    pub writer: EncoderWriter<F>,
}

/// Writes an encoder's response as JSON.
pub struct EncoderWriter<F> {
    model_name: String,
    encoding: Arc<Encoding>,
    token_count: usize,
    format: F,
}

impl EncoderModel {
    /// Takes the field `model`, which must name an encoder that is not overloaded.
    pub fn read(context: &DecodeContext, fields: &mut Fields, needed: Capability) -> Result<Self> {
        let (model, name) = context.model(fields, needed)?;
        model.check_load()?;
        let encoding = Arc::clone(model.encoding().expect("its capability was checked"));
        Ok(Self { model, encoding, name })
    }

    /// Checks the fields that the codec has left, and packs the inputs into one request.
    pub fn into_request<F>(
        self,
        context: &DecodeContext,
        fields: &mut Fields,
        inputs: &[EncoderInput],
        format: F,
    ) -> Result<EncoderRequest<F>> {
        let Self { model, encoding, name } = self;
        foreign_options::refuse_for_encoding(fields, &encoding)?;
        context.warn_of_unknown(fields);
        let ids = inputs.iter().flat_map(|input| &input.tokens).copied();
        let lengths = inputs.iter().map(|input| input.tokens.len() as u32);
        let type_ids = inputs.iter().flat_map(|input| &input.types).map(|&id| id.into());
        let tensors = vec![
            int32_input("input_ids", ids)?,
            int32_input("input_lengths", lengths)?,
            int32_input("token_type_ids", type_ids)?,
        ];
        let request = Request { inputs: tensors, tenant: context.tenant, ..Request::default() };
        let token_count = inputs.iter().map(|input| input.tokens.len()).sum();
        let writer = EncoderWriter { model_name: name, encoding, token_count, format };
        Ok(EncoderRequest { model, request, writer })
    }
}

impl<F: VectorFormat> EncoderWriter<F> {
    pub fn holds_documents(&self) -> bool {
        self.format.holds_documents()
    }

    /// Returns the body of the answer.
    pub fn write(self, response: &Response) -> Result<String> {
        let Self { model_name, encoding, token_count, format } = self;
        let is_vectors = |output: &&NamedTensor| output.tensor.data_type() == DataType::Fp32;
        let Some(output) = response.outputs.iter().find(is_vectors) else {
            return Err(Error::internal("the model gave no vectors"));
        };
        let bytes = output.tensor.buffer().to_bytes();
        let (words, _) = bytes.as_chunks();
        let mut values: Vec<_> = words.iter().map(|&word| f32::from_le_bytes(word)).collect();
        let mut body = format.write_start(values.chunks_exact_mut(encoding.dimensions), &encoding);
        let usage = json!({"prompt_tokens": token_count, "total_tokens": token_count});
        body += &format!(r#","model":{},"usage":{usage}}}"#, json!(model_name));
        Ok(body)
    }
}

/// Returns a JSON array of numbers. They are written as `f32`, which takes half the digits of the
/// `f64` in a JSON value.
pub fn float_array(values: &[f32]) -> String {
    serde_json::to_string(values).expect("numbers are JSON")
}

fn int32_input(name: &str, values: impl Iterator<Item = u32>) -> Result<NamedTensor> {
    let tensor = Tensor::of_elements(DataType::Int32, values.map(u32::to_le_bytes))?;
    Ok(NamedTensor { name: name.into(), tensor })
}
