//! The pooling modes of sentence-transformers, which reduce an input's hidden states to one vector.

/// A pooling mode. A variant's position is hashed into the model's identity, so a new variant goes
/// last.
#[derive(Clone, Copy, PartialEq)]
pub enum Pooling {
    /// The state of the first token, which BERT calls `[CLS]`.
    Cls,
    /// The largest value in each dimension.
    Max,
    Mean,
    /// The sum of the states, divided by the square root of their number.
    MeanSqrtLen,
    /// A mean in which each token's weight is its position, counted from 1.
    WeightedMean,
    LastToken,
}

impl Pooling {
    /// Every mode, in the order in which the results of several flags are concatenated.
    pub const ALL: [Self; 6] =
        [Self::Cls, Self::Max, Self::Mean, Self::MeanSqrtLen, Self::WeightedMean, Self::LastToken];

    /// Finds a mode by its name, in upper or lower case.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|pooling| pooling.name().eq_ignore_ascii_case(name))
    }

    /// Returns the valid names as a phrase for an error message.
    pub fn valid_names() -> String {
        format!("one of {}", Self::ALL.map(Self::name).join(", "))
    }

    /// Returns the mode's name, as `pooling_mode` has it in the config of a `Pooling` module.
    fn name(self) -> &'static str {
        match self {
            Self::Cls => "cls",
            Self::Max => "max",
            Self::Mean => "mean",
            Self::MeanSqrtLen => "mean_sqrt_len_tokens",
            Self::WeightedMean => "weightedmean",
            Self::LastToken => "lasttoken",
        }
    }

    /// Returns the flag that turns the mode on in the configs of older releases.
    pub fn legacy_flag(self) -> &'static str {
        match self {
            Self::Cls => "pooling_mode_cls_token",
            Self::Max => "pooling_mode_max_tokens",
            Self::Mean => "pooling_mode_mean_tokens",
            Self::MeanSqrtLen => "pooling_mode_mean_sqrt_len_tokens",
            Self::WeightedMean => "pooling_mode_weightedmean_tokens",
            Self::LastToken => "pooling_mode_lasttoken",
        }
    }

    /// Pools the hidden states of one input, which must have at least one.
    pub fn apply(self, states: &[&[f32]]) -> Vec<f32> {
        let count = states.len() as f32;
        match self {
            Self::Cls => states[0].to_vec(),
            Self::Max => elementwise_max(states),
            Self::Mean => weighted_sum(states, |_| count.recip()),
            Self::MeanSqrtLen => weighted_sum(states, |_| count.sqrt().recip()),
            Self::WeightedMean => {
                weighted_sum(states, |index| 2.0 * (index + 1) as f32 / (count * (count + 1.0)))
            }
            Self::LastToken => states[states.len() - 1].to_vec(),
        }
    }
}

/// Adds up the states, each scaled by the weight for its token's index.
fn weighted_sum(states: &[&[f32]], weight_at: impl Fn(usize) -> f32) -> Vec<f32> {
    let mut sums = vec![0.0; states[0].len()];
    for (index, &state) in states.iter().enumerate() {
        let weight = weight_at(index);
        for (sum, value) in sums.iter_mut().zip(state) {
            *sum += weight * value;
        }
    }
    sums
}

fn elementwise_max(states: &[&[f32]]) -> Vec<f32> {
    let mut maxima = vec![f32::NEG_INFINITY; states[0].len()];
    for &state in states {
        for (maximum, value) in maxima.iter_mut().zip(state) {
            *maximum = maximum.max(*value);
        }
    }
    maxima
}
