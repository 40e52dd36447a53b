//! Finds the highest of a vocabulary's logits or weights, without sorting them all.

use std::cell::Cell;

use despina_text::Token;

/// A scan of the vocabulary goes by blocks of this many values, so that most of its work is done by
/// vector instructions.
pub const BLOCK: usize = 256;

/// Returns the `count` highest of the values that are at least `floor`, with their tokens, from the
/// highest down. Of equal values, the one with the lower id comes first.
pub fn top_k(values: &[f32], count: usize, floor: f32) -> Vec<(Token, f32)> {
    if count == 0 {
        return Vec::new();
    }
    let descending = |(token, value): &(Token, f32), (other_token, other_value): &(Token, f32)| {
        other_value.total_cmp(value).then(token.cmp(other_token))
    };
    let mut kept = Vec::new();
    let floor = Cell::new(floor);
    for candidate in at_least(values, || floor.get()) {
        kept.push(candidate);
        // Each time that the list is cut, the floor rises, and the scan can skip more blocks.
        if kept.len() > count.saturating_mul(2) {
            let (_, &mut (_, lowest_kept), _) = kept.select_nth_unstable_by(count - 1, descending);
            floor.set(lowest_kept);
            kept.truncate(count);
        }
    }
    kept.sort_unstable_by(descending);
    kept.truncate(count);
    kept
}

/// Returns the values that are at least `floor()`, with their tokens, in the order of the ids. The
/// floor may rise during the scan.
pub fn at_least(
    values: &[f32],
    floor: impl Fn() -> f32 + Copy,
) -> impl Iterator<Item = (Token, f32)> {
    let blocks = (0..).step_by(BLOCK).zip(values.chunks(BLOCK));
    let promising_blocks = blocks.filter(move |(_, block)| {
        let floor = floor();
        // Unlike `any`, this has no early exit, so the compiler can vectorise it.
        block.iter().fold(false, |found, &value| found | (value >= floor))
    });
    promising_blocks
        .flat_map(|(first_token, block)| (first_token..).zip(block.iter().copied()))
        .filter(move |&(_, value)| value >= floor())
}
