//! Log-probabilities, and the JSON that carries them in a tensor. It is the form of Triton's vLLM
//! backend: for each position, an object from token ids to their details, the chosen token first.

use despina_tensor::{Error, Result};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value};

use crate::{Token, Tokenizer};

#[derive(Clone, Debug, PartialEq)]
pub struct Scored {
    pub token: Token,
    pub logprob: f32,
    /// 1 for the likeliest. Of equals, the lower id comes first.
    pub rank: usize,
    /// The likeliest tokens, in order.
    pub top: Vec<(Token, f32)>,
}

#[derive(Serialize)]
struct Details<'a> {
    logprob: f32,
    rank: usize,
    decoded_token: std::borrow::Cow<'a, str>,
}

struct Position<'a>(&'a Scored, &'a Tokenizer);

impl Serialize for Position<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(scored, tokenizer) = self;
        let others = (1..).zip(scored.top.iter().copied()).filter(|(_, top)| top.0 != scored.token);
        let all = [(scored.rank, (scored.token, scored.logprob))].into_iter().chain(others);
        serializer.collect_map(all.map(|(rank, (token, logprob))| {
            let decoded_token = String::from_utf8_lossy(tokenizer.piece(token));
            (token, Details { logprob, rank, decoded_token })
        }))
    }
}

/// A position as it was read, with all of its tokens in `top`. Only one at a time is a tree.
#[derive(Deserialize)]
#[serde(try_from = "Map<String, Value>")]
struct ParsedPosition(Scored);

impl TryFrom<Map<String, Value>> for ParsedPosition {
    type Error = &'static str;

    fn try_from(position: Map<String, Value>) -> Result<Self, Self::Error> {
        let entry = |(token, details): (String, Value)| {
            let logprob = details["logprob"].as_f64()? as f32;
            Some((details["rank"].as_u64()? as usize, (token.parse().ok()?, logprob)))
        };
        let entries = position.into_iter().map(entry).collect::<Option<Vec<_>>>();
        let mut entries = entries.ok_or("a token lacks its details")?;
        let &(rank, (token, logprob)) = entries.first().ok_or("a position has no token")?;
        entries.sort_by_key(|entry| entry.0);
        let top = entries.iter().map(|entry| entry.1).collect();
        Ok(Self(Scored { token, logprob, rank, top }))
    }
}

impl Scored {
    /// Adds this position to the items of a JSON array, which lack its brackets.
    pub fn append_to(&self, items: &mut Vec<u8>, tokenizer: &Tokenizer) {
        if !items.is_empty() {
            items.push(b',');
        }
        serde_json::to_writer(items, &Position(self, tokenizer)).expect("integers serve as keys");
    }

    pub fn write_all(all: &[Self], tokenizer: &Tokenizer) -> String {
        let positions: Vec<_> = all.iter().map(|scored| Position(scored, tokenizer)).collect();
        serde_json::to_string(&positions).expect("integers serve as keys")
    }

    /// `top` is how many of the likeliest tokens were asked for.
    pub fn read_all(json: &[u8], top: usize) -> Result<Vec<Self>> {
        let all: Vec<ParsedPosition> = serde_json::from_slice(json)
            .map_err(|_| Error::internal("the model's log-probabilities are malformed"))?;
        let mut all = Vec::from_iter(all.into_iter().map(|position| position.0));
        all.iter_mut().for_each(|scored| scored.top.truncate(top));
        Ok(all)
    }
}
