// Attention over KV pages, on tensor cores, for prompts and for generation alike.
//
// Keys are taken in *spans* of 64 and *sections* of 16 spans, both of which are fixed by position.
// Each span gets a softmax of its own. A section's spans are *folded* together from first to last,
// and then so are the sections. A block either does all of that for its queries, or writes a
// *partial* result for each span or for each section, and leaves the rest to `merge_partials`. All
// three ways call the same functions in the same order, so the host may choose any for any batch.

#include "step.cuh"

constexpr u32 SPAN_KEYS = 64;
constexpr u32 SECTION_SPANS = 16;
constexpr u32 THREADS = 128;
// Shared memory has a ring of so many *panels*, each of which has some columns of a span's keys or
// of its values. A panel for the queries follows, and then their totals over the sections so far.
// src/kernels/attention.rs has the size.
constexpr u32 SLOTS = 3;

// The work of one block, for each KV head and for each panel of the values.
//
// A *query* is one of the heads that share a KV head, in one row. Queries are counted through the
// batch, row by row. Those of a task belong to one sequence.
struct AttentionTask {
    u32 first_query;
    // There are at most 64. A task with none only fills up the grid.
    u32 queries;
    // What is added to a row's index to give its slot. It may wrap around.
    u32 slot_offset;
    // The sequence's table entry for the layer's group.
    u32 pages;
    u32 first_span;
    u32 end_span;
    // The index of the task's first partial, or NONE if it has none. The queries take turns.
    u32 partials;
    // The number of spans that are folded into one result: 1, or those of a section.
    u32 unit_spans;
    // In an encoder, the length of the text, all of which every query sees. Otherwise it is 0.
    u32 text_length;
};

// A query that has `count` partials, which are `stride` apart from `first_partial` on.
struct SplitQuery {
    u32 query;
    u32 first_partial;
    u32 stride;
    u32 count;
    // The first partial's span, or NONE if each partial is a section.
    u32 first_span;
};

struct AttentionArgs {
    KvLayer layer;
    const AttentionTask *tasks;
    const SplitQuery *split_queries;
    // Each head of each row has `layer.pitch` values, which are already scaled.
    const f16 *queries;
    // For each KV head, a partial has the highest score and the sum, and then the weighted values.
    float2 *partials;
    f16 *output;
    // These three may be null.
    const float *sinks;
    Rows gates;
    // Each head has a bias for each distance from a query to a key, from -max_distance on.
    const float *distance_biases;
    u32 max_distance;
    u32 kv_heads;
    u32 group_size;
    u32 value_dim;
    u32 window;
    // The cap on the scores, or 0.
    float cap;
    u32 output_stride;
    u32 output_head_stride;
    // So many zeros follow the values of each head from `first_padded_head` on.
    u32 output_padding;
    u32 first_padded_head;

    DEVICE u32 head_of(u32 query, u32 kv_head) const {
        return kv_head * group_size + query % group_size;
    }

    DEVICE float2 *partial(u32 index, u32 kv_head) const {
        return partials + ((u64)index * kv_heads + kv_head) * (1 + (value_dim + 1) / 2);
    }

    DEVICE u32 first_key_for(u32 slot) const {
        return slot >= window ? slot + 1 - window : 0;
    }
};

extern __shared__ __align__(128) uint4 shared_memory[];

// The softmax of some keys. Scores are in units of ln 2, and weights are relative to the highest.
struct Softmax {
    float highest;
    float sum;

    static DEVICE Softmax of_nothing() {
        return {minus_infinity(), 0.0f};
    }

    // A sink is a key that has a score and no value.
    static DEVICE Softmax of_sink(const AttentionArgs &args, u32 head) {
        if (args.sinks) return {args.sinks[head] * LOG2_E, 1.0f};
        return of_nothing();
    }

    // Folds in the next keys. Returns the factors on the values so far and on those of these keys.
    // Keys that the query does not see change no bit, and neither does folding into nothing.
    DEVICE float2 fold(Softmax next) {
        float before = highest;
        highest = fmaxf(before, next.highest);
        float2 factors = make_float2(weight_of(before), weight_of(next.highest));
        sum = fold_value(sum, next.sum, factors);
        return factors;
    }

    DEVICE float weight_of(float score) const {
        return fast_exp2(score - (highest == minus_infinity() ? 0.0f : highest));
    }

    static DEVICE float fold_value(float so_far, float next, float2 factors) {
        return fmaf(next, factors.y, so_far * factors.x);
    }
};

// Writes the finished values of one query.
struct Output {
    f16 *values;
    const float *gates;
    float inverse_sum;
    u32 size;
    u32 trailing_zeros;

    DEVICE Output(const AttentionArgs &args, u32 query, u32 kv_head, Softmax softmax) {
        u32 row = query / args.group_size;
        u32 head = args.head_of(query, kv_head);
        values = args.output + (u64)row * args.output_stride + head * args.output_head_stride;
        gates = args.gates.values ? args.gates.row(row) + head * args.value_dim : nullptr;
        inverse_sum = fast_reciprocal(softmax.sum);
        size = args.value_dim;
        trailing_zeros = head >= args.first_padded_head ? args.output_padding : 0;
    }

    // A weighted mean of F16 values fits in F16, so the output needs no scale.
    DEVICE void write(u32 dim, float value) const {
        value *= inverse_sum;
        if (gates) value *= sigmoid(gates[dim]);
        values[dim] = to_f16(clamp_magnitude(value, F16_MAX));
#pragma unroll 1
        for (u32 place = dim; place < trailing_zeros; place += size) values[size + place] = 0;
    }
};

// A panel has COLUMNS columns. A warp has 16 queries, and a lane has two of them: its *halves*.
template <u32 COLUMNS> struct Attention {
    // Copies are in *pieces* of 16 bytes.
    static constexpr u32 ROW_PIECES = COLUMNS / 8;
    static constexpr u32 PANEL_PIECES = SPAN_KEYS * ROW_PIECES;
    // A query's totals are its values and then its softmax. The padding spreads them over the
    // banks.
    static constexpr u32 TOTALS_STRIDE = COLUMNS + 8;

    const AttentionArgs &args;
    AttentionTask task;
    u32 kv_head;
    u32 value_panel;
    u32 key_panels;
    u32 warp;
    u32 lane;
    // The keys that any of the task's queries sees. Others may not have been written.
    u32 first_key;
    u32 end_key;
    // The next panel to copy, the number of panels that have been copied, and of those taken.
    u32 next_span;
    u32 next_panel;
    u32 copied;
    u32 taken;

    static DEVICE void run(const AttentionArgs &args) {
        u32 value_panels = (args.value_dim + COLUMNS - 1) / COLUMNS;
        u32 head_and_task = blockIdx.x / value_panels;
        Attention block = {args,
                           args.tasks[head_and_task / args.kv_heads],
                           head_and_task % args.kv_heads,
                           blockIdx.x % value_panels,
                           (args.layer.pitch + COLUMNS - 1) / COLUMNS,
                           threadIdx.x / 32,
                           threadIdx.x % 32};
        if (block.task.queries > 0) block.attend();
    }

    DEVICE u32 slot_of(u32 query) const {
        return query / args.group_size + task.slot_offset;
    }

    DEVICE u32 end_key_for(u32 slot) const {
        return task.text_length ? task.text_length : slot + 1;
    }

    // Returns the index in the task of one of the lane's queries. It may be past the last.
    DEVICE u32 index_of(u32 half) const {
        return warp * 16 + half * 8 + lane / 4;
    }

    // A lane with no query of its own repeats the last, and writes nothing.
    DEVICE u32 query_of(u32 half) const {
        return task.first_query + min(index_of(half), task.queries - 1);
    }

    DEVICE void attend() {
        first_key = args.first_key_for(slot_of(task.first_query));
        end_key = end_key_for(slot_of(task.first_query + task.queries - 1));
        next_span = task.first_span;
#pragma unroll 1
        for (u32 slot = 0; slot < SLOTS - 1; slot++) copy_next_panel();

        bool has_queries = warp * 16 < task.queries;
        u32 slots[2] = {slot_of(query_of(0)), slot_of(query_of(1))};
        if (has_queries && task.partials == NONE) clear_totals();
        // These are for the spans since the last result.
        Softmax unit[2] = {Softmax::of_nothing(), Softmax::of_nothing()};
        float values[COLUMNS / 8][4] = {};
#pragma unroll 1
        for (u32 span = task.first_span; span < task.end_span; span++) {
            float scores[SPAN_KEYS / 8][4] = {};
#pragma unroll 1
            for (u32 panel = 0; panel < key_panels; panel++) {
                if (has_queries && (key_panels > 1 || span == task.first_span)) load_queries(panel);
                const uint4 *keys = take_panel();
                if (has_queries) add_scores(keys, scores);
            }
            Softmax softmaxes[2];
            if (has_queries) {
                softmaxes[0] = exponentiate<0>(span, slots[0], scores);
                softmaxes[1] = exponentiate<1>(span, slots[1], scores);
            }
            const uint4 *panel = take_panel();
            if (!has_queries) continue;
            float2 factors[2] = {unit[0].fold(softmaxes[0]), unit[1].fold(softmaxes[1])};
            fold_values(scores, panel, factors, values);
            if (((span + 1) & task.unit_spans - 1) > 0 && span + 1 < task.end_span) continue;
            if (task.partials == NONE) {
                fold_into_totals(unit, values);
            } else {
                write_partials(unit, values);
                task.partials += task.queries;
            }
            // The next fold gives the values a factor of 0.
            unit[0] = unit[1] = Softmax::of_nothing();
        }
        if (has_queries && task.partials == NONE) write_output();
    }

    // Returns where a piece of a key lies in a panel. The pieces are shuffled so that different
    // banks serve both four pieces of two keys, and one piece of eight keys. A further 8 keys or 8
    // pieces are always equally far away, and callers add such constants last, to save registers.
    static DEVICE u32 piece_at(u32 key, u32 piece) {
        return key * ROW_PIECES + (piece ^ (key % 2 * 4 | key % 8 / 2));
    }

    // Starts to copy the next panel. A warp copies the 16 tokens of one page. Keys that no query
    // sees become zeros, since even with no weight a NaN would spoil the sum.
    DEVICE void copy_next_panel() {
        const KvLayer &layer = args.layer;
        if (next_span < task.end_span) {
            uint4 *target = shared_memory + copied % SLOTS * PANEL_PIECES;
            bool is_values = next_panel == key_panels;
            u32 piece = lane % ROW_PIECES;
            u32 column = (is_values ? value_panel : next_panel) * COLUMNS + piece * 8;
            u32 first_slot = next_span * SPAN_KEYS + warp * PAGE_TOKENS;
            bool is_seen = first_slot < end_key && first_slot + PAGE_TOKENS > first_key;
            u8 *head = is_seen ? layer.head(task.pages, first_slot, kv_head) : layer.memory;
            u32 first_vector = is_values ? layer.first_value : 0;
            auto exists = [&](u32 token) {
                return first_slot + token - first_key < end_key - first_key && column < layer.pitch;
            };
            if (layer.is_int8) {
                // All loads are issued before any is waited for.
                constexpr u32 STEP = 32 / ROW_PIECES;
                uint2 bytes[PAGE_TOKENS / STEP] = {};
                float scales[PAGE_TOKENS / STEP] = {};
#pragma unroll
                for (u32 index = 0; index < PAGE_TOKENS / STEP; index++) {
                    u32 token = index * STEP + lane / ROW_PIECES;
                    if (!exists(token)) continue;
                    u32 vector = first_vector + token;
                    bytes[index] = __ldg((const uint2 *)(head + (vector * layer.pitch + column)));
                    scales[index] = __ldg(layer.scales(head) + vector);
                }
#pragma unroll
                for (u32 index = 0; index < PAGE_TOKENS / STEP; index++) {
                    u32 key = warp * PAGE_TOKENS + index * STEP + lane / ROW_PIECES;
                    target[piece_at(key, piece)] = widen(bytes[index], scales[index]);
                }
            } else {
                u32 token = lane / ROW_PIECES;
                const f16 *source =
                    (const f16 *)head + ((first_vector + token) * layer.pitch + column);
#pragma unroll
                for (u32 first = 0; first < PAGE_TOKENS; first += 32 / ROW_PIECES) {
                    uint4 *place = target + piece_at(warp * PAGE_TOKENS + first % 8 + token, piece);
                    copy_async(place + first / 8 * 8 * ROW_PIECES, source, exists(first + token));
                    source += 32 / ROW_PIECES * layer.pitch;
                }
            }
            copied++;
            next_span += is_values;
            next_panel = is_values ? 0 : next_panel + 1;
        }
        commit_copies();
    }

    // Returns eight elements of a key or a value that is stored in 8 bits.
    static DEVICE uint4 widen(uint2 bytes, float scale) {
        auto pair = [&](u32 word) {
            return to_f16x2((signed char)word * scale, (signed char)(word >> 8) * scale);
        };
        return make_uint4(pair(bytes.x), pair(bytes.x >> 16), pair(bytes.y), pair(bytes.y >> 16));
    }

    // Waits for the next panel, and gives the slot of the one before it to a later panel.
    DEVICE const uint4 *take_panel() {
        wait_for_copies<SLOTS - 2>();
        __syncthreads();
        copy_next_panel();
        return shared_memory + taken++ % SLOTS * PANEL_PIECES;
    }

    // Returns where this thread keeps the queries' operand for one `mma` of a panel. Registers are
    // too few.
    static DEVICE uint4 &query_operand(u32 step) {
        return (shared_memory + threadIdx.x)[SLOTS * PANEL_PIECES + step * THREADS];
    }

    // As in a matrix product, a lane takes 8 neighbouring columns of each 32, for two `mma`s.
    DEVICE void load_queries(u32 panel) const {
        u32 first_column = panel * COLUMNS + lane % 4 * 8;
        auto words_of = [&](u32 query) {
            u32 vector = query / args.group_size * args.kv_heads * args.group_size +
                         args.head_of(query, kv_head);
            return (const uint4 *)(args.queries + (u64)vector * args.layer.pitch + first_column);
        };
        const uint4 *uppers = words_of(query_of(0));
        const uint4 *lowers = words_of(query_of(1));
#pragma unroll
        for (u32 part = 0; part < COLUMNS / 32; part++) {
            bool exists = first_column + part * 32 < args.layer.pitch;
            uint4 upper = exists ? __ldg(uppers + part * 4) : make_uint4(0, 0, 0, 0);
            uint4 lower = exists ? __ldg(lowers + part * 4) : make_uint4(0, 0, 0, 0);
            query_operand(2 * part) = make_uint4(upper.x, lower.x, upper.y, lower.y);
            query_operand(2 * part + 1) = make_uint4(upper.z, lower.z, upper.w, lower.w);
        }
    }

    DEVICE void add_scores(const uint4 *keys, float (&scores)[SPAN_KEYS / 8][4]) const {
#pragma unroll
        for (u32 part = 0; part < COLUMNS / 32; part++) {
            uint4 queries[2] = {query_operand(2 * part), query_operand(2 * part + 1)};
            const uint4 *first_key = keys + piece_at(lane / 4, part % 2 * 4 + lane % 4);
#pragma unroll
            for (u32 column = 0; column < SPAN_KEYS / 8; column++) {
                uint4 key = first_key[column * 8 * ROW_PIECES + part / 2 * 8];
                mma(scores[column], queries[0], key.x, key.y);
                mma(scores[column], queries[1], key.z, key.w);
            }
        }
    }

    // Replaces the scores of one of the lane's queries with their weights in the span.
    template <u32 HALF>
    DEVICE Softmax exponentiate(u32 span, u32 slot, float (&scores)[SPAN_KEYS / 8][4]) const {
        auto for_each_score = [&](auto visit) {
#pragma unroll
            for (u32 index = 0; index < SPAN_KEYS / 4; index++) {
                u32 key = span * SPAN_KEYS + lane % 4 * 2 + index / 2 * 8 + index % 2;
                visit(key, scores[index / 2][HALF * 2 + index % 2]);
            }
        };
        if (args.cap != 0.0f) {
            float steepness = 2.0f * fast_reciprocal(args.cap);
            for_each_score(
                [&](u32, float &score) { score = soft_cap(score, args.cap, steepness); });
        }
        if (args.distance_biases) {
            u32 head = args.head_of(query_of(HALF), kv_head);
            const float *biases = args.distance_biases +
                                  (head * (2 * args.max_distance + 1) + args.max_distance - slot);
            for_each_score(
                [&](u32 key, float &score) { score += __ldg(biases + min(key, end_key - 1)); });
        }
        u32 first_seen = args.first_key_for(slot);
        u32 seen = end_key_for(slot) - first_seen;
        if (span * SPAN_KEYS < first_seen || (span + 1) * SPAN_KEYS > first_seen + seen) {
            for_each_score([&](u32 key, float &score) {
                if (key - first_seen >= seen) score = minus_infinity();
            });
        }
        Softmax softmax = Softmax::of_nothing();
        for_each_score([&](u32, float &score) {
            score *= LOG2_E;
            softmax.highest = fmaxf(softmax.highest, score);
        });
        softmax.highest = max_of_lanes<4>(softmax.highest);
        for_each_score([&](u32, float &score) {
            score = softmax.weight_of(score);
            softmax.sum += score;
        });
        softmax.sum = sum_of_lanes<4>(softmax.sum);
        return softmax;
    }

    // Multiplies the weights with a span's values, and folds the products into the totals.
    DEVICE void fold_values(const float (&weights)[SPAN_KEYS / 8][4], const uint4 *panel,
                            const float2 (&factors)[2], float (&totals)[COLUMNS / 8][4]) const {
        uint4 operands[SPAN_KEYS / 16];
#pragma unroll
        for (u32 step = 0; step < SPAN_KEYS / 16; step++) {
            const float (&left)[4] = weights[2 * step];
            const float (&right)[4] = weights[2 * step + 1];
            operands[step] = make_uint4(to_f16x2(left[0], left[1]), to_f16x2(left[2], left[3]),
                                        to_f16x2(right[0], right[1]), to_f16x2(right[2], right[3]));
        }
#pragma unroll
        for (u32 column = 0; column < COLUMNS / 8; column += 2) {
            float sums[2][4] = {};
            const uint4 *first_value = panel + piece_at(lane % 16, column % 8 + lane / 16);
#pragma unroll
            for (u32 step = 0; step < SPAN_KEYS / 16; step++) {
                uint4 values =
                    load_transposed(first_value + (step * 16 * ROW_PIECES + column / 8 * 8));
                mma(sums[0], operands[step], values.x, values.y);
                mma(sums[1], operands[step], values.z, values.w);
            }
#pragma unroll
            for (u32 index = 0; index < 8; index++) {
                float &total = totals[column + index / 4][index % 4];
                total =
                    Softmax::fold_value(total, sums[index / 4][index % 4], factors[index / 2 % 2]);
            }
        }
    }

    DEVICE void write_partials(const Softmax (&softmaxes)[2],
                               const float (&values)[COLUMNS / 8][4]) const {
        u32 first_dim = value_panel * COLUMNS + lane % 4 * 2;
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            if (index_of(half) >= task.queries) break;
            float2 *partial = args.partial(task.partials + index_of(half), kv_head);
            if (first_dim == 0)
                partial[0] = make_float2(softmaxes[half].highest, softmaxes[half].sum);
            partial += 1 + first_dim / 2;
#pragma unroll
            for (u32 column = 0; column < COLUMNS / 8; column++) {
                if ((int)column * 8 < (int)(args.value_dim - first_dim)) {
                    partial[column * 4] =
                        make_float2(values[column][half * 2], values[column][half * 2 + 1]);
                }
            }
        }
    }

    static DEVICE float *totals_of(u32 index) {
        return (float *)(shared_memory + (SLOTS + 1) * PANEL_PIECES) + index * TOTALS_STRIDE;
    }

    // Each of a query's four lanes keeps a copy of its softmax, and so needs no barrier.
    DEVICE Softmax &total_softmax(u32 half) const {
        return ((Softmax *)(totals_of(index_of(half)) + COLUMNS))[lane % 4];
    }

    DEVICE float2 &total_values(u32 half, u32 column) const {
        return ((float2 *)totals_of(index_of(half)) + lane % 4)[column * 4];
    }

    DEVICE void clear_totals() const {
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            total_softmax(half) = Softmax::of_sink(args, args.head_of(query_of(half), kv_head));
#pragma unroll
            for (u32 column = 0; column < COLUMNS / 8; column++)
                total_values(half, column) = make_float2(0.0f, 0.0f);
        }
    }

    DEVICE void fold_into_totals(const Softmax (&section)[2],
                                 const float (&values)[COLUMNS / 8][4]) const {
#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            float2 factors = total_softmax(half).fold(section[half]);
#pragma unroll
            for (u32 column = 0; column < COLUMNS / 8; column++) {
                float2 &total = total_values(half, column);
                total = make_float2(
                    Softmax::fold_value(total.x, values[column][half * 2], factors),
                    Softmax::fold_value(total.y, values[column][half * 2 + 1], factors));
            }
        }
    }

    // The warp's lanes now share each query, so that they write its values together.
    DEVICE void write_output() const {
        __syncwarp();
#pragma unroll 1
        for (u32 index = warp * 16; index < min(warp * 16 + 16, task.queries); index++) {
            const float *row = totals_of(index);
            Output output(args, task.first_query + index, kv_head,
                          *(const Softmax *)(row + COLUMNS));
#pragma unroll
            for (u32 first = 0; first < COLUMNS; first += 32) {
                u32 dim = value_panel * COLUMNS + first + lane;
                if (dim < args.value_dim) output.write(dim, row[first + lane]);
            }
        }
    }
};

KERNEL(THREADS) attend_64(const __grid_constant__ AttentionArgs args) {
    Attention<64>::run(args);
}

KERNEL(THREADS) attend_128(const __grid_constant__ AttentionArgs args) {
    Attention<128>::run(args);
}

// Folds the partials of one query for one KV head. A thread has one dimension.
KERNEL(THREADS) merge_partials(const __grid_constant__ AttentionArgs args) {
    constexpr u32 BUNCH = 8;
    SplitQuery split = args.split_queries[blockIdx.x];
    u32 kv_head = blockIdx.y;
    u32 dim = blockIdx.z * THREADS + threadIdx.x;
    if (split.count == 0 || dim >= args.value_dim) return;
    Softmax total = Softmax::of_sink(args, args.head_of(split.query, kv_head));
    float value = 0.0f;
    Softmax section = Softmax::of_nothing();
    float section_value = 0.0f;
    // Several partials are read together, to overlap their latencies.
#pragma unroll 1
    for (u32 first = 0; first < split.count; first += BUNCH) {
        Softmax softmaxes[BUNCH];
        float values[BUNCH];
#pragma unroll
        for (u32 index = 0; index < BUNCH; index++) {
            u32 number = min(first + index, split.count - 1);
            const float2 *partial =
                args.partial(split.first_partial + number * split.stride, kv_head);
            softmaxes[index] = {partial->x, partial->y};
            values[index] = ((const float *)(partial + 1))[dim];
        }
#pragma unroll
        for (u32 index = 0; index < BUNCH; index++) {
            u32 done = first + index + 1;
            if (done > split.count) break;
            section_value =
                Softmax::fold_value(section_value, values[index], section.fold(softmaxes[index]));
            if (split.first_span == NONE || (split.first_span + done) % SECTION_SPANS == 0 ||
                done == split.count) {
                value = Softmax::fold_value(value, section_value, total.fold(section));
                section = Softmax::of_nothing();
            }
        }
    }
    Output(args, split.query, kv_head, total).write(dim, value);
}
