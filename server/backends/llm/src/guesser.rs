//! Guesses a sequence's next tokens from its own past, and decides how many are worth a row of a step.
//!
//! A guess only lets the token after it be sampled in the same step. It stays if the sampler chooses
//! it too, so guesses change when tokens come, and never which.

use despina_text::Token;

/// Longer matches are all alike.
const LONG_MATCH: usize = 16;
/// A match of this length is followed until it fails, with no search for a better one.
const GOOD_MATCH: usize = 4;
/// How often a match of 1, 2 to 3, 4 to 7, 8 to 15, or more tokens goes on, until a sequence shows otherwise.
const USUAL_ODDS: [f32; 5] = [0.15, 0.35, 0.6, 0.8, 0.92];
const LEARNING_RATE: f32 = 0.08;

/// It learns from every token, guessed or not, so it needs no trial to find out that guesses would pay.
pub struct Guesser {
    /// The latest tokens also stand before `next`, and `length` of them.
    next: usize,
    length: usize,
    odds: [f32; USUAL_ODDS.len()],
}

impl Default for Guesser {
    fn default() -> Self {
        Self { next: 0, length: 0, odds: USUAL_ODDS }
    }
}

impl Guesser {
    /// Takes the sequence after each new token.
    pub fn observe(&mut self, tokens: &[Token]) {
        let Some((last, before)) = tokens.split_last() else { return };
        if self.length > 0 {
            let (is_right, odds) = (before[self.next] == *last, &mut self.odds[class(self.length)]);
            *odds += LEARNING_RATE * (f32::from(is_right) - *odds);
            if is_right && self.length >= GOOD_MATCH {
                (self.next, self.length) = (self.next + 1, self.length + 1);
                return;
            }
        }
        self.length = 0;
        // The longest match, and of those the latest.
        for end in (0..before.len()).rev().filter(|&at| before[at] == *last).map(|at| at + 1) {
            let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(LONG_MATCH);
            let length = pairs.take_while(|(earlier, latest)| earlier == latest).count();
            if length > self.length {
                (self.next, self.length) = (end, length);
            }
            if length == LONG_MATCH {
                break;
            }
        }
    }

    /// What followed the match, each with the chance that it and all before it are right.
    pub fn guesses(&self, tokens: &[Token]) -> impl Iterator<Item = (Token, f32)> {
        let following = if self.length > 0 { &tokens[self.next..] } else { &[] };
        following.iter().cycle().zip(self.length..).scan(1.0, |chance, (&token, length)| {
            *chance *= self.odds[class(length)];
            Some((token, *chance))
        })
    }
}

fn class(length: usize) -> usize {
    length.min(LONG_MATCH).ilog2() as usize
}

/// What a step costs on this machine, as a line through the times of recent steps.
pub struct Tariff {
    /// What a step costs beside its rows, in rows. It is mostly the reading of the weights.
    fixed: f32,
    /// Of rows, seconds, rows squared, and rows times seconds.
    means: Option<[f64; 4]>,
}

/// A step that is being planned.
pub struct Bill {
    /// The tokens that it is expected to give or to take in.
    tokens: f32,
    cost: f32,
}

impl Default for Tariff {
    fn default() -> Self {
        Self { fixed: 6.0, means: None }
    }
}

impl Tariff {
    /// For a step with no prompt in it.
    pub fn observe(&mut self, rows: usize, seconds: f64) {
        let sample = [rows as f64, seconds, (rows * rows) as f64, rows as f64 * seconds];
        let means = self.means.get_or_insert(sample);
        means.iter_mut().zip(sample).for_each(|(mean, new)| *mean += (new - *mean) / 64.0);
        let [rows, seconds, squares, products] = *means;
        // Steps of nearly one size say nothing of the slope.
        if let variance @ 1.0.. = squares - rows * rows {
            let slope = ((products - rows * seconds) / variance).max(1e-12);
            self.fixed += ((seconds / slope - rows).clamp(0.5, 16.0) as f32 - self.fixed) / 8.0;
        }
    }

    pub fn bill(&self, rows: usize) -> Bill {
        Bill { tokens: rows as f32, cost: self.fixed + rows as f32 }
    }
}

impl Bill {
    /// Adds a guess if it is certain, or clearly raises the step's tokens for each unit of time.
    pub fn admits(&mut self, chance: f32) -> bool {
        let pays = chance >= (1.15 * self.tokens / self.cost).min(1.0);
        if pays {
            (self.tokens, self.cost) = (self.tokens + chance, self.cost + 1.0);
        }
        pays
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What would be guessed after `text`, in a step of so many rows.
    fn guessed(text: &[Token], tariff: &Tariff, rows: usize) -> Vec<Token> {
        let (mut guesser, mut bill) = (Guesser::default(), tariff.bill(rows));
        (1..=text.len()).for_each(|length| guesser.observe(&text[..length]));
        let guesses = guesser.guesses(text).take(16).take_while(|it| bill.admits(it.1));
        guesses.map(|it| it.0).collect()
    }

    #[test]
    fn a_copy_is_guessed_far_ahead_and_a_loop_wraps_round() {
        let copy = Vec::from_iter((0..100).chain([500]).chain(10..50));
        assert_eq!(guessed(&copy, &Tariff::default(), 1)[..10], Vec::from_iter(50..60));
        assert_eq!(guessed(&[1, 2, 3].repeat(20), &Tariff::default(), 1)[..5], [1, 2, 3, 1, 2]);
    }

    #[test]
    fn nothing_is_guessed_in_noise_or_in_a_step_that_is_full() {
        let mut rng = fastrand::Rng::with_seed(1);
        let noise = Vec::from_iter((0..600).map(|_| rng.u32(..40)));
        let count = |length| guessed(&noise[..length], &Tariff::default(), 1).len();
        assert!((500..600).map(count).sum::<usize>() < 5);
        assert_eq!(guessed(&[1, 2, 3].repeat(20), &Tariff::default(), 100), [0; 0]);
    }

    #[test]
    fn fewer_are_guessed_where_rows_turn_out_to_be_dear() {
        let count = |fixed: f64| {
            let mut tariff = Tariff::default();
            (0..99).for_each(|at| tariff.observe(at % 5 + 1, fixed + (at % 5 + 1) as f64));
            guessed(&Vec::from_iter((0..100).chain(10..15)), &tariff, 1).len()
        };
        assert_eq!([count(0.0), count(12.0)], [0, 4]);
    }
}
