//! BERT, and the models that copy it, such as MiniLM.

use super::family::{EncoderFamily, LayerNames};

pub const BERT: EncoderFamily = EncoderFamily {
    positions_follow_padding: false,
    fixed_pad_token_id: None,
    has_token_types: true,
    relative_bias: None,
    names: LayerNames {
        query: "attention.self.query",
        key: "attention.self.key",
        value: "attention.self.value",
        attention_output: "attention.output.dense",
        attention_norm: "attention.output.LayerNorm",
        intermediate: "intermediate.dense",
        output: "output.dense",
        output_norm: "output.LayerNorm",
    },
};
