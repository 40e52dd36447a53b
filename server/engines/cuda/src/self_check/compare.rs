//! The two ways in which rows of results are compared.

use despina_tensor::{Error, Result};

/// Checks that a row differs from the CPU's by no more than `tolerance`, as a share of the length of
/// the CPU's row. Returns how much of the tolerance the difference takes.
pub fn close_to_cpu(found: &[f32], on_cpu: &[f32], tolerance: f32) -> Result<f32> {
    same_length(found, on_cpu)?;
    let squared_distance: f32 = found.iter().zip(on_cpu).map(|(a, b)| (a - b) * (a - b)).sum();
    let squared_length: f32 = on_cpu.iter().map(|value| value * value).sum();
    let difference = (squared_distance / squared_length).sqrt();
    if !difference.is_finite() {
        return Err(Error::internal("some values are not finite"));
    }
    if difference > tolerance {
        return Err(Error::internal(format!(
            "the values differ from the CPU's by {:.1}%, and {:.1}% is allowed",
            100.0 * difference,
            100.0 * tolerance
        )));
    }
    Ok(difference / tolerance)
}

/// Checks that a row has the bits that it had when its sequence was computed `alone`.
pub fn same_bits(found: &[f32], alone: &[f32]) -> Result<()> {
    same_length(found, alone)?;
    match found.iter().zip(alone).position(|(a, b)| a.to_bits() != b.to_bits()) {
        Some(index) => Err(Error::internal(format!(
            "value {index} is {:?}, but it was {:?} when the sequence was computed alone",
            found[index], alone[index]
        ))),
        None => Ok(()),
    }
}

fn same_length(found: &[f32], expected: &[f32]) -> Result<()> {
    if found.len() == expected.len() {
        return Ok(());
    }
    Err(Error::internal(format!("there are {} values, not {}", found.len(), expected.len())))
}
