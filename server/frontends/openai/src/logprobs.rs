//! Log-probabilities in the two forms that OpenAI has for them.

use despina_text::{Scored, Token, Tokenizer};
use serde_json::{Map, Value, json};

use crate::generation::Delta;

pub fn for_chat(tokenizer: &Tokenizer, scores: &[Scored]) -> Value {
    let entry = |(token, logprob): (Token, f32)| {
        let piece = tokenizer.piece(token);
        json!({"token": spell(piece, ""), "logprob": logprob, "bytes": piece})
    };
    let position = |scored: &Scored| {
        let mut chosen = entry((scored.token, scored.logprob));
        chosen["top_logprobs"] = scored.top.iter().copied().map(entry).collect();
        chosen
    };
    json!({"content": Vec::from_iter(scores.iter().map(position)), "refusal": null})
}

/// `offset` is how many characters the choice's earlier tokens had.
pub fn for_completion(tokenizer: &Tokenizer, delta: &Delta, offset: &mut isize) -> Value {
    *offset -= delta.unseen as isize;
    let name = |token| spell(tokenizer.piece(token), "bytes:");
    let (mut tokens, mut logprobs, mut tops, mut offsets) = (vec![], vec![], vec![], vec![]);
    let scored = delta.scores.iter().map(|scored| (scored.token, Some(scored)));
    for (token, scored) in delta.unscored.map(|token| (token, None)).into_iter().chain(scored) {
        tokens.push(name(token));
        logprobs.push(scored.map(|scored| scored.logprob));
        tops.push(scored.map(|scored| {
            let mut top = Map::new();
            for (token, logprob) in scored.top.iter().copied().chain([(token, scored.logprob)]) {
                top.entry(name(token)).or_insert(logprob.into());
            }
            top
        }));
        offsets.push(0.max(*offset));
        *offset += characters(tokenizer.piece(token)) as isize;
    }
    json!({"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets})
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
