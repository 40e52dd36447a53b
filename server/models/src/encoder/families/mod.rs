//! The families of encoders, one file each.

mod bert;
mod family;
mod mpnet;
mod roberta;

pub use self::family::{EncoderFamily, RelativeBias};

/// Each `model_type` that is supported, with its family.
pub const FAMILIES: [(&str, &EncoderFamily); 5] = [
    ("bert", &bert::BERT),
    ("roberta", &roberta::ROBERTA),
    ("xlm-roberta", &roberta::ROBERTA),
    ("camembert", &roberta::ROBERTA),
    ("mpnet", &mpnet::MPNET),
];
