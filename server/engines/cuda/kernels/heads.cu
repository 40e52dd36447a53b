// What happens to queries, keys and values between their projection and attention.

#include "step.cuh"

constexpr u32 MAX_HEAD_DIM = 1024;

struct RopeAnglesArgs {
    const Row *rows;
    // The usual frequencies, and then those for long sequences.
    const float *frequencies;
    // Each row gets its cosines, and then its sines.
    Rows angles;
    u32 pairs;
    float attention_factor;
};

// A block has one row.
KERNEL(128) rope_angles(const RopeAnglesArgs args) {
    const Row &row = args.rows[blockIdx.x];
    float *angles = args.angles.row(blockIdx.x);
    for (u32 pair = threadIdx.x; pair < args.pairs; pair += blockDim.x) {
        // The angle is rounded to F32, as in `transformers`. Its whole turns are taken off in F64.
        float angle =
            (float)row.position * args.frequencies[row.uses_long_rope * args.pairs + pair];
        double turns = angle * 0.15915494309189535;
        float sine;
        float cosine;
        sincospif((float)(2.0 * (turns - rint(turns))), &sine, &cosine);
        angles[pair] = cosine * args.attention_factor;
        angles[args.pairs + pair] = sine * args.attention_factor;
    }
}

// Returns element `dim` of a head after RoPE, which rotates `dim` together with `dim + pairs`.
DEVICE float rotated(const float *head, u32 dim, const float *angles, u32 pairs) {
    if (dim >= 2 * pairs) return head[dim];
    if (dim < pairs) return head[dim] * angles[dim] - head[dim + pairs] * angles[pairs + dim];
    return head[dim] * angles[dim - pairs] + head[dim - pairs] * angles[dim];
}

// The store saturates, since an infinite value would spoil even the rows that give it no weight.
DEVICE f16 to_stored_f16(float value) {
    return to_f16(clamp_magnitude(value, F16_MAX));
}

// A NaN would do the same. So a value that is NaN is stored as 0, and its token's key becomes NaN
// in its place. That spoils only the rows that see the token, since a masked score is replaced.
DEVICE float without_nan(float value) {
    return value == value ? value : 0.0f;
}

DEVICE float zero_if_finite(float value) {
    return value - value;
}

// The queries, the keys or the values in the projected buffer.
struct Heads {
    Rows projected;
    Norm norm;
};

struct PrepareHeadsArgs {
    KvLayer layer;
    const Row *rows;
    Heads heads[3];
    Rows angles;
    f16 *queries;
    u32 query_heads;
    // It is 0 if the keys and values are an earlier layer's.
    u32 kv_heads;
    u32 head_dim;
    // The number of pairs that RoPE rotates, which may be 0.
    u32 pairs;
    float query_scale;
    // The queries are also multiplied by 1 + position_beta * ln(1 + position / position_interval).
    float position_beta;
    u32 position_interval;
    // The order of the Hadamard matrix by which queries and keys are multiplied, or 1.
    u32 hadamard_order;
};

enum HeadKind : u32 { QUERY, KEY, VALUE };

// Spreads a key's few large dimensions over the others, so that they do not take all 8 bits. The
// matrix is orthogonal, so a query that is transformed alike gets the same scores.
DEVICE void hadamard(float *head, u32 head_dim, u32 order, u32 lane) {
    for (u32 distance = 1; distance < order; distance *= 2) {
        for (u32 pair = lane; pair < head_dim / 2; pair += 32) {
            u32 low = 2 * pair - (pair & distance - 1);
            float first = head[low];
            float second = head[low + distance];
            head[low] = (first + second) * 0.70710678f;
            head[low + distance] = (first - second) * 0.70710678f;
        }
        __syncwarp();
    }
}

// Stores a key or a value as signed bytes with one scale. A NaN spoils the scale.
DEVICE void store_int8(const KvLayer &layer, u8 *page, u32 vector, const float *head, u32 head_dim,
                       u32 lane) {
    float largest = 1e-30f;
    float zero_or_nan = 0.0f;
    for (u32 dim = lane; dim < head_dim; dim += 32) {
        float value = clamp_magnitude(head[dim], F16_MAX);
        largest = fmaxf(largest, fabsf(value));
        zero_or_nan += zero_if_finite(value);
    }
    float scale = max_of_lanes(largest) / 127.0f + sum_of_lanes(zero_or_nan);
    float inverse = 1.0f / scale;
    if (lane == 0) layer.scales(page)[vector] = scale;
    for (u32 dim = lane; dim < layer.pitch; dim += 32) {
        float level = dim < head_dim ? clamp_magnitude(head[dim] * inverse, 127.0f) : 0.0f;
        page[vector * layer.pitch + dim] = __float2int_rn(level);
    }
}

// Normalises and rotates each head. A query goes to its buffer, and a key or a value to its page.
// A warp has one head of row blockIdx.x.
KERNEL(128) prepare_heads(const __grid_constant__ PrepareHeadsArgs args) {
    __shared__ float scratch[4][MAX_HEAD_DIM];
    const KvLayer &layer = args.layer;
    u32 lane = threadIdx.x % 32;
    u32 index = blockIdx.y * 4 + threadIdx.x / 32;
    if (index >= args.query_heads + 2 * args.kv_heads) return;
    HeadKind kind = index < args.query_heads                   ? QUERY
                    : index < args.query_heads + args.kv_heads ? KEY
                                                               : VALUE;
    if (kind != QUERY) index -= args.query_heads + (kind == VALUE ? args.kv_heads : 0);
    Row row = args.rows[blockIdx.x];
    u8 *page = kind == QUERY ? nullptr : layer.head_of_row(row, index);

    Heads heads = kind == QUERY ? args.heads[QUERY]
                  : kind == KEY ? args.heads[KEY]
                                : args.heads[VALUE];
    const float *source = heads.projected.row(blockIdx.x) + index * args.head_dim;
    float *head = scratch[threadIdx.x / 32];
    float squares = 0.0f;
    for (u32 dim = lane; dim < args.head_dim; dim += 32) {
        float value = __ldg(source + dim);
        squares = fmaf(value, value, squares);
        head[dim] = value * heads.norm.weight_at(dim);
    }
    float factor = heads.norm.factor(sum_of_lanes(squares));
    if (kind == KEY) {
        const Heads &values = args.heads[VALUE];
        const float *value = values.projected.row(blockIdx.x) + index * args.head_dim;
        float zero_or_nan = 0.0f;
        for (u32 dim = lane; dim < args.head_dim; dim += 32) {
            zero_or_nan += zero_if_finite(__ldg(value + dim) * values.norm.weight_at(dim));
        }
        factor += sum_of_lanes(zero_or_nan);
    }
    __syncwarp();

    if (kind != VALUE) {
        const float *angles = args.angles.row(row.origin);
        for (u32 pair = lane; pair < args.pairs; pair += 32) {
            float first = rotated(head, pair, angles, args.pairs);
            head[pair + args.pairs] = rotated(head, pair + args.pairs, angles, args.pairs);
            head[pair] = first;
        }
        __syncwarp();
        hadamard(head, args.head_dim, args.hadamard_order, lane);
    }

    u32 vector = (kind == VALUE ? PAGE_TOKENS : 0) + row.slot % PAGE_TOKENS;
    auto element = [&](u32 dim) {
        return kind == VALUE ? without_nan(head[dim] * factor) : head[dim] * factor;
    };
    if (kind != QUERY && layer.is_int8) {
        for (u32 dim = lane; dim < args.head_dim; dim += 32) head[dim] = element(dim);
        store_int8(layer, page, vector, head, args.head_dim, lane);
        return;
    }
    f16 *target = (f16 *)page + vector * layer.pitch;
    if (kind == QUERY) {
        target = args.queries + ((u64)blockIdx.x * args.query_heads + index) * layer.pitch;
        factor *= args.query_scale;
        if (args.position_beta != 0.0f) {
            factor *= fmaf(args.position_beta,
                           log1pf((float)(row.position / args.position_interval)), 1.0f);
        }
    }
    for (u32 dim = lane; dim < layer.pitch; dim += 32) {
        target[dim] = to_stored_f16(dim < args.head_dim ? element(dim) : 0.0f);
    }
}

struct JoinLatentArgs {
    KvLayer layer;
    const Row *rows;
    // It has a row for each head of each of the batch's rows.
    Rows latents;
    Norm norm;
    // Its rows have the part to be rotated of one head after another.
    Rows unrotated;
    Rows angles;
    // Where the results go. If it is null, each is a key and goes to its page.
    f16 *queries;
    u32 latent_size;
    u32 rope_size;
    u32 pairs;
    float scale;
};

// Makes a query or a key of latent attention: a latent, and then a rotated part. A block has head
// blockIdx.y of row blockIdx.x.
KERNEL(128) join_latent(const __grid_constant__ JoinLatentArgs args) {
    const KvLayer &layer = args.layer;
    Row row = args.rows[blockIdx.x];
    u32 vector = blockIdx.x * gridDim.y + blockIdx.y;
    const float *latent = args.latents.row(vector);
    // These are the latent's sum of squares, and a NaN if any of its weighted values is not finite.
    float2 sums = make_float2(0.0f, 0.0f);
    FOR_EACH(dim, args.latent_size) {
        sums.x = fmaf(latent[dim], latent[dim], sums.x);
        sums.y += zero_if_finite(latent[dim] * args.norm.weight_at(dim));
    }
    sums = sums_of_block(sums.x, sums.y);
    float factor = args.norm.factor(sums.x);
    f16 *target = args.queries
                      ? args.queries + (u64)vector * layer.pitch
                      : (f16 *)layer.head_of_row(row, 0) + row.slot % PAGE_TOKENS * layer.pitch;
    const float *unrotated = args.unrotated.row(blockIdx.x) + blockIdx.y * args.rope_size;
    for (u32 dim = threadIdx.x; dim < layer.pitch; dim += blockDim.x) {
        float value = 0.0f;
        if (dim < args.latent_size) {
            value = without_nan(latent[dim] * factor * args.norm.weight_at(dim));
        } else if (dim - args.latent_size < args.rope_size) {
            value = rotated(unrotated, dim - args.latent_size, args.angles.row(row.origin),
                            args.pairs) +
                    sums.y;
        }
        target[dim] = to_stored_f16(value * args.scale);
    }
}
