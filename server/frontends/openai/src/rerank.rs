//! The codecs of `/v1/rerank` and `/v1/beta/relevance`, which score documents for a query.
//!
//! A cross-encoder scores each pair of the query and a document. An embedding model embeds each text
//! alone, with the query last, and the score is the similarity of two vectors.

use std::slice::ChunksExactMut;

use despina_tensor::{Error, Quoted, Result};
use despina_text::{
    Encoding, Fields,
    encoding::{EncoderInput, EncoderPurpose, truncation},
    mismatch,
};
use serde_json::json;

use crate::{
    context::DecodeContext,
    encoder::{EncoderModel, EncoderRequest, VectorFormat, float_array},
    json_text::write_array,
    models::Capability,
};

/// The answer of `/v1/rerank`, which lists the best documents first.
pub struct RankingFormat {
    /// The most results to return.
    top_n: usize,
    /// The texts of the documents, if the results repeat them.
    documents: Option<Vec<String>>,
}

/// The answer of `/v1/beta/relevance`, which has only the scores, in the documents' order.
pub struct RelevanceFormat;

/// A query and its documents, tokenised for one model.
struct ScoringInputs {
    inputs: Vec<EncoderInput>,
    documents: Vec<String>,
}

pub fn read_rerank(
    context: &DecodeContext,
    fields: &mut Fields,
) -> Result<EncoderRequest<RankingFormat>> {
    let model = EncoderModel::read(context, fields, Capability::Score)?;
    let ScoringInputs { inputs, documents } = read_inputs(&model, fields)?;
    fields.alias("top_k", "top_n");
    // vLLM's clients send 0 for all results.
    let top_n = fields.count("top_n", 0..=usize::MAX)?.filter(|&count| count > 0);
    let returns_documents = fields.flag("return_documents")?.unwrap_or(false);
    let format = RankingFormat {
        top_n: top_n.unwrap_or(usize::MAX),
        documents: returns_documents.then_some(documents),
    };
    model.into_request(context, fields, &inputs, format)
}

pub fn read_relevance(
    context: &DecodeContext,
    fields: &mut Fields,
) -> Result<EncoderRequest<RelevanceFormat>> {
    let model = EncoderModel::read(context, fields, Capability::Score)?;
    let inputs = read_inputs(&model, fields)?.inputs;
    model.into_request(context, fields, &inputs, RelevanceFormat)
}

fn read_inputs(model: &EncoderModel, fields: &mut Fields) -> Result<ScoringInputs> {
    let Encoding { purpose, dimensions, .. } = *model.encoding;
    let reader = model.encoding.reader(truncation(fields)?)?;
    if purpose == EncoderPurpose::Scores && dimensions != 1 {
        let name = Quoted(&model.name);
        let cause =
            format!("model {name} gives {dimensions} scores for a pair, and this route needs one");
        return Err(Error::invalid(cause).with_advice("call it over v2"));
    }
    let Some(query) = fields.text("query")? else {
        return Err(Error::invalid_field("query", "is required: a string"));
    };
    let Some(given) = fields.array("documents")? else {
        return Err(Error::invalid_field("documents", "is required: an array of strings"));
    };
    Encoding::check_count("documents", given.len())?;
    // For an embedding model, the query is one more text.
    if purpose == EncoderPurpose::Embeds && given.len() == Encoding::MAX_TEXTS {
        let problem = format!("may have {} texts for an embedding model", Encoding::MAX_TEXTS - 1);
        return Err(Error::invalid_field("documents", problem).with_advice("send fewer"));
    }

    let query = reader.words("query", &query, true)?;
    let mut inputs = Vec::new();
    let mut documents = Vec::new();
    for (index, document) in given.iter().enumerate() {
        let path = &format!("documents[{index}]");
        let Some(text) = document.as_str().or(document["text"].as_str()) else {
            return Err(mismatch(path, "a string, or an object with a 'text'", document));
        };
        inputs.push(match purpose {
            EncoderPurpose::Embeds => reader.text(path, text)?,
            EncoderPurpose::Scores => {
                reader.input(path, &[&query, &reader.words(path, text, false)?])?
            }
        });
        documents.push(text.to_owned());
    }
    if purpose == EncoderPurpose::Embeds {
        inputs.push(reader.input("query", &[&query])?);
    }
    Ok(ScoringInputs { inputs, documents })
}

impl VectorFormat for RankingFormat {
    fn holds_documents(&self) -> bool {
        self.documents.is_some()
    }

    fn write_start(self, vectors: ChunksExactMut<'_, f32>, encoding: &Encoding) -> String {
        let mut ranked: Vec<_> = scores(vectors, encoding).into_iter().enumerate().collect();
        ranked.sort_by(|(_, first), (_, second)| second.total_cmp(first));
        let result = |(index, score): (usize, f32)| {
            let document = match &self.documents {
                Some(documents) => format!(r#","document":{}"#, json!({"text": documents[index]})),
                None => String::new(),
            };
            format!(r#"{{"index":{index},"relevance_score":{score:?}{document}}}"#)
        };
        let mut body = format!(r#"{{"id":"rerank-{:032x}","results":"#, fastrand::u128(..));
        write_array(&mut body, ranked.into_iter().take(self.top_n).map(result));
        body
    }
}

impl VectorFormat for RelevanceFormat {
    fn write_start(self, vectors: ChunksExactMut<'_, f32>, encoding: &Encoding) -> String {
        format!(r#"{{"object":"list","data":{}"#, float_array(&scores(vectors, encoding)))
    }
}

/// Returns the score of each document.
fn scores(mut vectors: ChunksExactMut<'_, f32>, encoding: &Encoding) -> Vec<f32> {
    let query = if encoding.purpose == EncoderPurpose::Embeds { vectors.next_back() } else { None };
    let Some(query) = query else { return vectors.map(|vector| vector[0]).collect() };
    // Each document gets a fresh copy of the query, so that no score depends on those before it.
    vectors.map(|vector| encoding.similarity.between(&mut query.to_vec(), vector)).collect()
}
