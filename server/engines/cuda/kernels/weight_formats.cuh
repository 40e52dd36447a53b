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

// The ways in which a unit stores its scales and offsets. They are in *tables* of 8 words, and a
// lane reads word g of a table. The low half of a word is for output g, and the high half for g
// + 8.

struct Scaling {
    f16x2 scales;
    f16x2 offsets;
};

// Each *block* of 32 inputs has a table of scales. Any tables of offsets follow both of those.
template <bool WITH_OFFSETS> struct BlockScales {
    static constexpr bool HAS_OFFSETS = WITH_OFFSETS;
    static constexpr u32 TABLES = HAS_OFFSETS ? 4 : 2;

    static DEVICE Scaling read(const u32 *words, u32, u32 block) {
        return {words[block * 8], HAS_OFFSETS ? words[(2 + block) * 8] : 0};
    }
};

// Each block has a table with a byte for each 16 inputs. The unit's one table of scales follows,
// and then any of offsets. The byte less 128 is a factor on the scale. With offsets, its low nibble
// is that factor instead, and its high nibble is a factor on the offset.
template <bool WITH_OFFSETS> struct FactorScales {
    static constexpr bool HAS_OFFSETS = WITH_OFFSETS;
    static constexpr u32 TABLES = HAS_OFFSETS ? 4 : 3;

    static DEVICE Scaling read(const u32 *words, u32 lane, u32 block) {
        u32 bytes = words[block * 8] >> lane % 4 / 2 * 8;
        if constexpr (HAS_OFFSETS) {
            return {times<0>(words[16], bytes, 0x000f000f),
                    times<0>(words[24], bytes >> 4, 0x000f000f)};
        } else {
            return {times<128>(words[16], bytes, 0x00ff00ff), 0};
        }
    }

    template <u32 ZERO_POINT> static DEVICE f16x2 times(f16x2 values, u32 factors, u32 mask) {
        typedef Integers<ZERO_POINT> Codes;
        return multiply_f16x2(values, Codes::levels(mask_and_join(factors, mask, Codes::BASE)));
    }
};

// A weight is scale * level + offset.
//
// A unit has BITS words for each lane, with word w of all lanes together, and then the tables of
// its scales. The words are a plane of each code's low bits, and then a plane of the one or two
// bits that are left. In a word, the first weights of some pairs fill the low half, and their
// second weights the high half.
template <u32 BITS, typename Codes, typename Scales> struct QuantizedWeights {
    static constexpr u32 LOW_BITS = BITS == 8 ? 8 : BITS >= 4 ? 4 : 2;
    static constexpr u32 UNIT_BYTES = 4 * (BITS * 32 + Scales::TABLES * 8);

    static DEVICE uint4 operand(const u8 *unit, u32 lane, u32 step) {
        const u32 *words = (const u32 *)unit;
        Scaling scaling = Scales::read(words + lane / 4 + BITS * 32, lane, step / 2);
        f16x2 pairs[4];
#pragma unroll
        for (u32 index = 0; index < 4; index++) {
            u32 pair = step * 4 + index;
            u32 codes = join<LOW_BITS, 0>(Codes::BASE, words + lane, pair);
            if constexpr (BITS > LOW_BITS) {
                codes = join<BITS - LOW_BITS, LOW_BITS>(codes, words + lane + LOW_BITS * 32, pair);
            }
            f16x2 scale = both_halves(scaling.scales, index % 2);
            if constexpr (Scales::HAS_OFFSETS) {
                f16x2 offset = both_halves(scaling.offsets, index % 2);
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
typedef QuantizedWeights<8, Integers<128>, BlockScales<false>> int8;
typedef QuantizedWeights<6, Integers<32>, FactorScales<false>> int6;
typedef QuantizedWeights<5, Integers<0>, BlockScales<true>> uint5;
typedef QuantizedWeights<4, Integers<8>, BlockScales<false>> int4;
typedef QuantizedWeights<4, Integers<0>, BlockScales<true>> uint4;
typedef QuantizedWeights<3, Integers<4>, FactorScales<false>> int3;
typedef QuantizedWeights<2, Integers<0>, FactorScales<true>> uint2;
typedef QuantizedWeights<8, SmallFloats<8, 3, 7>, BlockScales<false>> fp8;
typedef QuantizedWeights<4, SmallFloats<4, 1, 1>, BlockScales<false>> fp4;
} // namespace formats
