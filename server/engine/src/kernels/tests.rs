//! Every instruction set against the portable form, and that against plain arithmetic.

use fastrand::Rng;
use half::{bf16, f16};

use super::{attention::*, page::KvFormat, *};
use crate::{
    simd::LANES,
    weights::{Format, Spacing, pack, read_floats, unpack},
};

const DEPTH: usize = 512;

fn noise(rng: &mut Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| rng.f32() * 2.0 - 1.0).collect()
}

/// Random bytes, but for floats and scales, which are of a sensible size.
fn stored_row(rng: &mut Rng, format: Format) -> Vec<u8> {
    let (weights, byte_size) = format.stored_unit();
    let unit = |_| {
        let (value, mut unit) = (rng.f32() - 0.5, vec![0; byte_size]);
        rng.fill(&mut unit);
        let half = f16::from_f32(value / 64.0).to_le_bytes();
        match format {
            Format::F32 => unit.copy_from_slice(&value.to_le_bytes()),
            Format::BF16 => unit.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
            Format::F16 => unit.copy_from_slice(&half),
            Format::Q6_K => unit[208..].copy_from_slice(&half),
            _ => unit[..4].copy_from_slice(&[half, half].concat()),
        }
        unit
    };
    (0..DEPTH / weights).flat_map(unit).collect()
}

fn alone(format: Format, lines: &[Line]) -> Strip<'_> {
    Strip { format, lines, spacing: Spacing::alone(format, DEPTH / 32).0 }
}

fn product(isa: Isa, format: Format, strip: &[Line], values: &[f32]) -> Vec<Outputs> {
    let form = if format.integers().is_some() { Input::Quantized } else { Input::Floats };
    let mut input = vec![0.0; values.len() / 32 * form.block_length()];
    prepare(isa, form, values, &mut input);
    let mut outputs = vec![[0.0; STRIP]; values.len() / DEPTH];
    multiply(isa, alone(format, strip), &input, &mut outputs, Some(alone(format, strip)));
    outputs
}

#[track_caller]
fn assert_close(ours: &[f32], expected: &[f32], share: f32, case: &str) {
    let limit = share * expected.iter().fold(0.0, |top: f32, value| top.max(value.abs()));
    assert_eq!(ours.len(), expected.len());
    for (ours, expected) in ours.iter().zip(expected) {
        assert!((ours - expected).abs() <= limit, "{case}: {ours} for {expected}");
    }
}

#[test]
fn products_are_right_and_a_row_does_not_depend_on_its_neighbours() {
    let (rng, portable) = (&mut Rng::with_seed(1), Isa::available().last().unwrap());
    for (_, format) in Format::ALL {
        let mut strip = vec![[0; 64]; Spacing::alone(format, DEPTH / 32).1];
        let mut weights = vec![vec![0.0; DEPTH]; STRIP];
        for (column, weights) in weights.iter_mut().enumerate() {
            let (row, mut floats) = (stored_row(rng, format), vec![0.0; DEPTH]);
            read_floats(format, &row, weights);
            pack(format, &row, format, &mut strip, column, &mut floats);
            unpack(alone(format, &strip), column, &mut floats);
            assert_eq!(&floats, weights, "{format:?}");
        }
        let mut values = noise(rng, 13 * DEPTH);
        // A block of zeros, and one of the largest products.
        values[..32].fill(0.0);
        values[32..64].fill(-1.0);
        let dot = |row: &[f32], weights: &[f32]| row.iter().zip(weights).map(|(a, b)| a * b).sum();
        let plain: Vec<f32> =
            values.chunks(DEPTH).flat_map(|row| weights.iter().map(|w| dot(row, w))).collect();
        let reference = product(portable, format, &strip, &values);
        let rounding = if format.integers().is_some() { 1e-2 } else { 1e-5 };
        assert_close(reference.as_flattened(), &plain, rounding, &format!("{format:?}"));
        for isa in Isa::available() {
            let (all, case) =
                (product(isa, format, &strip, &values), format!("{format:?} {}", isa.name()));
            assert_close(all.as_flattened(), reference.as_flattened(), 1e-5, &case);
            for rows in 1..13 {
                let some = product(isa, format, &strip, &values[DEPTH..][..rows * DEPTH]);
                assert_eq!(some, all[1..=rows], "{case}");
            }
        }
    }
}

#[test]
fn attention_is_right_for_any_head_size_and_range_of_keys() {
    let rng = &mut Rng::with_seed(2);
    let formats = [KvFormat::F16, KvFormat::Int8];
    let cases = [8, 48, 64, 100].into_iter().flat_map(|size| formats.map(|format| (size, format)));
    for (isa, (size, format)) in cases.flat_map(|case| Isa::available().map(move |isa| (isa, case)))
    {
        // Both formats hold these exactly, and the scale differs from token to token.
        let mut row = |_| {
            let step = 1.0 / (64 << rng.u8(..3)) as f32;
            let bytes = (0..size).map(|at| if at == 3 { 127 } else { rng.i8(-127..) });
            Vec::from_iter(bytes.map(|byte| f32::from(byte) * step))
        };
        let [mut turned, values] =
            [(); 2].map(|()| Vec::from_iter((0..SPAN_TOKENS).flat_map(&mut row)));
        // A second turn undoes the first.
        let (lines, mut keys) = (format.page_lines(size), turned.clone());
        page::spread(isa, &mut keys, size);
        let mut memory = vec![[0xff; 64]; SPAN_PAGES * lines];
        for (token, pair) in turned.chunks(size).zip(values.chunks(size)).enumerate() {
            page::store(
                isa,
                format,
                &mut memory[token / 16 * lines..][..lines],
                token % 16,
                pair.into(),
            );
        }
        let pages = std::array::from_fn(|at| &memory[at * lines..][..lines]);
        let vectors = Vec::from_iter(noise(rng, 7 * size).iter().map(|it| it / 2.0));
        turned.clone_from(&vectors);
        page::spread(isa, &mut turned, size);
        let ranges = [0..1, 0..128, 127..128, 5..70, 0..17, 16..32, 0..64];
        let queries: Vec<_> =
            turned.chunks(size).zip(ranges).map(|(vector, keys)| Query { vector, keys }).collect();
        let length = partial_length(size);
        let (mut partials, mut spare) =
            (vec![[0.0; LANES]; 7 * length], vec![[0.0; LANES]; 6 * length]);
        partials.chunks_mut(length).for_each(clear);
        // The same keys twice weigh as they do once, if folding is right.
        (0..2).for_each(|_| attend(isa, format, [&pages; 2], &queries, &mut partials, &mut spare));
        for ((query, vector), partial) in
            queries.iter().zip(vectors.chunks(size)).zip(partials.chunks(length))
        {
            let value = |token: usize, at: usize| values[token * size + at];
            let weight =
                |token| (0..size).map(|at| vector[at] * keys[token * size + at]).sum::<f32>().exp();
            let total: f32 = query.keys.clone().map(weight).sum();
            let mean =
                |at| query.keys.clone().map(|token| weight(token) * value(token, at) / total).sum();
            let mut output = vec![0.0; size];
            finish(partial, &mut output);
            assert_close(&output, &Vec::from_iter((0..size).map(mean)), 1e-4, isa.name());
        }
    }
}

#[test]
fn the_exponential_is_close_and_the_maximum_shows_a_nan() {
    for isa in Isa::available() {
        let values: Vec<_> =
            (0..801).map(|at| at as f32 * -0.1).chain([f32::NEG_INFINITY]).collect();
        let mut powers = values.clone();
        let sum = exponentiate(isa, &mut powers, 0.0, 1.0);
        for (value, power) in values.iter().zip(&powers) {
            assert!((power - value.exp()).abs() <= 4e-7 * value.exp(), "{value}: {power}");
        }
        assert!((sum - powers.iter().sum::<f32>()).abs() < 1e-4);
        assert_eq!(maximum(isa, &values[3..]), values[3]);
        for at in [0, 500, 801] {
            let mut values = values.clone();
            values[at] = f32::NAN;
            assert!(maximum(isa, &values).is_nan());
        }
    }
}

#[test]
#[cfg(target_arch = "aarch64")]
fn arm_with_dot_products_takes_the_neon_kernels() {
    assert_eq!(Isa::best().name() == "neon", std::arch::is_aarch64_feature_detected!("dotprod"));
}
