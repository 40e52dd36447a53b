//! The ways in which one family of encoders differs from another.

use serde::Serialize;

/// A family's arithmetic, and the names of its weights.
#[derive(Serialize)]
pub struct EncoderFamily {
    /// Whether positions start after the padding token's id and skip padding tokens. Otherwise they
    /// count every token from 0.
    pub positions_follow_padding: bool,
    /// The padding token's id, if the family's code fixes it whatever config.json says.
    pub fixed_pad_token_id: Option<usize>,
    /// Whether a token's embedding includes that of its segment.
    pub has_token_types: bool,
    pub relative_bias: Option<RelativeBias>,
    pub names: LayerNames,
}

/// A learned bias on attention scores, which depends on the distance from the query to the key.
#[derive(Clone, Copy, Serialize)]
pub struct RelativeBias {
    /// The name of the table, which has a row for each bucket and a column for each head.
    pub name: &'static str,
    pub buckets: usize,
    /// The distance from which all keys on one side share a bucket.
    pub max_distance: usize,
}

/// The names of a layer's modules, after `encoder.layer.N.`.
#[derive(Serialize)]
pub struct LayerNames {
    pub query: &'static str,
    pub key: &'static str,
    pub value: &'static str,
    pub attention_output: &'static str,
    pub attention_norm: &'static str,
    pub intermediate: &'static str,
    pub output: &'static str,
    pub output_norm: &'static str,
}

impl RelativeBias {
    /// Returns the bucket for a key that lies `distance` tokens after its query.
    ///
    /// Half of the buckets are for keys after the query. On each side, the first half of the
    /// buckets hold one distance each, and the rest grow by a constant factor.
    pub fn bucket(&self, distance: isize) -> usize {
        let exact = self.buckets / 4;
        let magnitude = distance.unsigned_abs();
        let on_its_side = if magnitude < exact {
            magnitude
        } else {
            let growth = (magnitude as f32 / exact as f32).ln();
            let share = growth / (self.max_distance as f32 / exact as f32).ln();
            exact + ((share * exact as f32) as usize).min(exact - 1)
        };
        if distance > 0 { self.buckets / 2 + on_its_side } else { on_its_side }
    }
}
