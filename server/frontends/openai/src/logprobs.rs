//! Log-probabilities in the two forms that OpenAI has for them.
//!
//! They are written as text a position at a time, since a tree of all would take ten times the memory.

use despina_text::{Scored, Token, Tokenizer};
use serde_json::{Map, Value, json};

use crate::{chunks::write_array, generation::Delta};

pub fn write_for_chat(out: &mut String, tokenizer: &Tokenizer, scores: &[Scored]) {
    let entry = |(token, logprob): (Token, f32)| {
        let piece = tokenizer.piece(token);
        json!({"token": spell(piece, ""), "logprob": logprob, "bytes": piece})
    };
    let position = |scored: &Scored| {
        let mut chosen = entry((scored.token, scored.logprob));
        chosen["top_logprobs"] = scored.top.iter().copied().map(entry).collect();
        chosen
    };
    *out += r#"{"content":"#;
    write_array(out, scores.iter().map(position));
    *out += r#","refusal":null}"#;
}

/// `offset` is how many characters the choice's earlier tokens had.
pub fn write_for_completion(
    out: &mut String,
    tokenizer: &Tokenizer,
    delta: &Delta,
    offset: &mut isize,
) {
    let name = |token| spell(tokenizer.piece(token), "bytes:");
    let scored = delta.scores.iter().map(|scored| (scored.token, Some(scored)));
    let positions = delta.unscored.map(|token| (token, None)).into_iter().chain(scored);
    let top = |scored: &Scored| {
        let mut top = Map::new();
        for (token, logprob) in scored.top.iter().copied().chain([(scored.token, scored.logprob)]) {
            top.entry(name(token)).or_insert(logprob.into());
        }
        top
    };
    *out += r#"{"tokens":"#;
    write_array(out, positions.clone().map(|(token, _)| Value::from(name(token))));
    *out += r#","token_logprobs":"#;
    write_array(out, positions.clone().map(|(_, scored)| Value::from(scored.map(|it| it.logprob))));
    *out += r#","top_logprobs":"#;
    write_array(out, positions.clone().map(|(_, scored)| Value::from(scored.map(top))));
    *out += r#","text_offset":"#;
    *offset -= delta.unseen as isize;
    let start = |(token, _)| {
        let start = 0.max(*offset);
        *offset += characters(tokenizer.piece(token)) as isize;
        start
    };
    write_array(out, positions.map(start));
    out.push('}');
}

/// Those that begin in the piece.
pub fn characters(piece: &[u8]) -> usize {
    piece.iter().filter(|&&byte| byte & 0xc0 != 0x80).count()
}

/// A token that is not whole characters is spelt in escapes, after `prefix`.
pub fn spell(piece: &[u8], prefix: &str) -> String {
    str::from_utf8(piece)
        .map_or_else(|_| format!("{prefix}{}", piece.escape_ascii()), str::to_owned)
}
