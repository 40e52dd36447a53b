//! From the states of a text's tokens to one row.

#[derive(Clone, Copy, PartialEq)]
pub enum Pooling {
    First,
    Max,
    Mean,
    /// The sum over the root of the count.
    Root,
    /// A mean in which each token weighs as much as its position, from 1 on.
    Weighted,
    Last,
}

/// With sentence-transformers' name for each, and its older flag.
pub const MODES: [(Pooling, &str, &str); 6] = [
    (Pooling::First, "cls", "pooling_mode_cls_token"),
    (Pooling::Max, "max", "pooling_mode_max_tokens"),
    (Pooling::Mean, "mean", "pooling_mode_mean_tokens"),
    (Pooling::Root, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    (Pooling::Weighted, "weightedmean", "pooling_mode_weightedmean_tokens"),
    (Pooling::Last, "lasttoken", "pooling_mode_lasttoken"),
];

impl Pooling {
    pub fn named(name: &str) -> Option<Self> {
        MODES.iter().find(|mode| mode.1.eq_ignore_ascii_case(name)).map(|mode| mode.0)
    }

    pub fn names() -> String {
        format!("one of {}", MODES.map(|mode| mode.1).join(", "))
    }

    pub fn apply(self, rows: &[&[f32]]) -> Vec<f32> {
        let count = rows.len() as f32;
        let fold = |start: f32, join: &dyn Fn(&mut [f32], usize)| {
            let mut all = vec![start; rows[0].len()];
            (0..rows.len()).for_each(|at| join(&mut all, at));
            all
        };
        let sum = |weight: &dyn Fn(usize) -> f32| {
            fold(0.0, &|all, at| {
                let weight = weight(at);
                all.iter_mut().zip(rows[at]).for_each(|(all, value)| *all += weight * value);
            })
        };
        match self {
            Self::First => rows[0].to_vec(),
            Self::Last => rows[rows.len() - 1].to_vec(),
            Self::Mean => sum(&|_| count.recip()),
            Self::Root => sum(&|_| count.sqrt().recip()),
            Self::Weighted => sum(&|at| 2.0 * (at + 1) as f32 / (count * (count + 1.0))),
            Self::Max => fold(f32::NEG_INFINITY, &|all, at| {
                all.iter_mut().zip(rows[at]).for_each(|(all, value)| *all = all.max(*value));
            }),
        }
    }
}
