//! MPNet: RoBERTa with a relative position bias, and with no segments.

use super::{
    bert::BERT,
    family::{EncoderFamily, LayerNames, RelativeBias},
};

pub const MPNET: EncoderFamily = EncoderFamily {
    positions_follow_padding: true,
    fixed_pad_token_id: Some(1),
    has_token_types: false,
    // MPNet's code fixes these two numbers, whatever its config says.
    relative_bias: Some(RelativeBias {
        name: "encoder.relative_attention_bias",
        buckets: 32,
        max_distance: 128,
    }),
    names: LayerNames {
        query: "attention.attn.q",
        key: "attention.attn.k",
        value: "attention.attn.v",
        attention_output: "attention.attn.o",
        attention_norm: "attention.LayerNorm",
        ..BERT.names
    },
};
