//! Log-probabilities, and the JSON that carries them in a tensor.
//!
//! The JSON has the form of Triton's vLLM backend. It is an array with an object for each position,
//! which maps token ids to their details and has the chosen token first:
//! `[{"42": {"logprob": -0.1, "rank": 1, "decoded_token": "a"}}]`.

use despina_tensor::{Error, Result};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value};

use crate::{Token, Tokenizer};

/// The log-probabilities at one position: the chosen token's, and those of the likeliest tokens.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprobs {
    pub token: Token,
    pub logprob: f32,
    /// The chosen token's rank, which is 1 for the likeliest. Of equals, the lower id ranks first.
    pub rank: usize,
    /// The likeliest tokens with their log-probabilities, from the likeliest on.
    pub top: Vec<(Token, f32)>,
}

/// One token at one position.
struct RankedToken {
    token: Token,
    logprob: f32,
    rank: usize,
}

/// The JSON for one token at one position.
#[derive(Serialize)]
struct TokenDetails<'a> {
    logprob: f32,
    rank: usize,
    decoded_token: std::borrow::Cow<'a, str>,
}

/// Serialises one position, with the tokenizer that spells its tokens.
struct PositionWriter<'a>(&'a TokenLogprobs, &'a Tokenizer);

impl Serialize for PositionWriter<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(scored, tokenizer) = self;
        let chosen =
            RankedToken { token: scored.token, logprob: scored.logprob, rank: scored.rank };
        let top = (1..).zip(&scored.top).map(|(rank, &(token, logprob))| RankedToken {
            token,
            logprob,
            rank,
        });
        let others = top.filter(|other| other.token != scored.token);
        let all = std::iter::once(chosen).chain(others);
        serializer.collect_map(all.map(|RankedToken { token, logprob, rank }| {
            let decoded_token = String::from_utf8_lossy(tokenizer.piece(token));
            (token, TokenDetails { logprob, rank, decoded_token })
        }))
    }
}

/// A parsed position, with all of its tokens in `top`. Each position is converted as soon as it is
/// read, so that only one at a time takes the memory of a JSON tree.
#[derive(Deserialize)]
#[serde(try_from = "Map<String, Value>")]
struct ParsedPosition(TokenLogprobs);

impl TryFrom<Map<String, Value>> for ParsedPosition {
    type Error = &'static str;

    fn try_from(position: Map<String, Value>) -> Result<Self, Self::Error> {
        let parse = |(token, details): (String, Value)| {
            Some(RankedToken {
                token: token.parse().ok()?,
                logprob: details["logprob"].as_f64()? as f32,
                rank: details["rank"].as_u64()? as usize,
            })
        };
        let entries: Option<Vec<RankedToken>> = position.into_iter().map(parse).collect();
        let mut entries = entries.ok_or("a token lacks its details")?;
        let &RankedToken { token, logprob, rank } =
            entries.first().ok_or("a position has no token")?;
        entries.sort_by_key(|entry| entry.rank);
        let top = entries.iter().map(|entry| (entry.token, entry.logprob)).collect();
        Ok(Self(TokenLogprobs { token, logprob, rank, top }))
    }
}

impl TokenLogprobs {
    /// Appends this position to `items`, which is the content of a JSON array without its brackets.
    pub fn append_to(&self, items: &mut Vec<u8>, tokenizer: &Tokenizer) {
        if !items.is_empty() {
            items.push(b',');
        }
        serde_json::to_writer(items, &PositionWriter(self, tokenizer))
            .expect("integers serve as keys");
    }

    /// Returns the JSON array of these positions.
    pub fn write_all(all: &[Self], tokenizer: &Tokenizer) -> String {
        let positions: Vec<_> =
            all.iter().map(|scored| PositionWriter(scored, tokenizer)).collect();
        serde_json::to_string(&positions).expect("integers serve as keys")
    }

    /// Parses a JSON array of positions, and keeps the `top` likeliest tokens of each.
    pub fn read_all(json: &[u8], top: usize) -> Result<Vec<Self>> {
        let all: Vec<ParsedPosition> = serde_json::from_slice(json)
            .map_err(|_| Error::internal("the model's log-probabilities are malformed"))?;
        let mut all: Vec<Self> = all.into_iter().map(|ParsedPosition(scored)| scored).collect();
        for scored in &mut all {
            scored.top.truncate(top);
        }
        Ok(all)
    }
}
