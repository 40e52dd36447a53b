//! Detokenises one choice as its tokens come. Only whole characters are released, and no part of a
//! stop string.

use despina_text::{Token, TokenLogprobs, Tokenizer};

use crate::request::GenerateRequest;

/// Why a choice has ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finish {
    /// It reached an end token, a stop string or the end of its constraint.
    Stop,
    /// It reached `max_tokens`.
    Length,
}

/// One continuation of a prompt.
#[derive(Default)]
pub struct Choice {
    pub unsent: Unsent,
    pub finish: Option<Finish>,
    pub cumulative_logprob: f32,
    /// The number of its tokens so far.
    pub generated: usize,
    /// The first bytes of a character that a later token may complete.
    partial: Vec<u8>,
    /// Text that is held back, because it could be the start of a stop string.
    held: String,
}

/// What a choice has gained since the last response.
#[derive(Default)]
pub struct Unsent {
    pub text: String,
    pub tokens: Vec<Token>,
    /// The tokens' log-probabilities, as the items of a JSON array. Each is written as it comes, so
    /// that no step has to write them all.
    pub scores: Vec<u8>,
}

impl Choice {
    /// Adds a token, and finishes the choice if that is its last. `is_last` says that the request's
    /// constraint lets nothing follow it.
    pub fn push(
        &mut self,
        request: &GenerateRequest,
        tokenizer: &Tokenizer,
        token: Token,
        score: Option<TokenLogprobs>,
        is_last: bool,
    ) {
        let sampling = &request.sampling;
        self.generated += 1;
        self.unsent.tokens.push(token);
        self.cumulative_logprob += score.as_ref().map_or(0.0, |score| score.logprob);
        let is_end = request.end_tokens.contains(&token);
        let is_listed = request.returns.logprobs && !(is_end && request.returns.omits_end_logprob);
        if let Some(score) = score.filter(|_| is_listed) {
            score.append_to(&mut self.unsent.scores, tokenizer);
        }
        let is_hidden = (is_end && !sampling.include_stop_str_in_output)
            || (tokenizer.is_special(token) && sampling.skips_special_token(token));
        let stops = if self.generated >= sampling.min_tokens { &sampling.stop[..] } else { &[] };
        let piece = if is_hidden { &[] } else { tokenizer.piece(token) };
        let is_stopped = self.append(piece, stops, sampling.include_stop_str_in_output);
        let is_over = is_stopped || is_end || is_last;
        if is_over || self.generated >= request.max_tokens {
            self.finish = Some(if is_over { Finish::Stop } else { Finish::Length });
            self.release(&[]);
        } else {
            self.release(&sampling.stop);
        }
    }

    /// Adds a token's bytes to the held text. Returns whether they complete one of `stops`, in which
    /// case the text is cut there.
    fn append(&mut self, piece: &[u8], stops: &[String], keeps_stop: bool) -> bool {
        let old_length = self.held.len();
        self.partial.extend_from_slice(piece);
        let whole = self.partial.len() - incomplete_bytes(&self.partial);
        self.held += &String::from_utf8_lossy(&self.partial[..whole]);
        self.partial.drain(..whole);
        let found = stops.iter().filter_map(|stop| {
            // Only a match that reaches into the new text counts.
            let earliest = (old_length + 1).saturating_sub(stop.len()).min(old_length);
            let from = self.held.ceil_char_boundary(earliest);
            self.held[from..].find(stop).map(|at| (from + at, from + at + stop.len()))
        });
        let Some((start, end)) = found.min() else { return false };
        self.held.truncate(if keeps_stop { end } else { start });
        true
    }

    /// Moves the held text to the unsent text, up to where one of `stops` could begin.
    fn release(&mut self, stops: &[String]) {
        let could_begin = |at: &usize| stops.iter().any(|stop| stop.starts_with(&self.held[*at..]));
        let safe = self.held.char_indices().map(|(at, _)| at).find(could_begin);
        self.unsent.text.extend(self.held.drain(..safe.unwrap_or(self.held.len())));
    }
}

/// Returns how many of the last bytes begin a character that more bytes could finish.
fn incomplete_bytes(bytes: &[u8]) -> usize {
    let last = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    if str::from_utf8(last).is_err_and(|error| error.error_len().is_none()) {
        last.len()
    } else {
        0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks the text that each piece releases, up to the piece that completes a stop string.
    #[track_caller]
    fn check(stops: &[&str], pieces: &[&[u8]], expected: &[&str]) {
        let mut choice = Choice::default();
        let mut released = Vec::new();
        let stops: Vec<_> = stops.iter().map(|&stop| stop.to_owned()).collect();
        for piece in pieces {
            let is_stopped = choice.append(piece, &stops, false);
            choice.release(if is_stopped { &[] } else { &stops });
            released.push(std::mem::take(&mut choice.unsent.text));
            if is_stopped {
                break;
            }
        }
        assert_eq!(released, expected);
    }

    #[test]
    fn no_part_of_a_stop_string_is_released() {
        check(&["DEFGHIJ"], &[b"ABC", b"DEF", b"G", b"HI", b"J", b"K"], &["ABC", "", "", "", ""]);
        check(&["DEFGHIJ"], &[b"CDEF", b"G", b"x"], &["C", "", "DEFGx"]);
        check(&["aab"], &[b"aa", b"a", b"bc", b"d"], &["", "a", ""]);
        check(&["cd", "bcde"], &[b"abcdef", b"g"], &["a"]);
        check(&["é!"], &[b"caf\xc3", b"\xa9", b"!", b"?"], &["caf", "", ""]);
    }

    #[test]
    fn a_character_waits_for_its_last_byte_and_a_broken_one_does_not_wait() {
        check(&[], &[b"a\xf0\x9f", b"\xa6", b"\x80\xe6", b"\x9d\xb1"], &["a", "", "🦀", "東"]);
        check(&[], &[b"\xf0\x9f", b"a", b"\x80"], &["", "\u{fffd}a", "\u{fffd}"]);
    }
}
