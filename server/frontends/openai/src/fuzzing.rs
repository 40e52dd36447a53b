//! What `fuzz/` runs.

use std::sync::Arc;

use crate::{
    parser::{Parser, Piece, append},
    tools::{Format::*, Outline, Reasoning},
};

/// A byte that picks the format, and then an answer. How the answer is cut must make no difference.
pub fn tool_calls(data: &[u8]) {
    let Some((&choice, text)) = data.split_first() else { return };
    let (choice, text) = (usize::from(choice), String::from_utf8_lossy(text));
    let outline = Arc::new(Outline {
        format: [Hermes, Llama, Mistral, MistralArgs, Plain].get(choice % 6).copied(),
        reasoning: [Reasoning::None, Reasoning::Possible, Reasoning::Begun][choice / 6 % 3],
        names: vec!["f".into(), "g".into()],
        is_single: choice / 18 % 2 == 1,
        is_either: choice / 36 % 2 == 1,
    });
    let parse = |cuts: &[&str]| {
        let (mut parser, mut pieces) = (Parser::new(Arc::clone(&outline)), Vec::new());
        for (at, cut) in cuts.iter().enumerate() {
            for mut piece in parser.read(cut, at + 1 == cuts.len()) {
                if let Piece::Call { id, .. } = &mut piece {
                    id.clear();
                }
                append(&mut pieces, piece);
            }
        }
        pieces
    };
    assert_eq!(parse(&[&text]), parse(&Vec::from_iter(text.split_inclusive(|_| true).chain([""]))));
}
