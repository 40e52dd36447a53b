use super::{POISON, check, checked, run, run_with, unchecked};

#[test]
fn shuffles_keep_within_their_segments() {
    check(32, "shfl.sync.bfly.b32 %r0, %r1, 5, 31, -1;", |lane| lane ^ 5);
    check(32, "shfl.sync.idx.b32 %r0, %r1, 10, 0x181F, -1;", |lane| lane / 8 * 8 + 2);
    check(32, "shfl.sync.up.b32 %r0, %r1, 3, 0x1800, -1;", |lane| {
        if lane % 8 < 3 { lane } else { lane - 3 }
    });
    check(
        32,
        "shfl.sync.down.b32 %r4|%p1, %r1, 3, 0x101F, -1; selp.u32 %r0, %r4, 99, %p1;",
        |lane| {
            if lane % 16 < 13 { lane + 3 } else { 99 }
        },
    );
}

#[test]
fn a_shuffle_from_a_lane_that_takes_no_part_gives_poison() {
    check(
        20,
        "shfl.sync.down.b32 %r0, %r1, 1, 31, -1;",
        |lane| if lane < 19 { lane + 1 } else { POISON },
    );
}

#[test]
fn votes_and_reductions_count_the_lanes_of_each_mask() {
    let halves = "setp.lt.u32 %p1, %r1, 16; selp.b32 %r4, 0xFFFF, 0xFFFF0000, %p1; setp.lt.u32 %p2, %r1, 18;";
    check(32, &format!("{halves} vote.sync.ballot.b32 %r0, !%p2, %r4;"), |lane| {
        if lane < 16 { 0 } else { 0xFFFC_0000 }
    });
    check(
        32,
        &format!("{halves} vote.sync.all.pred %p3, %p2, %r4; selp.u32 %r0, 1, 0, %p3;"),
        |lane| u32::from(lane < 16),
    );
    check(32, &format!("{halves} redux.sync.max.u32 %r0, %r1, %r4;"), |lane| lane | 15);
}

#[test]
fn lanes_meet_again_although_one_path_lies_after_the_join() {
    let body = "setp.lt.u32 %p1, %r1, 7; mov.u32 %r4, 100; @%p1 bra FAR;
        JOIN: shfl.sync.bfly.b32 %r0, %r4, 16, 31, -1; bra END;
        FAR: mov.u32 %r4, %r1; bra JOIN; END:";
    check(32, body, |lane| if lane ^ 16 < 7 { lane ^ 16 } else { 100 });
}

#[test]
fn lanes_that_leave_a_loop_early_wait_for_the_others() {
    // The loop's exit comes first in the text, so its lanes get to the shuffle first.
    let body = "mov.u32 %r4, 0; mov.u32 %r5, 0; bra LOOP;
        DONE: shfl.sync.idx.b32 %r0, %r5, 31, 31, -1; bra END;
        LOOP: setp.ge.u32 %p1, %r4, %r1; @%p1 bra DONE; add.s32 %r4, %r4, 1; add.s32 %r5, %r5, %r4; bra LOOP; END:";
    check(32, body, |_| 31 * 32 / 2);
}

#[test]
fn lanes_do_not_wait_for_those_that_have_exited() {
    let body = "setp.ge.u32 %p1, %r1, 4; @%p1 bra OUT; vote.sync.ballot.b32 %r0, !%p1, -1; bra END; OUT: ret; END:";
    check(32, body, |lane| if lane < 4 { 15 } else { 1128 + lane });
}

#[test]
fn lanes_may_meet_at_different_warp_barriers() {
    let body = "setp.eq.u32 %p1, %r1, 9; @%p1 bra WRITE; bar.warp.sync -1; ld.shared.u32 %r0, [%r2]; bra END;
        WRITE: st.shared.u32 [%r2], 5; bar.warp.sync -1; END:";
    check(32, body, |lane| if lane == 9 { 0 } else { 5 });
}

#[test]
fn a_barrier_orders_the_warps_and_atomics_need_none_among_themselves() {
    let body = "st.shared.u32 [%r2], 0; bar.sync 0; atom.shared.add.u32 %r4, [%r2], %r1; bar.sync 0; ld.shared.u32 %r0, [%r2];";
    check(70, body, |_| 69 * 70 / 2);
}

#[test]
fn fresh_shared_memory_reads_as_poison() {
    let mut processor = checked();
    for _ in 0..2 {
        let body = "ld.shared.u32 %r0, [%r3]; st.shared.u32 [%r3], 1;";
        assert_eq!(run_with(&mut processor, 2, body).unwrap(), [POISON; 2]);
    }
}

#[test]
fn a_copy_lands_only_when_its_group_is_waited_for() {
    let copies = "cp.async.ca.shared.global [%r2], [%rd0], 4; cp.async.commit_group;
        cp.async.ca.shared.global [%r2+4], [%rd0+4], 4; cp.async.commit_group;
        cp.async.ca.shared.global [%r2+8], [%rd0+8], 4;";
    for (wait, landed) in
        [("wait_group 2", 0), ("wait_group 1", 1), ("wait_group 0", 2), ("wait_all", 3)]
    {
        for word in 0..3 {
            let body = format!("{copies} cp.async.{wait}; ld.shared.u32 %r0, [%r2+{}];", 4 * word);
            let expected = if word < landed { 1000 + word } else { POISON };
            assert_eq!(run_with(&mut unchecked(), 1, &body).unwrap(), [expected]);
            assert_eq!(run(1, &body).is_ok(), word < landed, "{body}");
        }
    }
}

#[test]
fn each_lane_counts_its_own_groups_of_copies() {
    let body = "cp.async.ca.shared.global [%r3], [%rd0], 4; cp.async.commit_group;
        setp.eq.u32 %p1, %r1, 1; @%p1 cp.async.commit_group; cp.async.wait_group 1; ld.shared.u32 %r0, [%r3];";
    assert_eq!(run_with(&mut unchecked(), 3, body).unwrap(), [POISON, 1000, POISON]);
}

#[test]
fn a_copy_with_a_short_source_fills_with_zeros_and_reads_no_further() {
    let body = |source: u32, size: u32| {
        format!(
            "cp.async.cg.shared.global [%r2], [%rd0+{source}], 16, {size}; cp.async.wait_all; ld.shared.u32 %r0, [%r2+4];"
        )
    };
    check(1, &body(0, 5), |_| 1001 & 0xFF);
    check(1, &body(4096, 0), |_| 0);
}

#[test]
fn registers_that_share_a_row_do_not_disturb_a_value_that_a_loop_carries() {
    let body = "mov.u32 %r4, 0; LOOP: setp.eq.u32 %p1, %r4, 0; @%p1 mov.u32 %r5, 40; add.s32 %r0, %r5, %r4;
        mov.u32 %r6, 1; add.s32 %r4, %r4, %r6; setp.lt.u32 %p2, %r4, 3; @%p2 bra LOOP;";
    check(1, body, |_| 42);
}
