// The kernels that work on one row at a time between the matrix products. A block has row
// blockIdx.x.

#include "step.cuh"

struct PrepareArgs {
    Rows source;
    Norm norm;
    f16 *output;
    float *output_scales;
    // If it has values, the source goes through the activation and is then multiplied by them.
    Rows ups;
    // They say which row of `ups` belongs to each row.
    const Row *rows;
    Activation activation;
    u32 size;
    u32 output_stride;
    // In the source, each `run` columns are followed by a gap of `gap` columns.
    u32 run;
    u32 gap;
    u32 padding;
};

// Makes the input of a matrix product: F16 values, and a scale by which the row's length is at most
// 2^15. With gridDim.y above 1, a row of the source is cut into that many rows.
KERNEL(1024) prepare(const __grid_constant__ PrepareArgs args) {
    constexpr u32 BUNCH = 4;
    const float *source = args.source.row(blockIdx.x) + blockIdx.y * args.size;
    const float *ups = args.ups.values ? args.ups.row(args.rows[blockIdx.x].origin) : nullptr;
    // Reads a few columns together, to overlap their latencies. Each is a value and its weight.
    auto read = [&](u32 first, float2(&bunch)[BUNCH]) {
#pragma unroll
        for (u32 index = 0; index < BUNCH; index++) {
            u32 column = min(first + index * blockDim.x, args.size - 1);
            u32 stored = args.gap ? column + column / args.run * args.gap : column;
            bunch[index] = make_float2(__ldg(source + stored), args.norm.weight_at(column));
        }
#pragma unroll
        for (u32 index = 0; index < BUNCH; index++) {
            u32 column = first + index * blockDim.x;
            if (column >= args.size) {
                bunch[index].x = 0.0f;
            } else if (ups) {
                bunch[index].x = activate(args.activation, bunch[index].x) * ups[column];
            }
        }
    };
    float2 bunch[BUNCH];
    float squares = 0.0f;
    float weighted_squares = 0.0f;
#pragma unroll 1
    for (u32 first = threadIdx.x; first < args.size; first += BUNCH * blockDim.x) {
        read(first, bunch);
#pragma unroll
        for (float2 column : bunch) {
            squares = fmaf(column.x, column.x, squares);
            weighted_squares = fmaf(column.x * column.y, column.x * column.y, weighted_squares);
        }
    }
    float2 sums = sums_of_block(squares, weighted_squares);
    float factor = args.norm.factor(sums.x);
    float scale = f16_scale_for(sqrtf(sums.y) * factor);
    factor *= inverse_of_scale(scale);

    u32 row = blockIdx.x * gridDim.y + blockIdx.y;
    if (threadIdx.x == 0) args.output_scales[row] = scale;
    f16 *output = args.output + (u64)row * args.output_stride;
    if (args.size + threadIdx.x < args.output_stride) output[args.size + threadIdx.x] = 0;
#pragma unroll 1
    for (u32 first = threadIdx.x; first < args.size; first += BUNCH * blockDim.x) {
        // Usually one bunch is all that a thread has, and it is still in registers.
        if (args.size > BUNCH * blockDim.x) read(first, bunch);
#pragma unroll
        for (u32 index = 0; index < BUNCH; index++) {
            u32 column = first + index * blockDim.x;
            if (column < args.size)
                output[column] = to_f16(bunch[index].x * bunch[index].y * factor);
        }
    }
}

// Returns the norm's factor for a row. The whole block must call it.
DEVICE float norm_factor(const Norm &norm, const float *row) {
    if (!norm.weight) return 1.0f;
    float squares = 0.0f;
    FOR_EACH(column, norm.size) squares = fmaf(row[column], row[column], squares);
    return norm.factor(sums_of_block(squares, 0.0f).x);
}

struct AddBranchArgs {
    Rows residual;
    Rows branch;
    Norm norm;
    u32 size;
    float scale;
};

KERNEL(1024) add_branch(const AddBranchArgs args) {
    const float *branch = args.branch.row(blockIdx.x);
    float *residual = args.residual.row(blockIdx.x);
    float factor = norm_factor(args.norm, branch) * args.scale;
    FOR_EACH(column, args.size) {
        residual[column] =
            fmaf(branch[column] * args.norm.weight_at(column), factor, residual[column]);
    }
}

struct CopyRowsArgs {
    Rows target;
    Rows source;
    // If it is not null, each row comes from its origin, and the two buffers must differ.
    const Row *rows;
    u32 size;
    float scale;
};

KERNEL(1024) copy_rows(const CopyRowsArgs args) {
    const float *source = args.source.row(args.rows ? args.rows[blockIdx.x].origin : blockIdx.x);
    float *target = args.target.row(blockIdx.x);
    FOR_EACH(column, args.size) target[column] = source[column] * args.scale;
}

struct MixPerLayerArgs {
    // It holds the embeddings, and gets the result.
    Rows inputs;
    Rows projections;
    Norm norm;
    float projection_scale;
    u32 padding;
};

// Makes the per-layer input of layer blockIdx.y.
KERNEL(1024) mix_per_layer(const MixPerLayerArgs args) {
    const Norm &norm = args.norm;
    const float *projection = args.projections.row(blockIdx.x) + blockIdx.y * norm.size;
    float *input = args.inputs.row(blockIdx.x) + blockIdx.y * norm.size;
    float squares = 0.0f;
    FOR_EACH(column, norm.size) {
        float value = projection[column] * args.projection_scale;
        squares = fmaf(value, value, squares);
    }
    float factor = norm.factor(sums_of_block(squares, 0.0f).x) * args.projection_scale;
    FOR_EACH(column, norm.size) {
        input[column] =
            fmaf(projection[column] * norm.weight_at(column), factor, input[column]) * 0.70710678f;
    }
}

struct LayerNormArgs {
    Rows states;
    Norm norm;
    const float *bias;
};

KERNEL(1024) layer_norm(const LayerNormArgs args) {
    const Norm &norm = args.norm;
    float *state = args.states.row(blockIdx.x);
    float sum = 0.0f;
    FOR_EACH(column, norm.size) sum += state[column];
    float mean = sums_of_block(sum, 0.0f).x / norm.size;
    FOR_EACH(column, norm.size) state[column] -= mean;
    float factor = norm_factor(norm, state);
    FOR_EACH(column, norm.size) {
        state[column] = fmaf(state[column] * factor, norm.weight_at(column), args.bias[column]);
    }
}
