// Draws tokens from logits. The first kernel sums up each *slice* of a row's vocabulary. The second
// draws a slice, and then a token in it.

#include "arithmetic.cuh"

constexpr u32 THREADS = 256;
constexpr u32 THREAD_TOKENS = 8;
constexpr u32 SLICE_TOKENS = THREADS * THREAD_TOKENS;
constexpr u32 MAX_SLICES = 512;
constexpr u32 MAX_EXCLUDED = 8;

struct Draw {
    double fraction;
    // It is 0 for a greedy draw.
    float inverse_temperature;
    // It is NONE in a row for which no token is drawn.
    u32 excluded_count;
    u32 excluded[MAX_EXCLUDED];
};

struct Slice {
    float highest;
    // The sum of the weights, each of which is relative to the highest. A NaN logit makes it NaN.
    float sum;
    // The first token whose logit is the highest.
    u32 best;
};

struct DrawArgs {
    Rows logits;
    const Draw *draws;
    Slice *slices;
    // Each row's token, or NONE if its logits are not finite or it wants none.
    u32 *tokens;
    u32 vocab_size;
    u32 slice_count;
};

// Returns the logit of a token, or minus infinity if it must not be drawn.
DEVICE float logit_of(const DrawArgs &args, u32 token) {
    const Draw &draw = args.draws[blockIdx.x];
    float logit =
        token < args.vocab_size ? __ldg(args.logits.row(blockIdx.x) + token) : minus_infinity();
#pragma unroll 1
    for (u32 index = 0; index < draw.excluded_count; index++) {
        if (draw.excluded[index] == token) logit = minus_infinity();
    }
    return logit;
}

DEVICE float weight_of(const Draw &draw, float logit, float highest) {
    return logit == minus_infinity()
               ? 0.0f
               : fast_exp2((logit - highest) * draw.inverse_temperature * LOG2_E);
}

// Returns to each thread the largest of the block's values.
DEVICE float max_of_block(float value) {
    __shared__ float warp_maxima[THREADS / 32];
    value = max_of_lanes(value);
    if (threadIdx.x % 32 == 0) warp_maxima[threadIdx.x / 32] = value;
    __syncthreads();
    value = warp_maxima[threadIdx.x % (THREADS / 32)];
    __syncthreads();
    return max_of_lanes<THREADS / 32>(value);
}

// Returns to each thread the lowest of the block's tokens. F32 holds every token exactly.
DEVICE u32 lowest_of_block(u32 token) {
    return -max_of_block(-(float)min(token, MAX_SLICES * SLICE_TOKENS));
}

// A block has slice blockIdx.y of row blockIdx.x.
KERNEL(THREADS) sum_slices(const __grid_constant__ DrawArgs args) {
    const Draw &draw = args.draws[blockIdx.x];
    if (draw.excluded_count == NONE) return;
    u32 first = blockIdx.y * SLICE_TOKENS + threadIdx.x;
    float logits[THREAD_TOKENS];
    float highest = minus_infinity();
#pragma unroll
    for (u32 index = 0; index < THREAD_TOKENS; index++)
        logits[index] = logit_of(args, first + index * THREADS);
#pragma unroll
    for (float logit : logits) highest = fmaxf(highest, logit);
    highest = max_of_block(highest);
    float sum = 0.0f;
    u32 best = NONE;
#pragma unroll
    for (u32 index = 0; index < THREAD_TOKENS; index++) {
        sum += weight_of(draw, logits[index], highest);
        if (logits[index] == highest) best = min(best, first + index * THREADS);
    }
    Slice slice = {highest, sums_of_block(sum, 0.0f).x, lowest_of_block(best)};
    if (threadIdx.x == 0) args.slices[blockIdx.x * args.slice_count + blockIdx.y] = slice;
}

// Lays the weights end to end, and returns the index of the one at `fraction` of their length. The
// fraction becomes how far into that weight the point lies. A weight of 0 is never drawn.
DEVICE u32 pick(const float *weights, u32 count, double &fraction) {
    double total = 0.0;
#pragma unroll 4
    for (u32 index = 0; index < count; index++) total += weights[index];
    double remaining = fraction * total;
    double into_drawn = 0.0;
    u32 drawn = 0;
    // If rounding carries the point past the end, the last weight is drawn.
#pragma unroll 1
    for (u32 index = 0; index < count && remaining >= 0.0; index++) {
        if (weights[index] > 0.0f) {
            drawn = index;
            into_drawn = remaining;
            remaining -= weights[index];
        }
    }
    fraction = fmin(into_drawn / weights[drawn], 1.0);
    return drawn;
}

// A block has row blockIdx.x.
KERNEL(THREADS) draw_tokens(const __grid_constant__ DrawArgs args) {
    constexpr u32 RUN_TOKENS = 32;
    __shared__ float weights[SLICE_TOKENS];
    __shared__ float run_sums[SLICE_TOKENS / RUN_TOKENS];
    __shared__ u32 drawn_slice;
    const Draw &draw = args.draws[blockIdx.x];
    u32 &token = args.tokens[blockIdx.x];
    if (threadIdx.x == 0) token = NONE;
    if (draw.excluded_count == NONE) return;

    const Slice *slices = args.slices + blockIdx.x * args.slice_count;
    float highest = minus_infinity();
    for (u32 index = threadIdx.x; index < args.slice_count; index += THREADS) {
        highest = fmaxf(highest, slices[index].highest);
    }
    highest = max_of_block(highest);
    float sum = 0.0f;
    u32 best = NONE;
    for (u32 index = threadIdx.x; index < args.slice_count; index += THREADS) {
        Slice slice = slices[index];
        sum += weights[index] = slice.sum * weight_of(draw, slice.highest, highest);
        if (slice.highest == highest) best = min(best, slice.best);
    }
    // The sum is NaN if a logit is NaN or infinity, and 0 if all are minus infinity.
    if (!(sums_of_block(sum, 0.0f).x > 0.0f)) return;
    if (draw.inverse_temperature == 0.0f) {
        best = lowest_of_block(best);
        if (threadIdx.x == 0) token = best;
        return;
    }

    double fraction = draw.fraction;
    if (threadIdx.x == 0) drawn_slice = pick(weights, args.slice_count, fraction);
    __syncthreads();
    u32 first = drawn_slice * SLICE_TOKENS;
#pragma unroll 1
    for (u32 index = threadIdx.x; index < SLICE_TOKENS; index += THREADS) {
        weights[index] =
            weight_of(draw, logit_of(args, first + index), slices[drawn_slice].highest);
        float run_sum = sum_of_lanes(weights[index]);
        if (threadIdx.x % 32 == 0) run_sums[index / RUN_TOKENS] = run_sum;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        u32 run = pick(run_sums, SLICE_TOKENS / RUN_TOKENS, fraction) * RUN_TOKENS;
        token = first + run + pick(weights + run, RUN_TOKENS, fraction);
    }
}
