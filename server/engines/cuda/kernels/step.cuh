// What the kernels are told about a step, and how they find KV memory.
#pragma once

#include "arithmetic.cuh"

constexpr u32 PAGE_TOKENS = 16;

// One token of a batch.
struct Row {
    u32 token;
    u32 position;
    u32 token_type;
    u32 slot;
    // The row's index before the rows that want no output were dropped.
    u32 origin;
    // Where the step's tables have an entry for each KV group of the row's sequence. An entry says
    // where the pages of the group's block 0 would be listed. It may have wrapped around.
    u32 groups;
    u32 uses_long_rope;
};

// Some rows that have chosen one expert. `first` is an index into the sorted choices.
struct ExpertTile {
    u32 expert;
    u32 first;
    u32 count;
};

// One attention layer's part of KV memory.
//
// In a page, each KV head has the keys of 16 tokens and then their values. In 8 bits, the F32
// scales of the 16 keys and of the 16 values follow. A latent is both a key and a value.
struct KvLayer {
    // The layer's place in page 0.
    u8 *memory;
    const u32 *tables;
    u64 page_bytes;
    u32 group;
    u32 block_pages;
    // The index of the layer's page among those of a block.
    u32 page;
    u32 head_bytes;
    // The number of elements in a stored key or value. It is a multiple of 8, and ends in zeros.
    u32 pitch;
    // The index of the first value among a head's stored vectors: 16, or 0 for latents.
    u32 first_value;
    u32 is_int8;
    u32 padding;

    // Returns a KV head's part of the page that holds `slot`. `pages` is the group's table entry.
    DEVICE u8 *head(u32 pages, u32 slot, u32 kv_head) const {
        u32 id = __ldg(tables + (pages + slot / PAGE_TOKENS * block_pages + page));
        return memory + id * page_bytes + kv_head * head_bytes;
    }

    DEVICE u8 *head_of_row(const Row &row, u32 kv_head) const {
        return head(__ldg(tables + (row.groups + group)), row.slot, kv_head);
    }

    DEVICE float *scales(u8 *head) const {
        return (float *)(head + 2 * PAGE_TOKENS * pitch);
    }
};
