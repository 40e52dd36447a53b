// Matrix products on tensor cores, and the lookup of a matrix's rows. It is compiled once for each
// weight format, which FORMAT names.
//
// Each output is one chain of `mma`s over its inputs, from first to last. A block's *tile* decides
// only which thread computes it, so the host may choose any tile for any batch.

#include "step.cuh"
#include "weight_formats.cuh"

typedef formats::FORMAT Weights;

enum Epilogue : u32 {
    // These three write F32: the outputs times `scale`, the same capped, or that added to what is
    // there.
    STORE,
    STORE_CAPPED,
    ADD,
    // These two write the F16 input of another product. For GATE, gates and ups take turns.
    GATE,
    ACTIVATE,
};

// No output's weights are longer than `norm`, and no bias is larger than `bias`.
struct OutputBound {
    float norm;
    float bias;
};

struct MatmulArgs {
    // The strips of one matrix of a stack after another.
    const u8 *weights;
    // The scale and the bias of each output, in the same order.
    const float2 *affine;
    // Each row is followed by zeros, up to a multiple of 8 values.
    const f16 *input;
    // The factor on each row of the input, or null if that is 1.
    const float *input_scales;
    void *output;
    float *output_scales;
    // For experts, blockIdx.x chooses a tile. A row of the output is then one choice, and
    // `choices_per_input` of those read the same row of the input. Otherwise these are null, and
    // the matrices of a stack take turns, with blockIdx.z choosing one.
    const ExpertTile *tiles;
    const u32 *sorted_choices;
    u32 choices_per_input;
    // The number of rows for each matrix.
    u32 rows;
    u32 inputs;
    u32 strips;
    u32 input_stride;
    u32 output_stride;
    Epilogue epilogue;
    float scale;
    float cap;
    Activation activation;
    // For GATE, the first is for the gates and the second for the ups.
    OutputBound bounds[2];
};

// What a block keeps about each of its rows.
struct TileRow {
    u32 output_row;
    float input_scale;
    float inverse_output_scale;
};

extern __shared__ __align__(128) uint4 shared_memory[];

// Returns the scale of a row that GATE or ACTIVATE writes. No block sees all of that row, so its
// bound comes from the Cauchy-Schwarz inequality: the input's own scale says that it is no longer
// than 2^15 of those. F16 has range enough for a bound that is a million times too high.
DEVICE float output_scale(const MatmulArgs &args, float input_scale) {
    auto largest = [&](OutputBound bound) {
        return fmaf(bound.norm, input_scale * 32768.0f, bound.bias);
    };
    float largest_up =
        fminf(largest(args.bounds[1]), args.activation.limit) + args.activation.up_offset;
    return f16_scale_for(largest(args.bounds[0]) * (args.epilogue == GATE ? largest_up : 1.0f));
}

// A warp computes WARP_STRIPS strips for WARP_COLUMNS times 8 rows. A *stage* is STAGE_UNITS units
// of the tile's weights and rows, and shared memory is a ring of stages, which the first COPIERS
// threads fill. In a large tile they also compute. A small tile is bound by the latency of its
// chain of `mma`s, so it has further threads that do nothing else.
template <u32 OUTPUTS, u32 ROWS, u32 WARP_STRIPS, u32 WARP_COLUMNS, u32 STAGE_UNITS, u32 COPIERS,
          u32 THREADS, u32 SHARED_KIB>
struct Tile {
    static constexpr u32 STRIPS = OUTPUTS / STRIP_OUTPUTS;
    static constexpr u32 WARPS_ACROSS = STRIPS / WARP_STRIPS;
    static constexpr u32 COMPUTING_WARPS = WARPS_ACROSS * (ROWS / 8 / WARP_COLUMNS);
    static constexpr u32 FIRST_COMPUTING_THREAD = THREADS - COMPUTING_WARPS * 32;
    // Copies are in *pieces* of 16 bytes.
    static constexpr u32 UNIT_PIECES = Weights::UNIT_BYTES / 16;
    static constexpr u32 STRIP_PIECES = STAGE_UNITS * UNIT_PIECES;
    static constexpr u32 ROW_PIECES = STAGE_UNITS * UNIT_INPUTS / 8;
    static constexpr u32 STAGE_PIECES = STRIPS * STRIP_PIECES + ROWS * ROW_PIECES;
    static constexpr u32 FITTING_STAGES = SHARED_KIB * 64 / STAGE_PIECES;
    static constexpr u32 STAGES = FITTING_STAGES < 8 ? FITTING_STAGES : 8;
    static constexpr u32 ROWS_AT_ONCE = COPIERS / ROW_PIECES;
    static constexpr u32 ROW_COPIES = ROWS / ROWS_AT_ONCE;
    // In the end shared memory holds the sums. The padding keeps a warp's stores in different
    // banks.
    static constexpr u32 SUM_STRIDE = OUTPUTS + 4;
    static constexpr u32 QUADS = OUTPUTS / 4;
    static_assert(STAGES >= 3 && ROWS * SUM_STRIDE * 4 <= SHARED_KIB * 1024, "it must fit");
    static_assert(FIRST_COMPUTING_THREAD == (THREADS == COPIERS ? 0 : COPIERS),
                  "each warp needs a role");

    // What a warp needs for 32 inputs, which is half a unit and two `mma`s.
    struct Fragments {
        uint4 weights[WARP_STRIPS][2];
        uint4 inputs[WARP_COLUMNS];
    };

    const MatmulArgs &args;
    const TileRow *rows;
    u32 thread;
    u32 row_count;
    u32 strip_count;
    u32 units;
    const uint4 *weights;
    // The start of each row of the input that this thread copies from, in pieces.
    u32 row_starts[ROW_COPIES];
    float sums[WARP_STRIPS][WARP_COLUMNS][4];

    static DEVICE void run(const MatmulArgs &args) {
        __shared__ TileRow rows[ROWS];
        ExpertTile place = {blockIdx.z, blockIdx.x * ROWS,
                            min(ROWS, args.rows - blockIdx.x * ROWS)};
        if (args.tiles) place = args.tiles[blockIdx.x];
        if (place.count == 0) return;

        Tile tile = {args, rows, threadIdx.x % THREADS, place.count};
        u32 first_strip = place.expert * args.strips + blockIdx.y * STRIPS;
        tile.strip_count = min(STRIPS, args.strips - blockIdx.y * STRIPS);
        tile.units = (args.inputs + UNIT_INPUTS - 1) / UNIT_INPUTS;
        tile.weights = (const uint4 *)args.weights + (u64)first_strip * tile.units * UNIT_PIECES;
        keep_in_register(tile.weights);
#pragma unroll
        for (u32 copy = 0; copy < ROW_COPIES; copy++) {
            u32 index = min(tile.thread / ROW_PIECES + copy * ROWS_AT_ONCE, place.count - 1);
            tile.row_starts[copy] = locate(args, place.first + index).y * (args.input_stride / 8);
        }
        if (tile.copies()) tile.start_copies();
        if (tile.thread < place.count)
            rows[tile.thread] = describe(args, place.first + tile.thread);
        // These are fetched now, so that their latency passes during the products.
        u32 quad = min(tile.thread % QUADS, tile.strip_count * 4 - 1);
        const float4 *affine =
            (const float4 *)(args.affine + first_strip * STRIP_OUTPUTS) + 2 * quad;
        prefetch(affine);
        tile.multiply();
        tile.share_sums();
        if (tile.copies() && tile.thread % QUADS == quad)
            tile.finish(quad, __ldg(affine), __ldg(affine + 1));
    }

    // Returns the row of the output and the row of the input for one of a matrix's rows.
    static DEVICE uint2 locate(const MatmulArgs &args, u32 index) {
        if (!args.tiles)
            return make_uint2(index * gridDim.z + blockIdx.z, index * gridDim.z + blockIdx.z);
        u32 choice = args.sorted_choices[index];
        return make_uint2(choice, choice / args.choices_per_input);
    }

    static DEVICE TileRow describe(const MatmulArgs &args, u32 index) {
        uint2 place = locate(args, index);
        TileRow row = {place.x, args.input_scales ? args.input_scales[place.y] : 1.0f, 1.0f};
        if (args.epilogue >= GATE) {
            float scale = output_scale(args, row.input_scale);
            row.inverse_output_scale = inverse_of_scale(scale);
            if (blockIdx.y == 0) args.output_scales[row.output_row] = scale;
        }
        return row;
    }

    // Returns where a piece of a row lies in a stage. Odd rows swap their halves of each 128 bytes,
    // so that the lanes of one load meet different banks.
    static DEVICE u32 row_piece(u32 row, u32 piece) {
        return STRIPS * STRIP_PIECES + row * ROW_PIECES + (piece ^ row % 2 * 4);
    }

    DEVICE bool copies() const {
        return thread < COPIERS;
    }

    DEVICE bool computes() const {
        return THREADS == COPIERS || !copies();
    }

    // Starts to copy a stage, as one group. Whatever lies outside the matrix or the batch becomes
    // zeros, which leave every sum as it is.
    DEVICE void copy_stage(u32 stage, uint4 *target) const {
        u32 strip_pieces = units * UNIT_PIECES;
#pragma unroll
        for (u32 first = 0; first < STRIPS * STRIP_PIECES; first += COPIERS) {
            u32 index = first + thread % COPIERS;
            u32 strip = index / STRIP_PIECES;
            u32 piece = stage * STRIP_PIECES + index % STRIP_PIECES;
            bool exists = strip < strip_count && piece < strip_pieces;
            if (strip < STRIPS)
                copy_async(target + thread + first, weights + (strip * strip_pieces + piece),
                           exists);
        }
        u32 piece = stage * ROW_PIECES + thread % ROW_PIECES;
        u32 row = thread / ROW_PIECES;
        target += row_piece(row, thread % ROW_PIECES);
#pragma unroll
        for (u32 copy = 0; copy < ROW_COPIES; copy++) {
            const uint4 *source = (const uint4 *)args.input + (row_starts[copy] + piece);
            bool exists = piece * 8 < args.inputs && row + copy * ROWS_AT_ONCE < row_count;
            copy_async(target + copy * ROWS_AT_ONCE * ROW_PIECES, source, exists);
        }
        commit_copies();
    }

    DEVICE void start_copies() const {
#pragma unroll 1
        for (u32 stage = 0; stage < STAGES; stage++) {
            if (stage * STAGE_UNITS < units) {
                copy_stage(stage, shared_memory + stage * STAGE_PIECES);
            } else {
                commit_copies();
            }
        }
    }

    // A stage's last fragments are loaded before its barrier, and keep the tensor cores busy after
    // it.
    DEVICE void multiply() {
        wait_for_copies<STAGES - 1>();
        __syncthreads();
        u32 current = 0;
        Fragments fragments = {};
        if (computes()) fragments = load_fragments(shared_memory, 0);
#pragma unroll 1
        for (u32 stage = 0; stage * STAGE_UNITS < units; stage++) {
            if (computes()) {
#pragma unroll
                for (u32 half = 1; half < 2 * STAGE_UNITS; half++) {
                    add_products(fragments);
                    fragments = load_fragments(shared_memory + current, half);
                }
            }
            wait_for_copies<STAGES - 2>();
            // After this barrier the next stage is whole, and nobody reads the current one any
            // more.
            __syncthreads();
            u32 next = current + STAGE_PIECES == STAGES * STAGE_PIECES ? 0 : current + STAGE_PIECES;
            if (computes()) {
                add_products(fragments);
                fragments = load_fragments(shared_memory + next, 0);
            }
            if (copies()) copy_stage(stage + STAGES, shared_memory + current);
            current = next;
        }
    }

    DEVICE u32 first_strip_of_warp() const {
        return (thread - FIRST_COMPUTING_THREAD) / 32 % WARPS_ACROSS * WARP_STRIPS;
    }

    DEVICE u32 first_row_of_warp() const {
        return (thread - FIRST_COMPUTING_THREAD) / 32 / WARPS_ACROSS * WARP_COLUMNS * 8;
    }

    // The constant parts of an address are added last, so that they end up inside the instruction.
    DEVICE Fragments load_fragments(const uint4 *stage, u32 half) const {
        u32 lane = thread % 32;
        const uint4 *strips = stage + first_strip_of_warp() * STRIP_PIECES;
        const uint4 *inputs =
            stage + row_piece(first_row_of_warp() + lane / 4, half % 2 * 4 + lane % 4);
        Fragments fragments;
#pragma unroll
        for (u32 column = 0; column < WARP_COLUMNS; column++) {
            fragments.inputs[column] = inputs[column * 8 * ROW_PIECES + half / 2 * 8];
        }
#pragma unroll
        for (u32 index = 0; index < 2 * WARP_STRIPS; index++) {
            const uint4 *unit = strips + index / 2 * STRIP_PIECES + half / 2 * UNIT_PIECES;
            fragments.weights[index / 2][index % 2] =
                Weights::operand((const u8 *)unit, lane, half % 2 * 2 + index % 2);
        }
        return fragments;
    }

    DEVICE void add_products(const Fragments &fragments) {
#pragma unroll
        for (u32 step = 0; step < 2; step++) {
#pragma unroll
            for (u32 column = 0; column < WARP_COLUMNS; column++) {
                uint4 input = fragments.inputs[column];
#pragma unroll
                for (u32 strip = 0; strip < WARP_STRIPS; strip++) {
                    mma(sums[strip][column], fragments.weights[strip][step],
                        step ? input.z : input.x, step ? input.w : input.y);
                }
            }
        }
    }

    // Puts the sums in shared memory by row, so that the epilogue can write whole lines.
    DEVICE void share_sums() const {
        // Zeros may still be on their way, and some warps may still be loading fragments.
        wait_for_copies<0>();
        __syncthreads();
        if (computes()) {
            u32 lane = thread % 32;
            float *corner = (float *)shared_memory +
                            (first_row_of_warp() + lane % 4 * 2) * SUM_STRIDE +
                            first_strip_of_warp() * STRIP_OUTPUTS + lane / 4;
#pragma unroll
            for (u32 strip = 0; strip < WARP_STRIPS; strip++) {
#pragma unroll
                for (u32 column = 0; column < WARP_COLUMNS; column++) {
#pragma unroll
                    for (u32 index = 0; index < 4; index++) {
                        u32 row = column * 8 + index % 2;
                        corner[row * SUM_STRIDE + strip * STRIP_OUTPUTS + index / 2 * 8] =
                            sums[strip][column][index];
                    }
                }
            }
        }
        __syncthreads();
    }

    // Runs the epilogue on one *quad* of neighbouring outputs, in every few rows. Each of the two
    // pairs has the scale and the bias of one output, and then those of the next.
    DEVICE void finish(u32 quad, float4 first_pair, float4 second_pair) const {
        constexpr u32 STEP = COPIERS / QUADS;
        // So many rows are taken together, to overlap their latencies.
        constexpr u32 BUNCH = ROWS >= 4 * STEP ? 4 : 1;
        u32 column = blockIdx.y * OUTPUTS + quad * 4;
        auto outputs_of = [&](u32 row) {
            float4 sum = ((const float4 *)shared_memory)[row * (SUM_STRIDE / 4) + quad];
            float scale = rows[row].input_scale;
            return make_float4(fmaf(sum.x * scale, first_pair.x, first_pair.y),
                               fmaf(sum.y * scale, first_pair.z, first_pair.w),
                               fmaf(sum.z * scale, second_pair.x, second_pair.y),
                               fmaf(sum.w * scale, second_pair.z, second_pair.w));
        };
        auto start_of = [&](u32 row) { return (u64)rows[row].output_row * args.output_stride; };
        const Activation &activation = args.activation;
        auto store_gated = [&](u32 row, auto activate) {
            float4 outputs = outputs_of(row);
            auto gated = [&](float gate, float up) {
                up = clamp_magnitude(up, activation.limit) + activation.up_offset;
                return activate(at_most(gate, activation.limit)) * up *
                       rows[row].inverse_output_scale;
            };
            *(f16x2 *)((f16 *)args.output + start_of(row) + column / 2) =
                to_f16x2(gated(outputs.x, outputs.y), gated(outputs.z, outputs.w));
        };

        u32 first_row = thread / QUADS;
        if (args.epilogue == STORE || args.epilogue == ADD) {
#pragma unroll 1
            for (u32 first = first_row; first < row_count; first += BUNCH * STEP) {
                float4 totals[BUNCH] = {};
                auto target = [&](u32 row) {
                    return (float4 *)((float *)args.output + start_of(row) + column);
                };
#pragma unroll
                for (u32 index = 0; index < BUNCH; index++) {
                    u32 row = first + index * STEP;
                    if (args.epilogue == ADD && row < row_count) totals[index] = *target(row);
                }
#pragma unroll
                for (u32 index = 0; index < BUNCH; index++) {
                    u32 row = first + index * STEP;
                    if (row >= row_count) break;
                    float4 outputs = outputs_of(row);
                    float4 total = totals[index];
                    *target(row) = make_float4(
                        fmaf(outputs.x, args.scale, total.x), fmaf(outputs.y, args.scale, total.y),
                        fmaf(outputs.z, args.scale, total.z), fmaf(outputs.w, args.scale, total.w));
                }
            }
        } else if (args.epilogue == GATE && activation.kind == LOGISTIC) {
#pragma unroll(BUNCH > 1 ? 2 : 1)
            for (u32 row = first_row; row < row_count; row += STEP) {
                store_gated(row, [&](float gate) { return logistic(activation, gate); });
            }
        } else if (args.epilogue == GATE) {
#pragma unroll 1
            for (u32 row = first_row; row < row_count; row += STEP) {
                store_gated(row, [&](float gate) { return gelu(gate); });
            }
        } else if (args.epilogue == ACTIVATE) {
#pragma unroll 1
            for (u32 row = first_row; row < row_count; row += STEP) {
                float4 outputs = outputs_of(row);
                auto activated = [&](float x) {
                    return activate(activation, x) * rows[row].inverse_output_scale;
                };
                *(uint2 *)((f16 *)args.output + start_of(row) + column) =
                    make_uint2(to_f16x2(activated(outputs.x), activated(outputs.y)),
                               to_f16x2(activated(outputs.z), activated(outputs.w)));
            }
        } else {
            float steepness = args.scale * 2.0f * fast_reciprocal(args.cap);
            auto capped = [&](float x) { return soft_cap(x, args.cap, steepness); };
#pragma unroll 1
            for (u32 row = first_row; row < row_count; row += STEP) {
                float4 outputs = outputs_of(row);
                *(float4 *)((float *)args.output + start_of(row) + column) = make_float4(
                    capped(outputs.x), capped(outputs.y), capped(outputs.z), capped(outputs.w));
            }
        }
    }
};

// src/kernels/matmul.rs has the outputs, the rows, the threads and the shared memory of each tile.
#define MATMUL(OUTPUTS, ROWS, STRIPS, COLUMNS, UNITS, COPIERS, THREADS, KIB)                       \
    KERNEL(THREADS) matmul_##OUTPUTS##x##ROWS(const __grid_constant__ MatmulArgs args) {           \
        Tile<OUTPUTS, ROWS, STRIPS, COLUMNS, UNITS, COPIERS, THREADS, KIB>::run(args);             \
    }

MATMUL(32, 32, 1, 2, 2, 128, 256, 64)
MATMUL(128, 64, 2, 8, 1, 128, 128, 96)
#ifdef IS_QUANTIZED
// One warp decodes a block's weights, so a multiprocessor should have room for many such blocks.
MATMUL(16, 8, 1, 1, 4, 128, 160, 32)
#else
MATMUL(16, 8, 1, 1, 4, 128, 160, 60)
MATMUL(32, 64, 2, 2, 2, 128, 256, 96)
MATMUL(128, 128, 4, 8, 1, 128, 128, 96)
MATMUL(256, 128, 4, 8, 1, 256, 256, 144)
#endif

struct LookUpArgs {
    const u8 *weights;
    const float2 *affine;
    // The output of the matrix that each row takes. They are `id_stride` apart.
    const u32 *ids;
    Rows output;
    u32 id_stride;
    u32 inputs;
    float scale;
    u32 adds;
};

// Sets each row to the weights of one output times `scale`, or `adds` that. A block has one row.
KERNEL(128) look_up(const LookUpArgs args) {
    u32 id = args.ids[blockIdx.x * args.id_stride];
    u32 units = (args.inputs + UNIT_INPUTS - 1) / UNIT_INPUTS;
    const u8 *strip = args.weights + (u64)(id / STRIP_OUTPUTS) * units * Weights::UNIT_BYTES;
    float scale = args.affine[id].x * args.scale;
    float *row = args.output.row(blockIdx.x);
    // A thread takes four inputs, which are those of one lane in one `mma`.
#pragma unroll 1
    for (u32 first = threadIdx.x * 4; first < args.inputs; first += blockDim.x * 4) {
        const u8 *unit = strip + first / UNIT_INPUTS * Weights::UNIT_BYTES;
        u32 lane = id % 8 * 4 + first / 8 % 4;
        uint4 operand = Weights::operand(unit, lane, first / 32 % 2 * 2 + first / 4 % 2);
        bool is_upper = id % STRIP_OUTPUTS >= 8;
        f16x2 pairs[2] = {is_upper ? operand.y : operand.x, is_upper ? operand.w : operand.z};
#pragma unroll
        for (u32 index = 0; index < 4; index++) {
            if (first + index >= args.inputs) break;
            float value = to_float(pairs[index / 2] >> index % 2 * 16) * scale;
            row[first + index] = args.adds ? row[first + index] + value : value;
        }
    }
}
