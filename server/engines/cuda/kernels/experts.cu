// Chooses each row's experts, groups the choices for the products, and adds up their outputs.
//
// A *choice* is one expert of one row. Choices are counted row by row, and a row's are in the order
// of their experts' numbers.

#include "step.cuh"

constexpr u32 MAX_EXPERTS = 1024;

struct Choice {
    u32 expert;
    float weight;
};

struct RouteArgs {
    Rows logits;
    // These two may be null.
    const float *selection_bias;
    const float *expert_scales;
    Choice *choices;
    u32 experts;
    u32 top_k;
    u32 uses_softmax;
    // The number of groups, which is 1 if there are none, and the number of them that are kept.
    u32 groups;
    u32 kept_groups;
    u32 normalizes;
    float scale;
    u32 padding;
};

// Returns how many merits are better than number `index`. Of two equal ones, the earlier is better.
DEVICE u32 rank_of(const float *merits, u32 count, u32 index) {
    float own = merits[index];
    u32 rank = 0;
#pragma unroll 4
    for (u32 other = 0; other < count; other++) {
        rank += merits[other] > own || (merits[other] == own && other < index);
    }
    return rank;
}

// Without a NaN among the merits, each rank is taken once, and so each choice is written.
DEVICE float without_nan(float merit) {
    return fmaxf(merit, minus_infinity());
}

// A block has row blockIdx.x.
KERNEL(256) route(const RouteArgs args) {
    __shared__ float scores[MAX_EXPERTS];
    __shared__ float merits[MAX_EXPERTS];
    __shared__ float group_merits[MAX_EXPERTS];
    __shared__ u32 best[MAX_EXPERTS];
    const float *logits = args.logits.row(blockIdx.x);

    // Each warp works out the whole softmax for itself.
    float highest = minus_infinity();
    float total = 0.0f;
    if (args.uses_softmax) {
        u32 lane = threadIdx.x % 32;
        for (u32 expert = lane; expert < args.experts; expert += 32)
            highest = fmaxf(highest, logits[expert]);
        highest = max_of_lanes(highest);
        for (u32 expert = lane; expert < args.experts; expert += 32) {
            total += fast_exp2((logits[expert] - highest) * LOG2_E);
        }
        total = sum_of_lanes(total);
    }
    FOR_EACH(expert, args.experts) {
        float logit = logits[expert];
        float score =
            args.uses_softmax ? fast_exp2((logit - highest) * LOG2_E) / total : sigmoid(logit);
        scores[expert] = score;
        merits[expert] =
            without_nan(score + (args.selection_bias ? args.selection_bias[expert] : 0.0f));
    }
    __syncthreads();

    if (args.kept_groups < args.groups) {
        u32 size = args.experts / args.groups;
        FOR_EACH(group, args.groups) {
            float first = minus_infinity();
            float second = minus_infinity();
            for (u32 expert = group * size; expert < (group + 1) * size; expert++) {
                second = fmaxf(second, fminf(first, merits[expert]));
                first = fmaxf(first, merits[expert]);
            }
            group_merits[group] = without_nan(size > 1 ? first + second : first);
        }
        __syncthreads();
        FOR_EACH(expert, args.experts) {
            if (rank_of(group_merits, args.groups, expert / size) >= args.kept_groups)
                merits[expert] = minus_infinity();
        }
        __syncthreads();
    }
    FOR_EACH(expert, args.experts) {
        u32 rank = rank_of(merits, args.experts, expert);
        if (rank < args.top_k) best[rank] = expert;
    }
    __syncthreads();

    FOR_EACH(rank, args.top_k) {
        u32 expert = best[rank];
        u32 place = 0;
        float sum = 0.0f;
        for (u32 other = 0; other < args.top_k; other++) {
            place += best[other] < expert;
            sum += scores[best[other]];
        }
        float weight = scores[expert] / (args.normalizes ? sum + 1e-20f : 1.0f) * args.scale;
        if (args.expert_scales) weight *= args.expert_scales[expert];
        args.choices[blockIdx.x * args.top_k + place] = {expert, weight};
    }
}

struct SortChoicesArgs {
    const Choice *choices;
    u32 *sorted_choices;
    ExpertTile *tiles;
    u32 choice_count;
    u32 experts;
    // The most choices in a tile.
    u32 tile_rows;
    // The number of tiles that the products will look at. Those that are not needed stay empty.
    u32 tile_count;
};

// Sorts the choices by expert, and cuts each expert's into tiles. There is one block.
//
// The order within an expert differs from run to run. No result depends on it, since a product
// computes each row alone and writes it under the number of its choice.
KERNEL(256) sort_choices(const SortChoicesArgs args) {
    __shared__ u32 counts[MAX_EXPERTS];
    __shared__ u32 next_places[MAX_EXPERTS];
    __shared__ u32 used_places;
    __shared__ u32 used_tiles;
    if (threadIdx.x == 0) used_places = used_tiles = 0;
    FOR_EACH(expert, args.experts) counts[expert] = 0;
    __syncthreads();
    FOR_EACH(choice, args.choice_count) atomicAdd(&counts[args.choices[choice].expert], 1);
    __syncthreads();
    FOR_EACH(expert, args.experts) {
        u32 count = counts[expert];
        if (count == 0) continue;
        u32 first = atomicAdd(&used_places, count);
        u32 tile = atomicAdd(&used_tiles, (count + args.tile_rows - 1) / args.tile_rows);
        next_places[expert] = first;
        for (u32 done = 0; done < count; done += args.tile_rows) {
            args.tiles[tile++] = {expert, first + done, min(args.tile_rows, count - done)};
        }
    }
    __syncthreads();
    FOR_EACH(tile, args.tile_count) {
        if (tile >= used_tiles) args.tiles[tile] = {0, 0, 0};
    }
    FOR_EACH(choice, args.choice_count) {
        args.sorted_choices[atomicAdd(&next_places[args.choices[choice].expert], 1)] = choice;
    }
}

struct CombineExpertsArgs {
    // It gets the result, and may hold the output of a shared expert.
    Rows branch;
    // It has a row for each choice.
    Rows outputs;
    const Choice *choices;
    Norm norm;
    Norm shared_norm;
    // If it has values, the sigmoid of a row's first multiplies the shared expert's output.
    Rows shared_gates;
    u32 has_shared;
    u32 top_k;
    u32 size;
    u32 padding;
};

// A block has row blockIdx.x.
KERNEL(1024) combine_experts(const CombineExpertsArgs args) {
    float *branch = args.branch.row(blockIdx.x);
    auto weighted_sum = [&](u32 column) {
        float sum = 0.0f;
        for (u32 choice = blockIdx.x * args.top_k; choice < (blockIdx.x + 1) * args.top_k;
             choice++) {
            sum = fmaf(args.outputs.row(choice)[column], args.choices[choice].weight, sum);
        }
        return sum;
    };
    float2 squares = make_float2(0.0f, 0.0f);
    if (args.norm.weight || args.shared_norm.weight) {
        FOR_EACH(column, args.size) {
            float sum = weighted_sum(column);
            squares.x = fmaf(sum, sum, squares.x);
            if (args.has_shared) squares.y = fmaf(branch[column], branch[column], squares.y);
        }
        squares = sums_of_block(squares.x, squares.y);
    }
    float factor = args.norm.factor(squares.x);
    float shared_factor = args.shared_norm.factor(squares.y);
    if (args.shared_gates.values) shared_factor *= sigmoid(args.shared_gates.row(blockIdx.x)[0]);
    FOR_EACH(column, args.size) {
        float result = weighted_sum(column) * factor * args.norm.weight_at(column);
        if (args.has_shared)
            result =
                fmaf(branch[column] * args.shared_norm.weight_at(column), shared_factor, result);
        branch[column] = result;
    }
}
