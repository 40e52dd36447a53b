use super::{checked, run, run_blocks, run_with, unchecked};
use crate::status::Status;

#[track_caller]
fn check_fault(threads: u32, body: &str, status: Status, cause: &str) {
    let fault = run(threads, body).expect_err(body);
    assert!(fault.status == status && fault.cause.contains(cause), "{body}: {fault:?}");
    assert!(fault.cause.starts_with("kernel test, PTX line 2, "), "{body}: {fault:?}");
}

#[test]
fn an_access_out_of_bounds_faults() {
    for body in [
        "ld.global.u32 %r0, [%rd0+1024];",
        "ld.global.u8 %r0, [%rd0+-1];",
        "mul.wide.u32 %rd1, %r1, 32; add.s64 %rd1, %rd1, %rd0; st.global.u32 [%rd1+32], 0;",
        "ld.shared.u32 %r0, [%r3+132];",
        "ld.shared.u32 %r0, [0];",
        "prefetch.global.L2 [%rd0+1024];",
        "ld.param.u32 %r0, [buffer+8];",
        ".local .b32 word; st.local.u32 [word+4], 0;",
        "cvt.u64.u32 %rd1, %r2; ld.u32 %r0, [%rd1];",
        "cp.async.ca.shared.global [%r3], [%rd0+1024], 4, 1;",
        "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%r2+256];",
    ] {
        check_fault(32, body, Status::IllegalAddress, "out of bounds");
    }
    check_fault(1, "st.global.u32 [table], 0;", Status::IllegalAddress, "read-only");
}

#[test]
fn a_misaligned_access_faults() {
    for body in [
        "ld.global.v2.u32 {%r0, %r4}, [%rd0+4];",
        "st.shared.v4.u32 [%r3], {0, 0, 0, 0};",
        "cp.async.cg.shared.global [%r2+8], [%rd0], 16;",
        "cp.async.ca.shared.global [%r3], [%rd0+2], 4, 2;",
        "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%r3];",
    ] {
        check_fault(32, body, Status::MisalignedAddress, "not a multiple");
    }
}

#[test]
fn a_wait_that_some_threads_never_join_faults() {
    let some = "setp.lt.u32 %p1, %r1, 5;";
    let load = "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%r2];";
    let split = format!("{some} @%p1 bra OTHER; bar.sync 0; bra END; OTHER: bar.sync 0; END:");
    check_fault(32, &split, Status::IllegalInstruction, "never come");
    check_fault(32, &format!("{some} @%p1 ret; {load}"), Status::IllegalInstruction, "never come");
    check_fault(31, load, Status::IllegalInstruction, "never come");
    check_fault(
        32,
        "shfl.sync.idx.b32 %r0, %r1, 0, 31, 0xFFFF;",
        Status::IllegalInstruction,
        "its own mask",
    );
    check_fault(
        32,
        &format!("{some} @%p1 ret; bar.sync 0;"),
        Status::LaunchFailed,
        "without reaching",
    );
    check_fault(
        64,
        "setp.lt.u32 %p1, %r1, 32; @%p1 bar.sync 0;",
        Status::LaunchFailed,
        "without reaching",
    );
}

#[test]
fn an_endless_loop_a_trap_and_an_oversized_source_fault() {
    check_fault(1, "AGAIN: bra AGAIN;", Status::LaunchTimeout, "branched");
    check_fault(1, "trap;", Status::LaunchFailed, "trap");
    check_fault(
        1,
        "cp.async.ca.shared.global [%r2], [%rd0], 4, 5;",
        Status::IllegalInstruction,
        "source of 5",
    );
}

#[test]
fn a_race_in_shared_memory_faults_unless_the_right_barrier_lies_between() {
    let write = "st.shared.u32 [%r3], %r1;";
    let copy = "cp.async.ca.shared.global [%r3], [%rd0], 4; cp.async.wait_all;";
    let read = "ld.shared.u32 %r0, [%r4];";
    let overwrite = "st.shared.u32 [%r4], 77;";
    let add = "red.shared.add.u32 [%r4], 1;";
    let shuffle = "shfl.sync.idx.b32 %r5, %r1, 0, 31, -1;";
    // Each thread's partner is in the same warp, or in the other one.
    for (distance, too_weak, enough) in
        [(1, shuffle, "bar.warp.sync -1;"), (32, "bar.warp.sync -1;", "bar.sync 0;")]
    {
        let partner = format!("xor.b32 %r4, %r1, {distance}; mad.lo.s32 %r4, %r4, 4, %r2;");
        for (first, second) in [
            (write, read),
            (read, write),
            (write, overwrite),
            (copy, read),
            (read, copy),
            (write, add),
        ] {
            check_fault(
                64,
                &format!("{partner} {first} {too_weak} {second}"),
                Status::LaunchFailed,
                "a race",
            );
            run(64, &format!("{partner} {first} {enough} {second}")).unwrap();
        }
    }
}

#[test]
fn a_barrier_before_the_wait_does_not_publish_a_copy() {
    let body = "xor.b32 %r4, %r3, 128; cp.async.ca.shared.global [%r3], [%rd0], 4; bar.sync 0; cp.async.wait_all; ld.shared.u32 %r0, [%r4];";
    check_fault(64, body, Status::LaunchFailed, "a race");
}

#[test]
fn ldmatrix_races_with_the_stores_of_its_own_warp() {
    let body = |between| {
        format!(
            "st.shared.u32 [%r3], %r1; {between} ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{%r0}}, [%r2];"
        )
    };
    check_fault(32, &body(""), Status::LaunchFailed, "a race");
    assert_eq!(run(32, &body("bar.warp.sync -1;")).unwrap()[..5], [0, 1, 2, 3, 0]);
}

#[test]
fn accesses_of_different_sizes_race_only_where_they_overlap() {
    let body = |offset| {
        format!(
            "setp.eq.u32 %p1, %r1, 0; @%p1 st.shared.v2.u32 [%r2+8], {{1, 2}}; ld.shared.u8 %r0, [%r2+{offset}];"
        )
    };
    for offset in [7, 16] {
        run(2, &body(offset)).unwrap();
    }
    for offset in [8, 15] {
        check_fault(2, &body(offset), Status::LaunchFailed, &format!("reads byte {offset} "));
    }
}

#[test]
fn threads_may_store_to_neighbouring_bytes_and_the_same_value_to_one() {
    run(64, "add.s32 %r4, %r2, %r1; st.shared.u8 [%r4], %r1; st.shared.u32 [%r2+128], 7;").unwrap();
}

#[test]
fn a_race_in_global_memory_faults() {
    let write = "setp.eq.u32 %p1, %r1, 0; @%p1 st.global.u32 [%rd0], 5;";
    let read = "ld.global.u32 %r0, [%rd0];";
    let cached_read = "ld.global.nc.u32 %r0, [%rd0];";
    check_fault(2, &format!("{write} {read}"), Status::LaunchFailed, "thread 0 wrote");
    run(2, &format!("{write} bar.sync 0; {read}")).unwrap();
    for body in
        [format!("{write} bar.sync 0; {cached_read}"), format!("{cached_read} bar.sync 0; {write}")]
    {
        check_fault(1, &body, Status::LaunchFailed, "ld.global.nc");
    }
    // Whichever block runs first, no barrier orders the two.
    let mut processor = checked();
    for writer in [0, 1].repeat(4) {
        let body = format!(
            "{read} bar.sync 0; setp.eq.u32 %p1, %ctaid.x, {writer}; @%p1 st.global.u32 [%rd0], 5; ret;"
        );
        let fault = run_blocks(&mut processor, 2, 1, &body).unwrap_err();
        assert!(fault.cause.contains("another block"), "{fault:?}");
    }
    run_blocks(&mut processor, 2, 2, "red.global.add.u32 [%rd0], 1; ret;").unwrap();
}

#[test]
fn the_order_of_warps_varies_so_a_race_shows_without_the_detector_too() {
    let mut processor = unchecked();
    let body = "setp.eq.u32 %p1, %r1, 0; @%p1 st.global.u32 [%rd0], 5; ld.global.u32 %r0, [%rd0];";
    let seen: Vec<_> = (0..20).map(|_| run_with(&mut processor, 33, body).unwrap()[32]).collect();
    assert!(seen.contains(&5) && seen.contains(&1000), "{seen:?}");
}
