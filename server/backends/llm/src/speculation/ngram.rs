//! Proposes draft tokens by prompt lookup. It finds an earlier occurrence of a sequence's latest
//! tokens, and proposes what followed there.

use despina_text::Token;

/// Matches of this length or more all count as equally good.
const LONG_MATCH: usize = 16;
/// A match of this length is followed until it fails, with no search for a better one.
const GOOD_MATCH: usize = 4;
/// The share of matches of 1, 2 to 3, 4 to 7, 8 to 15, or more tokens that go on for another token.
/// Each sequence starts with these rates, and then learns its own.
const INITIAL_ACCEPTANCE_RATES: [f32; 5] = [0.15, 0.35, 0.6, 0.8, 0.92];
const LEARNING_RATE: f32 = 0.08;

/// The source of one sequence's draft tokens.
///
/// It learns from every token, drafted or not, so it needs no trial to find out that drafts would pay.
pub struct NgramProposer {
    /// The index just past the earlier occurrence, which is that of the first token to propose.
    match_end: usize,
    /// The number of tokens that match, which is 0 if there is no match.
    match_length: usize,
    acceptance_rates: [f32; INITIAL_ACCEPTANCE_RATES.len()],
}

/// A token that could be drafted.
pub struct Proposal {
    pub token: Token,
    /// The probability that this token and all proposals before it are accepted.
    pub probability: f32,
}

impl Default for NgramProposer {
    fn default() -> Self {
        Self { match_end: 0, match_length: 0, acceptance_rates: INITIAL_ACCEPTANCE_RATES }
    }
}

impl NgramProposer {
    /// Updates the match and the rates. It must see the whole sequence after each new token.
    pub fn observe(&mut self, tokens: &[Token]) {
        let Some((&latest, earlier)) = tokens.split_last() else { return };
        if self.match_length > 0 {
            let match_goes_on = earlier[self.match_end] == latest;
            let rate = &mut self.acceptance_rates[length_class(self.match_length)];
            *rate += LEARNING_RATE * (f32::from(match_goes_on) - *rate);
            if match_goes_on && self.match_length >= GOOD_MATCH {
                self.match_end += 1;
                self.match_length += 1;
                return;
            }
        }
        // The search goes backwards, so it finds the latest of the longest matches.
        self.match_length = 0;
        for index in occurrences_from_last(earlier, latest) {
            let end = index + 1;
            let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(LONG_MATCH);
            let length = pairs.take_while(|(old, new)| old == new).count();
            if length > self.match_length {
                self.match_end = end;
                self.match_length = length;
            }
            if length == LONG_MATCH {
                break;
            }
        }
    }

    /// Returns the tokens that followed the match. They repeat without end, as a text in a loop does.
    pub fn propose(&self, tokens: &[Token]) -> impl Iterator<Item = Proposal> {
        let following = if self.match_length > 0 { &tokens[self.match_end..] } else { &[] };
        let mut probability = 1.0;
        following.iter().cycle().zip(self.match_length..).map(move |(&token, match_length)| {
            probability *= self.acceptance_rates[length_class(match_length)];
            Proposal { token, probability }
        })
    }
}

/// Returns each index of `token`, from the highest down. Every step searches every sequence, and a
/// GPU's step is short, so this skips whole blocks with vector instructions.
fn occurrences_from_last(tokens: &[Token], token: Token) -> impl Iterator<Item = usize> {
    const BLOCK: usize = 64;
    let blocks = tokens.chunks(BLOCK).enumerate().rev();
    blocks.filter(move |(_, block)| block.contains(&token)).flat_map(move |(number, block)| {
        let offsets = (0..block.len()).rev().filter(move |&offset| block[offset] == token);
        offsets.map(move |offset| number * BLOCK + offset)
    })
}

/// Returns the index of the acceptance rate for a match of this length.
fn length_class(match_length: usize) -> usize {
    match_length.min(LONG_MATCH).ilog2() as usize
}
