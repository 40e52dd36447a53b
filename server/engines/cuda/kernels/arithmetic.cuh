// Functions of one value, and sums over a warp or a block. Each sum has one order.
#pragma once

#include "instructions.cuh"

constexpr u32 NONE = 0xffffffff;
constexpr u32 ALL_LANES = 0xffffffff;
constexpr float LOG2_E = 1.44269504f;
constexpr float F16_MAX = 65504.0f;

// Shares the indices below `count` among the block's threads, as the head of a loop.
#define FOR_EACH(index, count) for (u32 index = threadIdx.x; index < (count); index += blockDim.x)

DEVICE float minus_infinity() {
    return __uint_as_float(0xff800000);
}

// Unlike fminf and fmaxf, these two keep a NaN.
DEVICE float at_most(float value, float limit) {
    return value > limit ? limit : value;
}

DEVICE float clamp_magnitude(float value, float limit) {
    return value < -limit ? -limit : at_most(value, limit);
}

DEVICE float sigmoid(float x) {
    return fast_reciprocal(1.0f + fast_exp2(x * -LOG2_E));
}

// Returns cap * tanh(x / cap), given `steepness`, which is 2 / cap.
DEVICE float soft_cap(float x, float cap, float steepness) {
    return fmaf(2.0f * cap, sigmoid(x * steepness), -cap);
}

// Returns the power of two by which values of up to `bound` are divided, so that they fit in F16
// and keep all of its bits. It is NaN if the bound is not finite, and so spoils the row's results.
DEVICE float f16_scale_for(float bound) {
    u32 exponent = max(__float_as_uint(bound) >> 23 & 0xff, 32u);
    return __uint_as_float(exponent - 14 << 23) + (bound - bound);
}

// Returns exactly 1 / scale, for a scale that is a power of two.
DEVICE float inverse_of_scale(float scale) {
    return __uint_as_float((254u << 23) - (__float_as_uint(scale) & 0x7f800000));
}

enum ActivationKind : u32 { LOGISTIC, GELU, RELU };

// A LOGISTIC activation is x * sigmoid(linear * x + cubic * x^3), which covers SiLU and GELU's
// approximation with a tanh. In a gate, both inputs are first cut off at `limit`.
struct Activation {
    ActivationKind kind;
    float linear;
    float cubic;
    float limit;
    float up_offset;
};

DEVICE float logistic(const Activation &activation, float x) {
    return x * sigmoid(x * fmaf(x * x, activation.cubic, activation.linear));
}

// The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun.
DEVICE float gelu(float x) {
    float magnitude = fabsf(x);
    float t = fast_reciprocal(fmaf(magnitude, 0.2316419f, 1.0f));
    float series = fmaf(1.3302744f, t, -1.821256f);
    series = fmaf(series, t, 1.7814779f);
    series = fmaf(series, t, -0.35656378f);
    series = fmaf(series, t, 0.31938153f);
    float density = 0.3989423f * fast_exp2(x * x * (-0.5f * LOG2_E));
    return fmaxf(x, 0.0f) - magnitude * density * (series * t);
}

// No activation has a larger magnitude than its input.
DEVICE float activate(const Activation &activation, float x) {
    if (activation.kind == LOGISTIC) return logistic(activation, x);
    if (activation.kind == GELU) return gelu(x);
    return x < 0.0f ? 0.0f : x;
}

// Returns to each of LANES neighbouring lanes the sum of their values. The whole warp must call it.
template <int LANES = 32> DEVICE float sum_of_lanes(float value) {
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) {
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    }
    return value;
}

// Does the same for the largest value. It passes over a NaN.
template <int LANES = 32> DEVICE float max_of_lanes(float value) {
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) {
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// Returns to each thread the two sums of the block's values. The whole block must call it. The
// order depends on the block's size, which therefore must not depend on the batch.
DEVICE float2 sums_of_block(float first, float second) {
    __shared__ float2 warp_sums[32];
    u32 lane = threadIdx.x % 32;
    float2 sums = make_float2(sum_of_lanes(first), sum_of_lanes(second));
    if (lane == 0) warp_sums[threadIdx.x / 32] = sums;
    __syncthreads();
    sums = lane < blockDim.x / 32 ? warp_sums[lane] : make_float2(0.0f, 0.0f);
    __syncthreads();
    return make_float2(sum_of_lanes(sums.x), sum_of_lanes(sums.y));
}

// RMS normalisation. Without a weight it leaves the values as they are.
struct Norm {
    const float *weight;
    float epsilon;
    u32 size;

    DEVICE float factor(float sum_of_squares) const {
        return weight ? rsqrtf(sum_of_squares / size + epsilon) : 1.0f;
    }

    DEVICE float weight_at(u32 index) const {
        return weight ? __ldg(weight + index) : 1.0f;
    }
};

// A buffer of F32 with a row for each row of the batch. It may start at one part of its rows.
struct Rows {
    float *values;
    u64 stride;

    DEVICE float *row(u32 index) const {
        return values + index * stride;
    }
};
