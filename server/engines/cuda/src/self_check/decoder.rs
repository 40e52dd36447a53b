//! Runs a miniature decoder on an executor and on the CPU, and compares what they report.

use despina_cpu::{CpuExecutor, CpuOptions, Isa};
use despina_engine::{Executor, KvFormat, Program};
use despina_models::files::Tensors;
use despina_tensor::{Error, Result};

use super::{
    compare, draws,
    miniature::Miniature,
    transcript::{self, Report, RowId, Transcript},
};

/// Checks the executor that `load` makes. Returns the share of its tolerance that the largest
/// difference from the CPU takes.
pub fn check<E: Executor>(
    miniature: Miniature,
    load: impl FnOnce(Program, &Tensors) -> Result<E>,
) -> Result<f32> {
    let run = || {
        let (spec, tensors) = miniature.build();
        let program = || Program::lower(&spec, miniature.kv_format());
        let found = transcript::record(load(program(), &tensors)?)?;
        let on_cpu = transcript::record(load_on_cpu(program(), &tensors)?)?;
        compare_transcripts(&found, &on_cpu, tolerance(miniature.kv_format()))
    };
    run().map_err(|error| error.context(miniature))
}

pub fn load_on_cpu(program: Program, tensors: &Tensors) -> Result<CpuExecutor> {
    let pages = transcript::pages_needed(&CpuExecutor::kv_geometry_for(&program.kv_layout));
    let options = CpuOptions { isa: Isa::best(), threads: 1, quantization: None, pages };
    CpuExecutor::load(program, tensors, &options)
}

/// Returns how far a row's logits may be from the CPU's. The tests hold that rounding takes a small
/// part of this, and that leaving out any one option of an op exceeds it.
fn tolerance(format: KvFormat) -> f32 {
    match format {
        KvFormat::F16 => 0.03,
        // A key that differs in its last bits may be rounded to another byte.
        KvFormat::Int8 => 0.06,
    }
}

fn compare_transcripts(found: &Transcript, on_cpu: &Transcript, tolerance: f32) -> Result<f32> {
    let in_row = |error: Error, row: &RowId, report: &Report| {
        error.context(format_args!("token {} of {}", row.slot, report.manner))
    };
    if let Some((row, report)) = found.iter().find(|(row, _)| !on_cpu.contains_key(row)) {
        return Err(in_row(Error::internal("it was reported, but wanted no logits"), row, report));
    }
    let mut largest_share = 0.0;
    for (row, expected) in on_cpu {
        let share = compare_row(found, row, expected, tolerance);
        largest_share = share.map_err(|error| in_row(error, row, expected))?.max(largest_share);
    }
    Ok(largest_share)
}

/// The rows of step 0 must be compared first, since the others are compared with them.
fn compare_row(found: &Transcript, row: &RowId, on_cpu: &Report, tolerance: f32) -> Result<f32> {
    let missing = || Error::internal("its logits were not reported");
    let report = found.get(row).ok_or_else(missing)?;
    let alone = || transcript::logits_alone(found, row.slot).ok_or_else(missing);
    let mut share = 0.0;
    if let Some(logits) = &report.logits {
        let expected = on_cpu.logits.as_ref().expect("the CPU reports the logits of every row");
        share = compare::close_to_cpu(logits, expected, tolerance)?;
        if report.is_subject {
            compare::same_bits(logits, alone()?)?;
        }
    } else if report.drawn.as_ref().is_none_or(|(draw, _)| draw.needs_logits) {
        return Err(missing());
    }
    if let Some((draw, token)) = &report.drawn {
        draws::check(draw, *token, alone()?)?;
    }
    Ok(share)
}
