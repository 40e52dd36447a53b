// How a lane reads packed weights as the A operand of `mma`. src/weights/format.rs writes them.
//
// A *strip* is 16 outputs of a matrix, and a *unit* is 64 inputs of a strip. A lane holds 16
// *pairs* of a unit, which are the registers of four `mma`s in order. Pair p of lane 4g + t has
//
//   output  g + 8 * (p % 2)
//   inputs  32 * (p / 8) + 8 * t + 2 * (p / 2 % 4), and the one after it.
//
// `mma` numbers those inputs in another order, which a sum does not mind. In this order, a lane's
// share of the other operand is 8 neighbouring values, and takes one load for two `mma`s.
#pragma once

#include "instructions.cuh"

constexpr u32 STRIP_OUTPUTS = 16;
constexpr u32 UNIT_INPUTS = 64;

// A unit has the operand of each `mma` in turn, for one lane after another.
struct F16Weights {
    static constexpr u32 UNIT_BYTES = 2048;

    static DEVICE uint4 operand(const u8 *unit, u32 lane, u32 step) {
        return ((const uint4 *)unit + lane)[step * 32];
    }
};

// The ways in which BITS bits stand for a level. Each turns a pair's codes, which have been joined
// with its BASE, into F16 exactly.

template <u32 ZERO_POINT> struct Integers {
    // In F16, 0x6400 + n is 1024 + n.
    static constexpr u32 BASE = 0x64006400;

    static DEVICE f16x2 levels(u32 codes) {
        return subtract_f16x2(codes, BASE + ZERO_POINT * 0x10001);
    }
};

// A float of a few bits becomes F16 when its exponent ends where F16's does. That covers subnormal
// numbers too. The product then makes up for the difference between the exponents' biases.
template <u32 BITS, u32 FRACTION_BITS, u32 BIAS> struct SmallFloats {
    static constexpr u32 BASE = 0;

    static DEVICE f16x2 levels(u32 codes) {
        constexpr u32 SIGNS = 0x10001 << BITS - 1;
        f16x2 small = (codes & SIGNS) << 16 - BITS | (codes & ~SIGNS) << 10 - FRACTION_BITS;
        return multiply_f16x2(small, (30 - BIAS << 10) * 0x10001);
    }
};

// A weight is scale * level + offset, where GROUP neighbouring inputs have one scale and offset.
//
// A unit has BITS words for each lane, with word w of all lanes together. The words are a plane of
// each code's low bits, and then a plane of the one or two bits that are left. In a word, the first
// weights of some pairs fill the low half, and their second weights the high half. After the words
// come the scales and then any offsets, by group and then by g, with outputs g and g + 8 in a word.
template <u32 BITS, u32 GROUP, bool HAS_OFFSETS, typename Codes> struct QuantizedWeights {
    static constexpr u32 LOW_BITS = BITS == 8 ? 8 : BITS >= 4 ? 4 : 2;
    static constexpr u32 SCALE_WORDS = UNIT_INPUTS / GROUP * 8;
    static constexpr u32 UNIT_BYTES = 4 * (BITS * 32 + SCALE_WORDS * (1 + HAS_OFFSETS));

    static DEVICE uint4 operand(const u8 *unit, u32 lane, u32 step) {
        const u32 *words = (const u32 *)unit;
        const u32 *scales = words + (lane % 4 * 8 / GROUP * 8 + lane / 4) +
                            (BITS * 32 + step / 2 * SCALE_WORDS / 2);
        f16x2 pairs[4];
#pragma unroll
        for (u32 index = 0; index < 4; index++) {
            u32 pair = step * 4 + index;
            u32 codes = join<LOW_BITS, 0>(Codes::BASE, words + lane, pair);
            if constexpr (BITS > LOW_BITS) {
                codes = join<BITS - LOW_BITS, LOW_BITS>(codes, words + lane + LOW_BITS * 32, pair);
            }
            f16x2 scale = both_halves(scales[0], index % 2);
            if constexpr (HAS_OFFSETS) {
                f16x2 offset = both_halves(scales[SCALE_WORDS], index % 2);
                pairs[index] = fma_f16x2(Codes::levels(codes), scale, offset);
            } else {
                pairs[index] = multiply_f16x2(Codes::levels(codes), scale);
            }
        }
        return make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    }

    // Adds a pair's WIDTH bits of one plane to its codes, above their first BELOW bits.
    template <u32 WIDTH, int BELOW> static DEVICE u32 join(u32 codes, const u32 *plane, u32 pair) {
        u32 word = plane[pair * WIDTH / 16 * 32];
        int bit = pair * WIDTH % 16;
        u32 moved = bit >= BELOW ? word >> bit - BELOW : word << BELOW - bit;
        return mask_and_join(moved, ((1 << WIDTH) - 1) * 0x10001 << BELOW, codes);
    }
};

// The formats, under the names of their modules.
namespace formats {
typedef F16Weights f16;
typedef QuantizedWeights<8, 32, false, Integers<128>> int8;
typedef QuantizedWeights<6, 16, false, Integers<32>> int6;
typedef QuantizedWeights<5, 32, true, Integers<0>> uint5;
typedef QuantizedWeights<4, 32, false, Integers<8>> int4;
typedef QuantizedWeights<4, 32, true, Integers<0>> uint4;
typedef QuantizedWeights<3, 16, false, Integers<4>> int3;
typedef QuantizedWeights<2, 16, true, Integers<0>> uint2;
typedef QuantizedWeights<8, 32, false, SmallFloats<8, 3, 7>> fp8;
typedef QuantizedWeights<4, 32, false, SmallFloats<4, 1, 1>> fp4;
} // namespace formats
