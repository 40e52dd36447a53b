//! One choice's tokens become text: whole characters only, and nothing of a stop string.

use despina_text::{Scored, Token, Tokenizer};

use crate::request::GenerateRequest;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finish {
    Stop,
    Length,
}

#[derive(Default)]
pub struct Choice {
    pub unsent: Unsent,
    pub finish: Option<Finish>,
    pub cumulative_logprob: f32,
    pub generated: usize,
    /// The start of a character.
    partial: Vec<u8>,
    /// Text that could begin a stop string.
    held: String,
}

#[derive(Default)]
pub struct Unsent {
    pub text: String,
    pub tokens: Vec<Token>,
    /// The items of a JSON array. They are written as they come, so that no step has all to write.
    pub scores: Vec<u8>,
}

impl Choice {
    pub fn push(
        &mut self,
        request: &GenerateRequest,
        tokenizer: &Tokenizer,
        token: Token,
        score: Option<Scored>,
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
            || (sampling.skip_special_tokens && tokenizer.is_special(token));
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

    /// Gives whether the new text completes one of `stops`, where it is then cut.
    fn append(&mut self, piece: &[u8], stops: &[String], keeps_stop: bool) -> bool {
        let old = self.held.len();
        self.partial.extend_from_slice(piece);
        let whole = self.partial.len() - unfinished(&self.partial);
        self.held += &String::from_utf8_lossy(&self.partial[..whole]);
        self.partial.drain(..whole);
        let found = stops.iter().filter_map(|stop| {
            let from = self.held.ceil_char_boundary((old + 1).saturating_sub(stop.len()).min(old));
            self.held[from..].find(stop).map(|at| (from + at, from + at + stop.len()))
        });
        let found = found.min();
        found
            .inspect(|&(start, end)| self.held.truncate(if keeps_stop { end } else { start }))
            .is_some()
    }

    fn release(&mut self, stops: &[String]) {
        let could_begin = |at: &usize| stops.iter().any(|stop| stop.starts_with(&self.held[*at..]));
        let safe = self.held.char_indices().map(|(at, _)| at).find(could_begin);
        self.unsent.text.extend(self.held.drain(..safe.unwrap_or(self.held.len())));
    }
}

/// How many of the last bytes begin a character that more bytes could finish.
fn unfinished(bytes: &[u8]) -> usize {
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

    /// What each piece releases, up to the one that stops.
    #[track_caller]
    fn check(stops: &[&str], pieces: &[&[u8]], expected: &[&str]) {
        let (mut choice, mut released) = (Choice::default(), Vec::new());
        let stops = Vec::from_iter(stops.iter().map(|&stop| stop.to_owned()));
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
