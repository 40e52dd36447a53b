//! Embeddings, and scores of documents for a query, from any model that has an [`Encoding`].

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use despina_core::{Model, Named, Request, Response};
use despina_tensor::{DataType, Error, Quoted, Result, Tensor};
use despina_text::mismatch;
use despina_text::{
    Encoding, Fields, Token,
    encoding::{Input, Purpose, Reader, normalize, truncation},
    json::{self, Inputs},
};
use serde_json::{Value, json};

use crate::{
    Shared,
    chunks::write_array,
    foreign,
    models::{self, Encoder},
};

const INPUT_FORMS: &str = "a string, an array of token ids, or an array of either";

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Embeddings,
    Rerank,
    Relevance,
}

/// What is needed to answer a request, once the model has.
pub struct Pending {
    model_name: String,
    encoding: Arc<Encoding>,
    tokens: usize,
    form: Form,
}

enum Form {
    Embeddings {
        is_base64: bool,
        dimensions: usize,
    },
    /// With the documents, if they are to be returned.
    Ranking {
        top: usize,
        documents: Option<Vec<String>>,
    },
    Scores,
}

pub fn read(
    shared: &Shared,
    kind: Kind,
    fields: &mut Fields,
) -> Result<(Pending, Arc<Model>, Request)> {
    let Encoder { model, encoding, name } =
        models::encoder(shared, fields, kind == Kind::Embeddings)?;
    model.check_load()?;
    let reader = encoding.reader(truncation(fields)?)?;
    let (inputs, form) = match kind {
        Kind::Embeddings => embeddings(fields, &encoding, &reader)?,
        _ if encoding.purpose == Purpose::Scores && encoding.dimensions != 1 => {
            let problem = format!(
                "model {} gives {} scores for a pair, and this route needs one; call it over v2",
                Quoted(&name),
                encoding.dimensions
            );
            return Err(Error::invalid(problem));
        }
        _ => ranking(fields, kind, encoding.purpose, &reader)?,
    };
    foreign::refuse_for_encoding(fields, &encoding)?;
    shared.unknown.report(fields);
    let tensor = |name: &str, numbers: &mut dyn Iterator<Item = u32>| {
        Ok(Named {
            name: name.into(),
            tensor: Tensor::of_elements(DataType::Int32, numbers.map(u32::to_le_bytes))?,
        })
    };
    let tensors: [Result<_>; 3] = [
        tensor("input_ids", &mut inputs.iter().flat_map(|input| &input.tokens).copied()),
        tensor("input_lengths", &mut inputs.iter().map(|input| input.tokens.len() as u32)),
        tensor(
            "token_type_ids",
            &mut inputs.iter().flat_map(|input| &input.types).map(|&kind| kind.into()),
        ),
    ];
    let request =
        Request { inputs: tensors.into_iter().collect::<Result<_>>()?, ..Request::default() };
    let tokens = inputs.iter().map(|input| input.tokens.len()).sum();
    Ok((
        Pending { model_name: name, encoding: Arc::clone(&encoding), tokens, form },
        model,
        request,
    ))
}

fn embeddings(
    fields: &mut Fields,
    encoding: &Encoding,
    reader: &Reader<'_>,
) -> Result<(Vec<Input>, Form)> {
    let is_base64 = match fields.text("encoding_format")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(other) => {
            return Err(mismatch("encoding_format", "float or base64", &other.into()));
        }
    };
    let dimensions =
        fields.count("dimensions", 1..=encoding.dimensions)?.unwrap_or(encoding.dimensions);
    let (items, is_list) = match fields.inputs("input") {
        Some(Inputs::List(items)) => (items, true),
        Some(Inputs::One(item)) => (vec![item], false),
        None => {
            return Err(Error::invalid_field("input", format_args!("is required: {INPUT_FORMS}")));
        }
    };
    Encoding::check_count("input", items.len())?;
    let input = |(at, item): (usize, json::Input)| {
        let field = &if is_list { format!("input[{at}]") } else { "input".to_owned() };
        match item {
            json::Input::Json(Value::String(text)) => reader.text(field, &text),
            ids => {
                let tokens = ids.into_tokens(field, INPUT_FORMS, Token::MAX as usize)?;
                reader.ids(field, Input { types: vec![0; tokens.len()], tokens })
            }
        }
    };
    Ok((
        items.into_iter().enumerate().map(input).collect::<Result<_, _>>()?,
        Form::Embeddings { is_base64, dimensions },
    ))
}

/// For an embedding model, the last input is the query.
fn ranking(
    fields: &mut Fields,
    kind: Kind,
    purpose: Purpose,
    reader: &Reader<'_>,
) -> Result<(Vec<Input>, Form)> {
    let query = fields
        .text("query")?
        .ok_or_else(|| Error::invalid_field("query", "is required: a string"))?;
    let given = fields
        .array("documents")?
        .ok_or_else(|| Error::invalid_field("documents", "is required: an array of strings"))?;
    Encoding::check_count("documents", given.len())?;
    if purpose == Purpose::Embeds && given.len() == Encoding::MAX_TEXTS {
        let most = Encoding::MAX_TEXTS - 1;
        let problem = format_args!("may have {most} texts for an embedding model; send fewer");
        return Err(Error::invalid_field("documents", problem));
    }
    let (query, mut inputs, mut documents) =
        (reader.words("query", &query, true)?, Vec::new(), Vec::new());
    for (at, document) in given.iter().enumerate() {
        let field = &format!("documents[{at}]");
        let text = document.as_str().or(document["text"].as_str());
        let text =
            text.ok_or_else(|| mismatch(field, "a string, or an object with a 'text'", document))?;
        inputs.push(match purpose {
            Purpose::Embeds => reader.text(field, text)?,
            Purpose::Scores => {
                reader.input(field, &[&query, &reader.words(field, text, false)?])?
            }
        });
        documents.push(text.to_owned());
    }
    if purpose == Purpose::Embeds {
        inputs.push(reader.input("query", &[&query])?);
    }
    if kind == Kind::Relevance {
        return Ok((inputs, Form::Scores));
    }
    fields.alias("top_k", "top_n");
    // vLLM's clients send 0 for all.
    let top = fields.count("top_n", 0..=usize::MAX)?.filter(|&top| top > 0).unwrap_or(usize::MAX);
    let returns = fields.flag("return_documents")?.unwrap_or(false);
    Ok((inputs, Form::Ranking { top, documents: returns.then_some(documents) }))
}

impl Pending {
    pub fn holds_documents(&self) -> bool {
        matches!(self.form, Form::Ranking { documents: Some(_), .. })
    }

    /// Gives the body.
    pub fn finish(self, response: &Response) -> Result<String> {
        let Self { model_name, encoding, tokens, form } = self;
        let output =
            response.outputs.iter().find(|output| output.tensor.data_type() == DataType::Fp32);
        let bytes = output
            .ok_or_else(|| Error::internal("the model gave no vectors"))?
            .tensor
            .buffer()
            .to_bytes();
        let mut values =
            Vec::from_iter(bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)));
        let vectors = values.chunks_exact_mut(encoding.dimensions);
        // Written as FP32, which takes half the digits.
        let spell = |values: &[f32]| serde_json::to_string(values).expect("they are numbers");
        let mut body = match form {
            Form::Embeddings { is_base64, dimensions } => {
                let item = |(index, vector): (usize, &mut [f32])| {
                    let vector = &mut vector[..dimensions];
                    if dimensions < encoding.dimensions && encoding.is_normalized {
                        normalize(vector);
                    }
                    let embedding =
                        match is_base64 {
                            true => json!(BASE64_STANDARD.encode(Vec::from_iter(
                                vector.iter().flat_map(|it| it.to_le_bytes())
                            )))
                            .to_string(),
                            false => spell(vector),
                        };
                    format!(r#"{{"object":"embedding","index":{index},"embedding":{embedding}}}"#)
                };
                let mut body = r#"{"object":"list","data":"#.to_owned();
                write_array(&mut body, vectors.enumerate().map(item));
                body
            }
            Form::Scores => {
                format!(r#"{{"object":"list","data":{}"#, spell(&scores(vectors, &encoding)))
            }
            Form::Ranking { top, documents } => {
                let mut ranked = Vec::from_iter(scores(vectors, &encoding).into_iter().enumerate());
                ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
                let result = |(index, score): (usize, f32)| {
                    let document = documents
                        .as_ref()
                        .map(|all| format!(r#","document":{}"#, json!({"text": all[index]})));
                    format!(
                        r#"{{"index":{index},"relevance_score":{score:?}{}}}"#,
                        document.unwrap_or_default()
                    )
                };
                let mut body = format!(r#"{{"id":"rerank-{:032x}","results":"#, fastrand::u128(..));
                write_array(&mut body, ranked.into_iter().take(top).map(result));
                body
            }
        };
        let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
        body += &format!(r#","model":{},"usage":{usage}}}"#, json!(model_name));
        Ok(body)
    }
}

fn scores(mut vectors: std::slice::ChunksExactMut<'_, f32>, encoding: &Encoding) -> Vec<f32> {
    let query = if encoding.purpose == Purpose::Embeds { vectors.next_back() } else { None };
    let Some(query) = query else { return vectors.map(|vector| vector[0]).collect() };
    // Each document gets a fresh copy of the query, so that no score depends on those before it.
    vectors.map(|vector| encoding.similarity.between(&mut query.to_vec(), vector)).collect()
}
