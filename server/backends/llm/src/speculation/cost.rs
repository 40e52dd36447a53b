//! Learns what a step costs on this machine, and decides whether another draft token would pay.

/// A draft token must be expected to yield this many times what the step's average row yields.
const REQUIRED_GAIN: f32 = 1.15;
/// The moving averages span about this many steps.
const AVERAGED_STEPS: f64 = 64.0;

/// Models a step's time as a fixed cost plus a cost for each row, by a linear regression on recent steps.
pub struct StepCostModel {
    /// What a step costs apart from its rows, in units of one row. It is mostly the time to read
    /// the weights.
    fixed_cost: f32,
    /// The highest `fixed_cost` that is believed, since the regression is noisy.
    max_fixed_cost: f64,
    /// The moving averages of rows, seconds, rows squared, and rows times seconds.
    means: Option<[f64; 4]>,
}

/// The expected yield and cost of one step, while draft tokens are being added to it.
pub struct SpeculationBudget {
    /// The number of tokens that the step is expected to generate or to prefill.
    expected_tokens: f32,
    /// The step's cost, in units of one row.
    cost: f32,
    /// Whether an accepted draft token takes a row of the next step too.
    repeats_drafts: bool,
}

impl Default for StepCostModel {
    fn default() -> Self {
        Self { fixed_cost: 6.0, max_fixed_cost: 16.0, means: None }
    }
}

impl StepCostModel {
    /// Returns the model of a GPU, which computes dozens of rows in the time that it reads the weights.
    pub fn for_gpu() -> Self {
        Self { fixed_cost: 16.0, max_fixed_cost: 64.0, means: None }
    }

    /// Learns from the time of a step that had no prefill in it.
    pub fn observe(&mut self, rows: usize, seconds: f64) {
        let sample = [rows as f64, seconds, (rows * rows) as f64, rows as f64 * seconds];
        let means = self.means.get_or_insert(sample);
        for (mean, value) in means.iter_mut().zip(sample) {
            *mean += (value - *mean) / AVERAGED_STEPS;
        }
        let [mean_rows, mean_seconds, mean_square, mean_product] = *means;
        let variance = mean_square - mean_rows * mean_rows;
        // Steps of nearly one size say nothing about the slope.
        if variance >= 1.0 {
            let covariance = mean_product - mean_rows * mean_seconds;
            let seconds_per_row = (covariance / variance).max(1e-12);
            let estimate = mean_seconds / seconds_per_row - mean_rows;
            let estimate = estimate.clamp(0.5, self.max_fixed_cost) as f32;
            self.fixed_cost += (estimate - self.fixed_cost) / 8.0;
        }
    }

    /// Returns the budget of a step that has so many rows before any draft token is added.
    pub fn budget(&self, rows: usize) -> SpeculationBudget {
        SpeculationBudget {
            expected_tokens: rows as f32,
            cost: self.fixed_cost + rows as f32,
            repeats_drafts: false,
        }
    }
}

impl SpeculationBudget {
    /// Makes the budget one for an engine that computes each accepted draft token again.
    pub fn repeating_drafts(self, repeats_drafts: bool) -> Self {
        Self { repeats_drafts, ..self }
    }

    /// Counts a draft token that is accepted with this `probability`, if it is certain or clearly
    /// raises the step's tokens for each unit of time. Returns whether it was counted.
    pub fn try_add(&mut self, probability: f32) -> bool {
        let rows = if self.repeats_drafts { 1.0 + probability } else { 1.0 };
        let threshold = (REQUIRED_GAIN * rows * self.expected_tokens / self.cost).min(1.0);
        let pays = probability >= threshold;
        if pays {
            self.expected_tokens += probability;
            self.cost += rows;
        }
        pays
    }
}
