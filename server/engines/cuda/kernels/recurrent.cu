// The kernels that advance a sequence's recurrent state. A state takes one token after another, in
// a prompt too, and a draft token leaves it as it was.

#include "step.cuh"

constexpr u32 CONV_PIECE_CHANNELS = 512;
constexpr u32 MAX_KEY_DIM = 128;

// The rows that one sequence has in a step. Its lists of pages are places in the step's tables.
struct Chunk {
    u32 first_row;
    u32 rows;
    // The number of rows before the first draft token. It is not 0.
    u32 confirmed_rows;
    u32 first_slot;
    u32 live_pages;
    // The pages of the checkpoint at which the sequence resumes, or NONE.
    u32 resumed_pages;
    // Each checkpoint to write has two entries: its number of tokens, and the place of its pages.
    u32 checkpoints;
    u32 checkpoint_count;
};

// Where a piece of a state lies in its block.
struct Place {
    u32 page;
    u32 offset;
};

struct StatePiece {
    Place live;
    Place checkpoint;
};

struct States {
    u8 *memory;
    u64 page_bytes;
    const u32 *tables;
    const Chunk *chunks;
    const StatePiece *pieces;

    DEVICE u8 *find(u32 pages, Place place) const {
        return memory + tables[pages + place.page] * page_bytes + place.offset;
    }
};

struct ConvolveArgs {
    States states;
    Rows input;
    // With gates, the result is output_gate * conv(input_gate * input). Otherwise it is
    // silu(conv(input)).
    Rows input_gates;
    Rows output_gates;
    Rows output;
    // Each channel has its taps, from the oldest on, and then its bias.
    const float *weights;
    u32 channels;
    u32 taps;
};

// A block has 32 channels of chunk blockIdx.y, and its warps share the rows. A channel's state is
// its last taps - 1 inputs.
KERNEL(256) convolve(const ConvolveArgs args) {
    const States &states = args.states;
    Chunk chunk = states.chunks[blockIdx.y];
    u32 own_channel = blockIdx.x * 32 + threadIdx.x % 32;
    bool has_channel = own_channel < args.channels;
    u32 channel = has_channel ? own_channel : 0;
    int kept = args.taps - 1;
    StatePiece piece = states.pieces[channel / CONV_PIECE_CHANNELS];
    auto history_in = [&](u32 pages, Place place) {
        return (float *)states.find(pages, place) + channel % CONV_PIECE_CHANNELS * kept;
    };
    float *live = history_in(chunk.live_pages, piece.live);
    const float *history =
        chunk.resumed_pages == NONE ? live : history_in(chunk.resumed_pages, piece.checkpoint);
    // A negative row lies before the chunk.
    auto input_at = [&](int row) {
        if (row < 0) return chunk.first_slot == 0 ? 0.0f : history[kept + row];
        float value = args.input.row(chunk.first_row + row)[channel];
        return args.input_gates.values
                   ? value * args.input_gates.row(chunk.first_row + row)[channel]
                   : value;
    };

    const float *weights = args.weights + channel * (args.taps + 1);
    for (int row = threadIdx.x / 32; has_channel && row < (int)chunk.rows; row += blockDim.x / 32) {
        float sum = weights[args.taps];
        for (int tap = kept; tap >= 0; tap--)
            sum = fmaf(input_at(row - kept + tap), weights[tap], sum);
        u32 index = chunk.first_row + row;
        args.output.row(index)[channel] =
            sum * (args.output_gates.values ? args.output_gates.row(index)[channel] : sigmoid(sum));
    }
    // Other warps may still be reading the state.
    __syncthreads();
    if (!has_channel || threadIdx.x >= 32) return;
    // An input only moves to an earlier place, so the target may be the history that is read.
    auto save = [&](float *target, int rows) {
        for (int place = 0; place < kept; place++) target[place] = input_at(rows - kept + place);
    };
    for (u32 index = 0; index < chunk.checkpoint_count; index++) {
        const u32 *checkpoint = states.tables + chunk.checkpoints + 2 * index;
        save(history_in(checkpoint[1], piece.checkpoint), checkpoint[0] - chunk.first_slot);
    }
    save(live, chunk.confirmed_rows);
}

struct DeltaRuleArgs {
    States states;
    Rows queries;
    Rows keys;
    Rows values;
    Rows a;
    Rows b;
    Rows output;
    const float *decay_rates;
    const float *dt_biases;
    u32 key_heads;
    u32 value_heads;
    u32 key_dim;
    u32 value_dim;
    // Whether the key heads take turns among the value heads.
    u32 is_tiled;
    u32 padding;
};

// One *column* of a head's state, which is all that one dimension of its values depends on. Eight
// neighbouring lanes share it.
//
// A live state has one column after another. A checkpoint has a scale for each column, and then
// each element as a 16-bit multiple of its scale.
struct DeltaColumn {
    static constexpr u32 LANES = 8;
    static constexpr u32 ELEMENTS = MAX_KEY_DIM / LANES;

    const DeltaRuleArgs &args;
    u32 column;
    // It is 0 in lanes that have no column, so that they touch no state.
    u32 size;
    float elements[ELEMENTS];

    template <typename Visit> DEVICE void for_each(Visit visit) {
#pragma unroll
        for (u32 index = 0; index < ELEMENTS; index++) {
            u32 dim = index * LANES + threadIdx.x % LANES;
            if (dim < size) visit(column * args.key_dim + dim, elements[index]);
        }
    }

    DEVICE short *levels_in(u8 *checkpoint) const {
        return (short *)(checkpoint + args.value_dim * sizeof(float));
    }

    DEVICE void restore(u8 *checkpoint) {
        float scale = ((float *)checkpoint)[column];
        for_each(
            [&](u32 place, float &element) { element = levels_in(checkpoint)[place] * scale; });
    }

    // Rounds the column to what a checkpoint can hold, and writes that if there is a checkpoint.
    DEVICE void round(u8 *checkpoint) {
        float largest = 1e-30f;
        float zero_or_nan = 0.0f;
        for_each([&](u32, float &element) {
            largest = fmaxf(largest, fabsf(element));
            zero_or_nan += element - element;
        });
        float scale = max_of_lanes<LANES>(largest) / 32767.0f + sum_of_lanes<LANES>(zero_or_nan);
        float inverse = 1.0f / scale;
        if (checkpoint && size && threadIdx.x % LANES == 0) ((float *)checkpoint)[column] = scale;
        for_each([&](u32 place, float &element) {
            short level = __float2int_rn(element * inverse);
            if (checkpoint) levels_in(checkpoint)[place] = level;
            element = level * scale;
        });
    }

    // What a lane needs of one token.
    struct Token {
        float queries[ELEMENTS];
        float keys[ELEMENTS];
        float value;
        float a;
        float b;
    };

    DEVICE Token load(u32 row, u32 head, u32 key_head) const {
        Token token;
        u32 first = key_head * args.key_dim + threadIdx.x % LANES;
#pragma unroll
        for (u32 index = 0; index < ELEMENTS; index++) {
            bool exists = index * LANES + threadIdx.x % LANES < size;
            token.queries[index] =
                exists ? __ldg(args.queries.row(row) + first + index * LANES) : 0.0f;
            token.keys[index] = exists ? __ldg(args.keys.row(row) + first + index * LANES) : 0.0f;
        }
        token.value = __ldg(args.values.row(row) + head * args.value_dim + column);
        token.a = __ldg(args.a.row(row) + head);
        token.b = __ldg(args.b.row(row) + head);
        return token;
    }

    // Advances the column by one token, and returns its output.
    DEVICE float advance(const Token &token, float decay_rate, float dt_bias) {
        constexpr float LENGTH_EPSILON = 1e-6f;
        float rate = token.a + dt_bias;
        float softplus = (rate + fabsf(rate)) * 0.5f + log1pf(fast_exp2(fabsf(rate) * -LOG2_E));
        float decay = expf(decay_rate * softplus);
        float query_squares = 0.0f;
        float key_squares = 0.0f;
        float query_dot_key = 0.0f;
        float for_query = 0.0f;
        float for_key = 0.0f;
#pragma unroll
        for (u32 index = 0; index < ELEMENTS; index++) {
            float q = token.queries[index];
            float k = token.keys[index];
            query_squares = fmaf(q, q, query_squares);
            key_squares = fmaf(k, k, key_squares);
            query_dot_key = fmaf(q, k, query_dot_key);
            for_query = fmaf(q, elements[index], for_query);
            for_key = fmaf(k, elements[index], for_key);
        }
        // The query and the key count as having unit length.
        float query_scale =
            rsqrtf((sum_of_lanes<LANES>(query_squares) + LENGTH_EPSILON) * args.key_dim);
        float key_scale = rsqrtf(sum_of_lanes<LANES>(key_squares) + LENGTH_EPSILON);
        float error = token.value - decay * sum_of_lanes<LANES>(for_key) * key_scale;
        float delta = error * sigmoid(token.b) * key_scale;
#pragma unroll
        for (u32 index = 0; index < ELEMENTS; index++) {
            elements[index] = fmaf(delta, token.keys[index], decay * elements[index]);
        }
        return fmaf(delta, sum_of_lanes<LANES>(query_dot_key),
                    decay * sum_of_lanes<LANES>(for_query)) *
               query_scale;
    }
};

// A block has 16 columns of value head blockIdx.y in chunk blockIdx.z.
KERNEL(128) delta_rule(const __grid_constant__ DeltaRuleArgs args) {
    const States &states = args.states;
    Chunk chunk = states.chunks[blockIdx.z];
    u32 head = blockIdx.y;
    u32 key_head =
        args.is_tiled ? head % args.key_heads : head / (args.value_heads / args.key_heads);
    u32 own_column = (blockIdx.x * blockDim.x + threadIdx.x) / DeltaColumn::LANES;
    bool has_column = own_column < args.value_dim;
    DeltaColumn state = {args, has_column ? own_column : 0, has_column ? args.key_dim : 0};
    StatePiece piece = states.pieces[head];
    float *live = (float *)states.find(chunk.live_pages, piece.live);
    if (chunk.resumed_pages != NONE) {
        state.restore(states.find(chunk.resumed_pages, piece.checkpoint));
    } else if (chunk.first_slot > 0) {
        state.for_each([&](u32 place, float &element) { element = live[place]; });
    }

    float decay_rate = args.decay_rates[head];
    float dt_bias = args.dt_biases[head];
    DeltaColumn::Token next = state.load(chunk.first_row, head, key_head);
#pragma unroll 1
    for (u32 index = 0; index < chunk.rows; index++) {
        u32 row = chunk.first_row + index;
        u32 dim = head * args.value_dim + state.column;
        // The next token is on its way while this one is computed.
        DeltaColumn::Token token = next;
        if (index + 1 < chunk.rows) next = state.load(row + 1, head, key_head);
        float output = state.advance(token, decay_rate, dt_bias);
        if (has_column && threadIdx.x % DeltaColumn::LANES == 0) args.output.row(row)[dim] = output;

        u32 tokens = chunk.first_slot + index + 1;
        if (tokens % PAGE_TOKENS == 0) {
            u8 *target = nullptr;
            for (u32 number = 0; number < chunk.checkpoint_count; number++) {
                const u32 *checkpoint = states.tables + chunk.checkpoints + 2 * number;
                if (checkpoint[0] == tokens) target = states.find(checkpoint[1], piece.checkpoint);
            }
            state.round(target);
        }
        if (index + 1 == chunk.confirmed_rows) {
            state.for_each([&](u32 place, float &element) { live[place] = element; });
        }
    }
}

struct GateHeadsArgs {
    Rows heads;
    Rows gates;
    Norm norm;
};

// Normalises head blockIdx.y of row blockIdx.x, and multiplies it by the SiLU of its gates.
KERNEL(32) gate_heads(const GateHeadsArgs args) {
    const Norm &norm = args.norm;
    float *head = args.heads.row(blockIdx.x) + blockIdx.y * norm.size;
    const float *gates = args.gates.row(blockIdx.x) + blockIdx.y * norm.size;
    float squares = 0.0f;
    for (u32 dim = threadIdx.x; dim < norm.size; dim += 32)
        squares = fmaf(head[dim], head[dim], squares);
    float factor = norm.factor(sum_of_lanes(squares));
    for (u32 dim = threadIdx.x; dim < norm.size; dim += 32) {
        head[dim] = head[dim] * factor * norm.weight_at(dim) * (gates[dim] * sigmoid(gates[dim]));
    }
}
