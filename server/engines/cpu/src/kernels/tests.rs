//! Tests each instruction set against plain arithmetic.

use despina_engine::{KvFormat, PAGE_TOKENS};
use despina_models::files::{BLOCK, WeightFormat, dequantize_row};
use fastrand::Rng;
use half::{bf16, f16};

use super::{
    attention::{self, MAX_TILE_QUERIES, Query, SPAN_PAGES, SPAN_TOKENS},
    exponentiate, kv_page,
    matmul::{self, MatmulKernel, StripOutputs},
    maximum,
};
use crate::{
    packing::{FormatLayout, STRIP, Strides, Strip, pack, unpack},
    simd::{CacheLine, Isa, LANES},
};

fn noise(rng: &mut Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| rng.f32() * 2.0 - 1.0).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Returns a stored row of random bytes, except that its floats and scales have a sensible size.
fn stored_row(rng: &mut Rng, format: WeightFormat, inputs: usize) -> Vec<u8> {
    let unit = format.storage_unit();
    let random_unit = |_| {
        let value = rng.f32() - 0.5;
        let mut bytes = vec![0; unit.byte_size];
        rng.fill(&mut bytes);
        let small = f16::from_f32(value / 64.0).to_le_bytes();
        match format {
            WeightFormat::F32 => bytes.copy_from_slice(&value.to_le_bytes()),
            WeightFormat::BF16 => bytes.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
            WeightFormat::F16 => bytes.copy_from_slice(&small),
            WeightFormat::F8_E4M3 => {
                bytes.iter_mut().filter(|byte| **byte & 0x7f == 0x7f).for_each(|nan| *nan -= 1);
                bytes[128..].copy_from_slice(&value.to_le_bytes());
            }
            WeightFormat::MXFP4 => bytes[0] = rng.u8(126..131),
            // The top nibble of this byte is the top of the scale.
            WeightFormat::IQ1_M => bytes[55] = bytes[55] & 0x8f | 0x20,
            WeightFormat::Q2_K => bytes[80..].copy_from_slice(&[small, small].concat()),
            WeightFormat::Q3_K => bytes[108..].copy_from_slice(&small),
            WeightFormat::Q6_K => bytes[208..].copy_from_slice(&small),
            _ if format.block_scheme().unwrap().has_minimum => {
                bytes[..4].copy_from_slice(&[small, small].concat());
            }
            _ => bytes[..2].copy_from_slice(&small),
        }
        bytes
    };
    (0..inputs.div_ceil(unit.weights)).flat_map(random_unit).collect()
}

fn standalone_strip(format: WeightFormat, lines: &[CacheLine], inputs: usize) -> Strip<'_> {
    Strip { format, lines, strides: Strides::standalone(format, inputs / BLOCK) }
}

fn product(isa: Isa, strip: Strip<'_>, rows: &[f32], inputs: usize) -> Vec<StripOutputs> {
    let kernel =
        if strip.format.is_float() { MatmulKernel::Floats } else { MatmulKernel::Integers };
    let mut input = vec![0.0; rows.len() / BLOCK * kernel.block_length()];
    kernel.write_input(isa, rows, &mut input);
    let mut outputs = vec![[f32::NAN; STRIP]; rows.len() / inputs];
    matmul::multiply(isa, strip, &input, &mut outputs, Some(strip));
    outputs
}

/// Returns inputs that lose nothing when their blocks are quantised, and whose scales differ.
fn exact_inputs(rng: &mut Rng, count: usize) -> Vec<f32> {
    let mut inputs = Vec::new();
    for _ in 0..count / BLOCK {
        let step = 1.0 / (64 << rng.u8(..3)) as f32;
        let bytes = (0..BLOCK).map(|index| if index == 3 { 127 } else { rng.i8(-127..) });
        inputs.extend(bytes.map(|byte| f32::from(byte) * step));
    }
    inputs
}

/// Asserts that no error is more than `tolerance` times the largest expected value.
#[track_caller]
fn assert_close(ours: &[f32], expected: &[f32], tolerance: f32, case: &str) {
    let limit = tolerance * expected.iter().fold(0.0, |max: f32, value| max.max(value.abs()));
    assert_eq!(ours.len(), expected.len());
    for (ours, expected) in ours.iter().zip(expected) {
        assert!((ours - expected).abs() <= limit, "{case}: {ours} for {expected}");
    }
}

#[test]
fn products_are_right_and_a_row_does_not_depend_on_its_neighbours() {
    let rng = &mut Rng::with_seed(1);
    for format in WeightFormat::ALL {
        check_products(rng, format, 512);
        // These rows end inside a super-block of MXFP4 and of FP8.
        if format.storage_unit().weights < 256 {
            check_products(rng, format, 160);
        }
    }
}

fn check_products(rng: &mut Rng, format: WeightFormat, inputs: usize) {
    let mut lines = vec![[0; 64]; format.strip_lines(inputs / BLOCK)];
    let mut columns = vec![vec![0.0; inputs]; STRIP];
    for (column, weights) in columns.iter_mut().enumerate() {
        let row = stored_row(rng, format, inputs);
        dequantize_row(format, &row, weights);
        let mut unpacked = vec![0.0; inputs];
        pack(format, &row, format, &mut lines, column, &mut unpacked);
        unpack(standalone_strip(format, &lines, inputs), column, &mut unpacked);
        assert_eq!(&unpacked, weights, "{format:?}");
    }
    let strip = standalone_strip(format, &lines, inputs);
    let mut rows = exact_inputs(rng, 13 * inputs);
    // The first block is all zeros, and the second gives the largest products.
    rows[..BLOCK].fill(0.0);
    rows[BLOCK..2 * BLOCK].fill(-1.0);
    let plain: Vec<f32> = rows
        .chunks(inputs)
        .flat_map(|row| columns.iter().map(|weights| dot(row, weights)))
        .collect();
    for isa in Isa::available() {
        let case = format!("{format:?} {}", isa.name());
        let all = product(isa, strip, &rows, inputs);
        assert_close(all.as_flattened(), &plain, 1e-5, &case);
        for count in 1..13 {
            let some = product(isa, strip, &rows[inputs..][..count * inputs], inputs);
            assert_eq!(some, all[1..=count], "{case}");
        }
    }
}

#[test]
fn an_fp8_weight_that_is_nan_spoils_its_output() {
    let format = WeightFormat::F8_E4M3;
    let mut row = stored_row(&mut Rng::with_seed(3), format, BLOCK);
    row[7] = 0xff;
    let mut lines = vec![[0; 64]; format.strip_lines(1)];
    pack(format, &row, format, &mut lines, 5, &mut [0.0; BLOCK]);
    for isa in Isa::available() {
        let outputs = product(isa, standalone_strip(format, &lines, BLOCK), &[1.0; BLOCK], BLOCK);
        assert_eq!(outputs[0].map(f32::is_nan), std::array::from_fn(|column| column == 5));
    }
}

#[test]
fn attention_is_right_for_any_head_size_and_range_of_keys() {
    let rng = &mut Rng::with_seed(2);
    for head_dim in [8, 48, 64, 100] {
        for format in [KvFormat::F16, KvFormat::Int8] {
            for isa in Isa::available() {
                check_attention(rng, isa, format, head_dim);
            }
        }
    }
}

/// Returns a vector for each token of a span. Both KV formats hold them exactly, and their scale
/// differs from token to token.
fn exact_vectors(rng: &mut Rng, head_dim: usize) -> Vec<f32> {
    let mut vectors = Vec::new();
    for _ in 0..SPAN_TOKENS {
        let step = 1.0 / (64 << rng.u8(..3)) as f32;
        let bytes = (0..head_dim).map(|dim| if dim == 3 { 127 } else { rng.i8(-127..) });
        vectors.extend(bytes.map(|byte| f32::from(byte) * step));
    }
    vectors
}

fn with_hadamard(isa: Isa, heads: &[f32], head_dim: usize) -> Vec<f32> {
    let mut transformed = heads.to_vec();
    kv_page::hadamard(isa, &mut transformed, head_dim);
    transformed
}

fn check_attention(rng: &mut Rng, isa: Isa, format: KvFormat, head_dim: usize) {
    let stored_keys = exact_vectors(rng, head_dim);
    let values = exact_vectors(rng, head_dim);
    // The transform is its own inverse, so these are the keys that would be stored as above.
    let keys = with_hadamard(isa, &stored_keys, head_dim);
    let page_lines = kv_page::lines(format, head_dim);
    let mut memory = vec![[0xff; 64]; SPAN_PAGES * page_lines];
    for (token, pair) in stored_keys.chunks(head_dim).zip(values.chunks(head_dim)).enumerate() {
        let page = &mut memory[token / PAGE_TOKENS * page_lines..][..page_lines];
        kv_page::store(isa, format, page, token % PAGE_TOKENS, pair.into());
    }
    let pages = std::array::from_fn(|page| &memory[page * page_lines..][..page_lines]);

    let ranges = [0..1, 0..128, 127..128, 5..70, 0..17, 16..32, 0..64];
    let vectors: Vec<_> =
        noise(rng, ranges.len() * head_dim).iter().map(|value| value / 2.0).collect();
    let transformed = with_hadamard(isa, &vectors, head_dim);
    let queries: Vec<_> = transformed
        .chunks(head_dim)
        .zip(ranges)
        .zip([None, Some(1.5), None, Some(50.0)].into_iter().cycle())
        .map(|((vector, keys), score_cap)| Query { vector, keys, score_cap })
        .collect();
    let length = attention::partial_length(head_dim);
    let mut partials = vec![[0.0; LANES]; queries.len() * length];
    let mut scratch = vec![[0.0; LANES]; MAX_TILE_QUERIES * length];
    for partial in partials.chunks_mut(length) {
        attention::clear(partial);
    }
    // If merging is right, the same keys twice give the same result as they do once.
    for _ in 0..2 {
        attention::attend(isa, format, [&pages; 2], &queries, &mut partials, &mut scratch);
    }

    for (index, query) in queries.iter().enumerate() {
        let vector = &vectors[index * head_dim..][..head_dim];
        let cap = |score: f32| query.score_cap.map_or(score, |cap| cap * (score / cap).tanh());
        let weight = |token: usize| cap(dot(vector, &keys[token * head_dim..])).exp();
        let total: f32 = query.keys.clone().map(weight).sum();
        let weighted_mean = |dim: usize| {
            query
                .keys
                .clone()
                .map(|token| weight(token) * values[token * head_dim + dim] / total)
                .sum()
        };
        let expected: Vec<f32> = (0..head_dim).map(weighted_mean).collect();
        let mut output = vec![0.0; head_dim];
        attention::finish(&partials[index * length..][..length], &mut output);
        assert_close(&output, &expected, 1e-4, isa.name());
    }
}

#[test]
fn the_exponential_is_close_and_the_maximum_shows_a_nan() {
    for isa in Isa::available() {
        let values: Vec<_> =
            (0..801).map(|index| index as f32 * -0.1).chain([f32::NEG_INFINITY]).collect();
        let mut powers = values.clone();
        let sum = exponentiate(isa, &mut powers, 0.0, 1.0);
        for (value, power) in values.iter().zip(&powers) {
            assert!((power - value.exp()).abs() <= 4e-7 * value.exp(), "{value}: {power}");
        }
        assert!((sum - powers.iter().sum::<f32>()).abs() < 1e-4);
        assert_eq!(maximum(isa, &values[3..]), values[3]);
        for index in [0, 500, 801] {
            let mut values = values.clone();
            values[index] = f32::NAN;
            assert!(maximum(isa, &values).is_nan());
        }
    }
}

#[test]
#[cfg(target_arch = "aarch64")]
fn arm_with_dot_products_takes_the_neon_kernels() {
    assert_eq!(Isa::best().name() == "neon", std::arch::is_aarch64_feature_detected!("dotprod"));
}
