use super::{check, kernel};
use crate::ptx::{
    Module,
    block::Block,
    decode::{define, lane_by_lane},
    mma::{self, Fragments},
    opcode::{Kind, Opcode, Type},
    registers::{ALL_LANES, Register, Row, each_lane},
    vectorised,
    warp::Warp,
};

#[track_caller]
fn check_cases(cases: &[(&str, u32)]) {
    for &(instructions, expected) in cases {
        check(1, instructions, |_| expected);
    }
}

#[test]
fn integer_instructions_follow_the_isa_at_their_edges() {
    check_cases(&[
        ("shl.b32 %r0, 1, 32;", 0),
        ("shr.s32 %r0, -8, 40;", u32::MAX),
        ("shr.u16 %r0, 0x18000, 15;", 1),
        ("mul.hi.s32 %r0, -1, 2;", u32::MAX),
        ("mul.hi.u32 %r0, -1, 2;", 1),
        ("mul.hi.u64 %rd1, -1, -1; cvt.u32.u64 %r0, %rd1;", u32::MAX - 1),
        ("mul.wide.s16 %r0, 0xFFFF, 2;", -2i32 as u32),
        ("div.s32 %r0, -7, 2;", -3i32 as u32),
        ("rem.s32 %r0, -7, 2;", u32::MAX),
        ("bfe.u32 %r0, 0xABCD1234, 28, 8;", 0xA),
        ("bfe.s32 %r0, 0xABCD1234, 28, 8;", 0xFFFF_FFFA),
        ("bfe.s32 %r0, 0x180, 4, 4;", 0xFFFF_FFF8),
        ("bfi.b32 %r0, 0xFFA, 0x1111, 4, 8;", 0x1FA1),
        ("prmt.b32 %r0, 0x33221180, 0x77665544, 0x7081;", 0x7780_FF11),
        ("lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 0x6A;", 0x6A),
        ("shf.l.wrap.b32 %r0, 0x80000000, 1, 33;", 3),
        ("shf.r.clamp.b32 %r0, 5, 7, 33;", 7),
        ("clz.b32 %r0, 0;", 32),
        ("bfind.u32 %r0, 0x80000000;", 31),
        ("bfind.s32 %r0, -1;", u32::MAX),
        ("setp.lt.u32 %p1, -1, 0; selp.u32 %r0, 1, 2, %p1;", 2),
        ("mov.pred %p1, 1; not.pred %p2, %p1; selp.u32 %r0, 1, 2, %p2;", 2),
        ("cvt.s32.s8 %r0, 0x180;", 0xFFFF_FF80),
        ("cvt.sat.u8.s32 %r0, 300;", 255),
        (
            "{ .reg .b16 low, high; mov.b32 {low, high}, 0x12345678; mov.b32 %r0, {high, low}; }",
            0x5678_1234,
        ),
        ("mov.b64 %rd1, {1, 2}; mov.b64 {_, %r0}, %rd1;", 2),
        ("{ .reg.b32 a; mov.b32 a, 1; { .reg .b32 a; mov.b32 a, 2; } mov.b32 %r0, a; }", 1),
    ]);
}

#[test]
fn floats_are_rounded_once_and_as_the_modifiers_say() {
    check_cases(&[
        // 1 + 2⁻¹⁰⁰ and 1 - 2⁻¹⁰⁰ are 1 in `f64` too.
        ("add.rp.f32 %r0, 0f3F800000, 0f0D800000;", 0x3F80_0001),
        ("add.rz.f32 %r0, 0f3F800000, 0f8D800000;", 0x3F7F_FFFF),
        ("fma.rm.f32 %r0, 0f3F800000, 0fBF800000, 0f8D800000;", 0xBF80_0001),
        ("add.rm.f32 %r0, 0f3F800000, 0fBF800000;", 0x8000_0000),
        ("mul.rz.f32 %r0, 0f7F000000, 0f7F000000;", 0x7F7F_FFFF),
        ("mul.f32 %r0, 0f00800000, 0f3F000000;", 0x0040_0000),
        ("mul.ftz.f32 %r0, 0f00800000, 0f3F000000;", 0),
        ("add.f32 %r0, 0fFFFFFFFF, 0f00000000;", 0x7FFF_FFFF),
        ("max.f32 %r0, 0fFFFFFFFF, 0fBF800000;", 0xBF80_0000),
        ("min.f32 %r0, 0f00000000, 0f80000000;", 0x8000_0000),
        ("copysign.f32 %r0, 0fBF800000, 0f40000000;", 0xC000_0000),
        ("setp.ne.f32 %p1, 0fFFFFFFFF, 0f00000000; selp.u32 %r0, 1, 2, %p1;", 2),
        ("setp.ltu.f32 %p1, 0fFFFFFFFF, 0f00000000; selp.u32 %r0, 1, 2, %p1;", 1),
        ("ex2.approx.ftz.f32 %r0, 0fC3020000;", 0),
        ("cvt.sat.f32.f32 %r0, 0fFFFFFFFF;", 0),
        ("cvt.rni.s32.f32 %r0, 0f40200000;", 2),
        ("cvt.rzi.s32.f32 %r0, 0f7F000000;", 0x7FFF_FFFF),
        ("cvt.rzi.u32.f32 %r0, 0fFFFFFFFF;", 0),
        ("cvt.rmi.f32.f32 %r0, 0fBE800000;", 0xBF80_0000),
        ("cvt.rz.f32.u64 %r0, -1;", 0x5F7F_FFFF),
        // 65520 rounds to infinity, and 3 × 2⁻²⁵ to the even subnormal.
        ("cvt.rn.f16x2.f32 %r0, 0f477FF000, 0f33C00000;", 0x7C00_0002),
        // 683 × 3 = 2049 is halfway between two halves, so the tiny addend decides.
        ("fma.rn.f16x2 %r0, 0x61566156, 0x42004200, 0x00010000;", 0x6801_6800),
    ]);
}

#[test]
fn loads_extend_by_their_type_in_every_space() {
    check_cases(&[
        ("st.shared.u8 [%r2], 0x80; ld.shared.s8 %r0, [%r2];", 0xFFFF_FF80),
        ("ld.global.s16 %rd1, [%rd0+4]; cvt.u32.u64 %r0, %rd1;", 1001),
        ("ld.global.nc.v4.u32 {%r4, %r5, %r6, %r0}, [%rd0+16];", 1007),
        ("ld.const.u32 %r0, [table+4];", 2),
        ("cvta.shared.u64 %rd1, dynamic; st.u32 [%rd1+8], 7; ld.shared.u32 %r0, [%r2+8];", 7),
        ("mov.b64 %rd1, buffer; ld.param.u32 %r0, [%rd1];", super::BUFFER as u32),
    ]);
    let local = ".local .align 4 .b8 stack[8]; cvta.local.u64 %rd1, stack; st.u32 [%rd1+4], %r1; ld.local.u32 %r0, [stack+4];";
    check(40, local, |thread| thread);
}

#[test]
fn the_lanes_of_one_load_may_read_different_regions() {
    let body = "st.shared.u32 [%r2], 9; bar.sync 0; rem.u32 %r4, %r1, 3;
        setp.eq.u32 %p1, %r4, 1; cvta.shared.u64 %rd1, dynamic; selp.b64 %rd1, %rd1, %rd0, %p1;
        setp.eq.u32 %p2, %r4, 2; selp.b64 %rd1, table, %rd1, %p2; ld.u32 %r0, [%rd1];";
    check(32, body, |lane| [1000, 9, 1][lane as usize % 3]);
    // These addresses lie on both sides of a multiple of 2³².
    let body = "mul.wide.u32 %rd1, %r1, 4; add.s64 %rd1, %rd1, %rd0; ld.global.u32 %r0, [%rd1];";
    check(32, body, |lane| 1000 + lane);
}

#[test]
fn an_unknown_instruction_fails_the_load_by_name() {
    for opcode in
        ["wgmma.fence.sync.aligned", "add.cc.u32", "cvt.rn.bf16.f32", "atom.shared.add.f32"]
    {
        let error = Module::load(&kernel(&format!("{opcode} %r0, %r1, %r2;"))).err().unwrap();
        assert!(error.starts_with(&format!("line 2: `{opcode}`")), "{error}");
    }
}

/// Returns random words that are often at an edge of a type.
fn awkward_row(random: &mut fastrand::Rng) -> Row {
    let halves = [0, 1, 0x3C00, 0x3F80, 0x7C00, 0x7F80, 0x7FFF, 0x8000, 0xFF80, 0xFFFF];
    each_lane(|_| match random.u8(..4) {
        0 => random.u32(..70),
        1 => halves[random.usize(..halves.len())] << 16 | halves[random.usize(..halves.len())],
        _ => random.u32(..),
    })
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "only x86 has vectorised instructions")]
fn each_vectorised_instruction_gives_the_bits_of_its_definition() {
    let quoted = include_str!("../vectorised/avx2.rs").split('"').skip(1).step_by(2);
    let mut random = fastrand::Rng::with_seed(1);
    let mut warp = Warp::default();
    warp.registers.reset(12);
    for text in quoted.filter(|text| text.contains('.') && vectorised::multiply().is_some()) {
        let mut counts_tested = 0;
        for count in 1..=4 {
            let of = Opcode::new(text).types[0];
            let bits = match text {
                _ if text.starts_with("setp") => 32,
                _ if text.contains("wide") => 2 * of.bits,
                _ => of.bits,
            };
            let sources: Vec<_> =
                (0..count).map(|index| Register { row: 2 * index, is_wide: true }).collect();
            let [fast_result, defined_result] =
                [8, 10].map(|row| Register { row, is_wide: bits == 64 });
            let Some(fast) = vectorised::decode(text, fast_result, &sources) else { continue };
            if text.starts_with("cvt") && count != 1 + u32::from(of.kind == Kind::HalfPair) {
                continue;
            }
            let definition = define(&mut Opcode::new(text), sources.len()).unwrap();
            let defined = lane_by_lane(definition, defined_result, sources).unwrap();
            for _ in 0..300 {
                for row in 0..8 {
                    let values = if row < 2 * count { awkward_row(&mut random) } else { [0; 32] };
                    warp.registers.set_row(Register { row, is_wide: false }, ALL_LANES, &values);
                }
                fast(&mut warp, &mut Block::default(), ALL_LANES).unwrap();
                defined(&mut warp, &mut Block::default(), ALL_LANES).unwrap();
                let result = |register| {
                    warp.registers
                        .wide(register)
                        .map(|raw| Type { kind: Kind::Unsigned, bits }.integer(raw))
                };
                assert_eq!(result(fast_result), result(defined_result), "{text}");
            }
            counts_tested += 1;
        }
        assert!(counts_tested > 0, "{text}");
    }
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "only x86 has vectorised instructions")]
fn the_vectorised_product_gives_the_bits_of_its_definition() {
    let Some(vectorised) = vectorised::multiply() else { return };
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..50 {
        let rows: [Row; 10] = std::array::from_fn(|_| each_lane(|_| random.u32(..) & !0x0400_0400));
        let [a0, a1, a2, a3, b0, b1, c0, c1, c2, c3] = &rows;
        let fragments = Fragments { a: [a0, a1, a2, a3], b: [b0, b1], c: [c0, c1, c2, c3] };
        assert_eq!(vectorised(&fragments), mma::multiply(&fragments));
    }
}
