//! RoBERTa, XLM-RoBERTa and CamemBERT: BERT with positions that start after the padding token's id.

use super::{bert::BERT, family::EncoderFamily};

pub const ROBERTA: EncoderFamily = EncoderFamily { positions_follow_padding: true, ..BERT };
