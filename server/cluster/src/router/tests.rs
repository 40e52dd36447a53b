//! Tests of the router's choices, with blocks of 16 tokens.

use super::*;

fn router(policy: RoutingPolicy, count: usize) -> (Router, Vec<WorkerIndex>) {
    let mut router = Router::new(policy, 16, 1);
    let workers: Vec<_> = (0..count).map(|_| router.add_worker().unwrap()).collect();
    for &worker in &workers {
        router.reset_cache(worker, true);
    }
    (router, workers)
}

/// Makes up a prompt's block hashes. Its first `shared` blocks are the same in every such prompt.
fn chain(name: u64, shared: u64, length: u64) -> Vec<u64> {
    let seed = |at| if at < shared { at } else { (name + 1) << 32 | at };
    (0..length).map(|at| fastrand::Rng::with_seed(seed(at)).u64(..) & !1).collect()
}

fn prompt(chain: &[u64]) -> PromptBlocks<'_> {
    PromptBlocks { tokens: 16 * chain.len() + 5, block_hashes: chain }
}

/// Reports that a worker has stored the blocks that it lacked.
fn store(router: &mut Router, worker: WorkerIndex, chain: &[u64]) {
    let held = (prompt(chain).tokens - router.uncached_tokens(prompt(chain))[worker.get()]) / 16;
    let events: Vec<_> = chain[held..].iter().map(|hash| hash | 1).collect();
    router.update(worker, Load::default(), &events);
}

fn send(router: &mut Router, chain: &[u64]) -> Reservation {
    let uncached = router.uncached_tokens(prompt(chain));
    let worker = router.choose(&uncached, |_| true).unwrap();
    router.reserve(worker, prompt(chain), uncached[worker.get()], uncached[worker.get()])
}

/// Returns how many of the requests went to each worker.
fn shares(reservations: &[Reservation], workers: &[WorkerIndex]) -> Vec<usize> {
    workers
        .iter()
        .map(|worker| {
            reservations.iter().filter(|reservation| reservation.worker == *worker).count()
        })
        .collect()
}

#[test]
fn each_workers_depth_is_found_whatever_the_others_hold() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let (mut router, workers) = router(RoutingPolicy::Kv, 9);
        let whole = chain(0, 0, 70);
        let depths = workers.iter().map(|_| random.usize(..=whole.len())).collect::<Vec<_>>();
        for (&worker, &depth) in workers.iter().zip(&depths) {
            store(&mut router, worker, &whole);
            router.update(worker, Load::default(), &whole[depth..]);
        }
        let expected: Vec<_> = depths.iter().map(|depth| 16 * (70 - depth) + 5).collect();
        assert_eq!(router.uncached_tokens(prompt(&whole)), expected);
    }
}

#[test]
fn a_cached_prefix_wins_until_its_worker_is_much_busier() {
    let (mut router, workers) = router(RoutingPolicy::Kv, 2);
    let cached = chain(0, 60, 60);
    store(&mut router, workers[1], &cached);
    let reservations: Vec<_> =
        (0..100).map(|name| send(&mut router, &chain(name, 60, 62))).collect();
    assert_eq!(shares(&reservations[..10], &workers), [0, 10]);
    assert!(shares(&reservations, &workers).iter().all(|&share| share > 40));
}

#[test]
fn prompts_that_arrive_together_go_where_their_prefix_will_be() {
    let (mut router, workers) = router(RoutingPolicy::Kv, 4);
    let mut reservations: Vec<_> =
        (0..6).map(|name| send(&mut router, &chain(name, 100, 102))).collect();
    assert!(shares(&reservations, &workers).contains(&6));
    for reservation in &mut reservations {
        router.release(reservation);
    }
    assert_eq!(router.predicted.block_count(), 0);
    assert!(router.workers.iter().flatten().all(|worker| worker.own_load == Load::default()));
}

#[test]
fn a_common_header_does_not_draw_every_new_prompt_to_one_idle_worker() {
    let (mut router, workers) = router(RoutingPolicy::Kv, 3);
    let run_request = |name| {
        let chain = chain(name, 2, 60);
        let router = &mut router;
        let mut reservation = send(router, &chain);
        router.release(&mut reservation);
        store(router, reservation.worker, &chain);
        reservation
    };
    let reservations: Vec<_> = (0..12).map(run_request).collect();
    assert_eq!(shares(&reservations, &workers), [4, 4, 4]);
}

#[test]
fn with_nothing_shared_an_idle_worker_wins_whatever_it_has_had() {
    let (mut router, workers) = router(RoutingPolicy::Kv, 2);
    let mut past = router.reserve(workers[0], PromptBlocks::default(), 1_000_000, 0);
    router.release(&mut past);
    let mut running = send(&mut router, &chain(1, 0, 16));
    router.mark_prefill_complete(&mut running);
    assert_eq!(
        [running.worker, send(&mut router, &chain(2, 0, 16)).worker],
        [workers[1], workers[0]]
    );
}

#[test]
fn other_gateways_load_counts_and_the_next_worker_at_an_index_starts_afresh() {
    let (mut router, workers) = router(RoutingPolicy::Kv, 2);
    let cached = chain(0, 0, 9);
    router.update(workers[0], Load { requests: 3, ..Load::default() }, &[]);
    let mut reservations: Vec<_> = (0..3).map(|_| send(&mut router, &[])).collect();
    assert_eq!(shares(&reservations, &workers), [0, 3]);
    store(&mut router, workers[1], &cached);
    router.remove_worker(workers[1]);
    assert_eq!((router.add_worker(), router.indexed_blocks()), (Some(workers[1]), 0));
    for reservation in &mut reservations {
        router.release(reservation);
    }
    assert_eq!(send(&mut router, &cached).worker, workers[1]);
}

#[test]
fn the_other_policies_ignore_the_cache() {
    for (policy, least) in [(RoutingPolicy::RoundRobin, 100), (RoutingPolicy::Random, 75)] {
        let (mut router, workers) = router(policy, 3);
        let cached = chain(0, 0, 5000);
        store(&mut router, workers[0], &cached);
        let reservations: Vec<_> = (0..300).map(|_| send(&mut router, &cached)).collect();
        assert!(shares(&reservations, &workers).iter().all(|&share| share >= least), "{policy:?}");
    }
}

#[test]
fn a_worker_counts_as_far_as_the_last_run_of_blocks_that_it_can_resume_after() {
    let (mut router, workers) = router(RoutingPolicy::Kv, 3);
    let chain = chain(0, 0, 40);
    for (worker, held) in workers.into_iter().zip([&[0, 1, 15][..], &[9, 10, 11, 30, 31], &[]]) {
        let events: Vec<_> = held.iter().map(|&index: &usize| chain[index] | 1).collect();
        router.update(worker, Load::default(), &events);
    }
    router.set_blocks_to_resume(1);
    assert_eq!(router.uncached_tokens(prompt(&chain)), [389, 133, 645]);
    router.set_blocks_to_resume(3);
    assert_eq!(router.uncached_tokens(prompt(&chain)), [613, 453, 645]);
}
