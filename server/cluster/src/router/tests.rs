use super::*;

fn router(policy: Policy, workers: usize) -> (Router, Vec<Seat>) {
    let mut router = Router::new(policy, 16, 1);
    let seats = Vec::from_iter((0..workers).map(|_| router.join().unwrap()));
    seats.iter().for_each(|&seat| router.reset(seat, true));
    (router, seats)
}

/// Its first `shared` blocks are those of every other.
fn chain(name: u64, shared: u64, length: u64) -> Vec<u64> {
    let seed = |at| if at < shared { at } else { (name + 1) << 32 | at };
    (0..length).map(|at| fastrand::Rng::with_seed(seed(at)).u64(..) & !1).collect()
}

fn prompt(chain: &[u64]) -> Prompt<'_> {
    Prompt { tokens: 16 * chain.len() + 5, chain }
}

fn store(router: &mut Router, seat: Seat, chain: &[u64]) {
    let held = (prompt(chain).tokens - router.uncached(prompt(chain))[seat.number()]) / 16;
    router.update(seat, Load::default(), &Vec::from_iter(chain[held..].iter().map(|it| it | 1)));
}

fn send(router: &mut Router, chain: &[u64]) -> Booking {
    let uncached = router.uncached(prompt(chain));
    let seat = router.choose(&uncached, |_| true).unwrap();
    router.book(seat, prompt(chain), uncached[seat.number()], uncached[seat.number()])
}

fn shares(bookings: &[Booking], seats: &[Seat]) -> Vec<usize> {
    seats.iter().map(|seat| bookings.iter().filter(|it| it.seat == *seat).count()).collect()
}

#[test]
fn each_workers_depth_is_found_whatever_the_others_hold() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let ((mut router, seats), whole) = (router(Policy::Kv, 9), chain(0, 0, 70));
        let depths = seats.iter().map(|_| random.usize(..=whole.len())).collect::<Vec<_>>();
        for (&seat, &depth) in seats.iter().zip(&depths) {
            store(&mut router, seat, &whole);
            router.update(seat, Load::default(), &whole[depth..]);
        }
        let expected = Vec::from_iter(depths.iter().map(|depth| 16 * (70 - depth) + 5));
        assert_eq!(router.uncached(prompt(&whole)), expected);
    }
}

#[test]
fn a_cached_prefix_wins_until_its_worker_is_much_busier() {
    let ((mut router, seats), cached) = (router(Policy::Kv, 2), chain(0, 60, 60));
    store(&mut router, seats[1], &cached);
    let bookings = Vec::from_iter((0..100).map(|name| send(&mut router, &chain(name, 60, 62))));
    assert_eq!(shares(&bookings[..10], &seats), [0, 10]);
    assert!(shares(&bookings, &seats).iter().all(|&share| share > 40));
}

#[test]
fn prompts_that_arrive_together_go_where_their_prefix_will_be() {
    let (mut router, seats) = router(Policy::Kv, 4);
    let mut bookings = Vec::from_iter((0..6).map(|name| send(&mut router, &chain(name, 100, 102))));
    assert!(shares(&bookings, &seats).contains(&6));
    bookings.iter_mut().for_each(|booking| router.release(booking));
    assert_eq!(router.promised.blocks(), 0);
    assert!(router.workers.iter().flatten().all(|worker| worker.own == Load::default()));
}

#[test]
fn a_common_header_does_not_draw_every_new_prompt_to_one_idle_worker() {
    let (mut router, seats) = router(Policy::Kv, 3);
    let one = |name| {
        let (chain, router) = (chain(name, 2, 60), &mut router);
        let mut booking = send(router, &chain);
        router.release(&mut booking);
        store(router, booking.seat, &chain);
        booking
    };
    assert_eq!(shares(&Vec::from_iter((0..12).map(one)), &seats), [4, 4, 4]);
}

#[test]
fn with_nothing_shared_an_idle_worker_wins_whatever_it_has_had() {
    let (mut router, seats) = router(Policy::Kv, 2);
    let mut past = router.book(seats[0], Prompt::default(), 1_000_000, 0);
    router.release(&mut past);
    let mut running = send(&mut router, &chain(1, 0, 16));
    router.begin(&mut running);
    assert_eq!([running.seat, send(&mut router, &chain(2, 0, 16)).seat], [seats[1], seats[0]]);
}

#[test]
fn other_gateways_load_counts_and_a_seats_next_holder_starts_afresh() {
    let ((mut router, seats), own) = (router(Policy::Kv, 2), chain(0, 0, 9));
    router.update(seats[0], Load { requests: 3, ..Load::default() }, &[]);
    let mut bookings = Vec::from_iter((0..3).map(|_| send(&mut router, &[])));
    assert_eq!(shares(&bookings, &seats), [0, 3]);
    store(&mut router, seats[1], &own);
    router.leave(seats[1]);
    assert_eq!((router.join(), router.blocks()), (Some(seats[1]), 0));
    bookings.iter_mut().for_each(|booking| router.release(booking));
    assert_eq!(send(&mut router, &own).seat, seats[1]);
}

#[test]
fn the_other_policies_ignore_the_cache() {
    for (policy, least) in [(Policy::RoundRobin, 100), (Policy::Random, 75)] {
        let ((mut router, seats), cached) = (router(policy, 3), chain(0, 0, 5000));
        store(&mut router, seats[0], &cached);
        let bookings = Vec::from_iter((0..300).map(|_| send(&mut router, &cached)));
        assert!(shares(&bookings, &seats).iter().all(|&share| share >= least), "{policy:?}");
    }
}
