use std::ops::Range;

use despina_tensor::Error;

use super::*;
use crate::{PAGE_TOKENS, Prompt, Token};

const CHUNK: usize = 64;

fn plain(pages: usize) -> KvManager {
    KvManager::new(KvGeometry::plain(1), pages, CHUNK)
}

/// Makes a manager whose groups have these windows and blocks of two pages.
fn with_windows(windows: &[Option<usize>], has_state: bool, pages: usize) -> KvManager {
    let groups = windows.iter().map(|&window| KvGroup { window, block_pages: 2 }).collect();
    let state = has_state.then_some(StatePages { live: 6, checkpoint: 3 });
    KvManager::new(KvGeometry { page_bytes: 1, groups, state }, pages, CHUNK)
}

fn unsalted(tokens: &[Token]) -> Prompt<'_> {
    Prompt::new(tokens, b"")
}

fn compute_chunk(manager: &mut KvManager, table: &mut PageTable, prompt: Prompt<'_>) {
    assert!(manager.grow(table, prompt.tokens.len()));
    let start = table.computed_tokens;
    manager.mark_computed(table, prompt.prefix(prompt.tokens.len().min(start + CHUNK)));
    assert!(table.computed_tokens <= table.end_slot());
    manager.add_checkpoints(table, start);
    manager.finish_step(table);
}

/// Computes and frees a prompt. Returns how many of its tokens were found in the cache.
fn serve(manager: &mut KvManager, tokens: impl Iterator<Item = Token>, salt: &str) -> usize {
    let tokens: Vec<_> = tokens.collect();
    let prompt = Prompt::new(&tokens, salt.as_bytes());
    let mut table = manager.admit(prompt, tokens.len() - 1).unwrap();
    let found = table.computed_tokens;
    while table.computed_tokens < tokens.len() {
        compute_chunk(manager, &mut table, prompt);
    }
    manager.free(table);
    assert_eq!(manager.usage(), 0.0);
    found
}

#[test]
fn a_page_is_found_only_after_the_same_salt_and_tokens() {
    let manager = &mut plain(16);
    assert_eq!(serve(manager, 0..40, "a"), 0);
    assert_eq!(serve(manager, 0..50, "a"), 32);
    assert_eq!(serve(manager, 0..48, "a"), 32, "the last token must be computed");
    assert_eq!(serve(manager, 0..40, "b"), 0);
    assert_eq!(serve(manager, 16..50, "a"), 0);
}

#[test]
fn the_end_of_the_oldest_prompt_is_evicted_first() {
    let manager = &mut plain(6);
    serve(manager, 0..48, "");
    serve(manager, 100..132, "");
    serve(manager, 200..232, "");
    assert_eq!(serve(manager, 0..49, ""), 32);
}

#[test]
fn a_failed_import_caches_nothing_and_holds_nothing() {
    let manager = &mut with_windows(&[None, Some(40)], true, 60);
    let tokens: Vec<_> = (0..96).collect();
    let chain = unsalted(&tokens).prefix_keys();
    serve(manager, 0..17, "");
    manager.take_events();
    let missing = manager.missing(&chain, usize::MAX);
    let failure = Error::internal("the copy failed");
    assert_eq!(manager.import(&chain, &missing, 99, |_| Err(failure.clone())), Err(failure));
    assert_eq!(manager.missing(&chain, usize::MAX), missing);
    assert_eq!(manager.take_events(), []);
    assert_eq!(manager.usage(), 0.0);

    assert!(manager.import(&chain, &missing, 99, |_| Ok(())).unwrap().had_room);
    assert_eq!(serve(manager, 0..97, ""), 96);
}

#[test]
fn an_import_fills_only_what_is_missing_and_takes_nothing_from_a_sequence() {
    let manager = &mut plain(5);
    let tokens: Vec<_> = (0..96).collect();
    let chain = unsalted(&tokens).prefix_keys();
    manager.take_events();
    serve(manager, 0..17, "");
    assert_eq!(manager.missing(&chain, 2), chain[1..3]);
    let other = manager.admit(unsalted(&[7; 16]), 0).unwrap();
    let mut is_filled = Vec::new();
    let import = manager.import(&chain, &chain, 6, |targets| {
        is_filled.extend(targets.iter().map(Option::is_some));
        Ok(())
    });
    assert_eq!(import, Ok(Import { tokens: 48, had_room: false }));
    assert_eq!(is_filled, [false, true, true, true]);
    assert_eq!(manager.usage(), 0.2);
    assert_eq!(manager.pages_to_export(&chain, 99).len(), 4);

    manager.free(other);
    serve(manager, 100..132, "");
    let events = manager.take_events();
    let stored: Vec<_> = chain[..4].iter().map(|&key| KvEvent { key, is_stored: true }).collect();
    assert_eq!(events[..4], stored);
    assert_eq!(events[4], KvEvent { key: chain[3], is_stored: false });
    assert_eq!(events.len(), 7);
}

#[test]
fn a_shared_page_counts_once_and_a_refusal_takes_nothing() {
    let mut manager = plain(4);
    let tokens: Vec<_> = (0..40).collect();
    let prompt = unsalted(&tokens);
    let mut first = manager.admit(prompt, 39).unwrap();
    assert!(manager.admit(prompt, 39).is_none());
    manager.mark_computed(&mut first, prompt);
    let mut second = manager.admit(prompt, 39).unwrap();
    assert_eq!(second.groups[0].page(1, 0), first.groups[0].page(1, 0));
    assert_eq!(manager.usage(), 1.0);
    assert!(!manager.grow(&mut second, 49));
    manager.free(first);
    assert!(manager.grow(&mut second, 49));
}

#[test]
fn a_window_takes_the_same_pages_at_any_length() {
    let pages = with_windows(&[Some(100)], false, 1).pages_to_run(1 << 20);
    assert!(pages * PAGE_TOKENS <= 2 * (100 + CHUNK + 2 * PAGE_TOKENS));
    let manager = &mut with_windows(&[Some(100)], false, pages);
    assert_eq!(serve(manager, 0..5000, ""), 0);
    assert_eq!(serve(manager, 0..6000, ""), 4992);
}

#[test]
fn an_edit_anywhere_costs_at_most_one_interval_of_checkpoints() {
    let edited = |common: Range<Token>| common.chain(9000..9040);
    for (windows, has_state, most) in [
        (&[None, Some(100), Some(7)][..], false, PAGE_TOKENS),
        (&[Some(100)], false, PAGE_TOKENS),
        (&[None], true, CHECKPOINT_TOKENS),
        (&[], true, CHECKPOINT_TOKENS),
    ] {
        let manager = &mut with_windows(windows, has_state, 10_000);
        serve(manager, 0..2000, "");
        for common in (1..2000).step_by(83) {
            let again = common - serve(manager, edited(0..common as Token), "");
            assert!(again < most, "{again} of {common} with {windows:?}");
        }
    }
}

#[test]
fn checkpoints_are_taken_at_the_end_of_a_prompt_and_where_two_prompts_part() {
    let manager = &mut with_windows(&[None], true, 10_000);
    serve(manager, 0..700, "");
    assert_eq!(serve(manager, 0..900, ""), 688);
    assert_eq!(serve(manager, (0..400).chain(1000..1100), ""), 256);
    assert_eq!(serve(manager, (0..400).chain(2000..2100), ""), 400);
}

#[test]
fn a_transfer_moves_just_what_a_sequence_needs_to_resume() {
    let [sender, receiver] = &mut [(); 2].map(|()| with_windows(&[None, Some(40)], true, 999));
    serve(sender, 0..330, "");
    let tokens: Vec<_> = (0..330).collect();
    let chain = unsalted(&tokens).prefix_keys();
    let mut moved_pages = 0;
    loop {
        let missing = receiver.missing(&chain, 2);
        if missing.is_empty() {
            break;
        }
        let pages = sender.pages_to_export(&missing, 2).len();
        assert!(pages > 0);
        assert!(receiver.import(&chain, &missing, pages, |_| Ok(())).unwrap().had_room);
        moved_pages += pages;
    }
    assert_eq!(moved_pages, 3 + 2 * (20 + 3));
    assert_eq!(serve(receiver, 0..331, ""), 320);
}

#[test]
fn with_early_eviction_nothing_behind_a_window_or_a_state_takes_a_new_page() {
    let manager = &mut with_windows(&[None, Some(100)], true, 10_000);
    manager.evict_early();
    let most = manager.pages_to_run(5000);
    serve(manager, 0..5000, "a");
    let tokens = [0; 5000];
    let table = manager.admit(unsalted(&tokens), 0).unwrap();
    let pages = table.groups[0].blocks().map(|block| table.groups[0].page(block, 0));
    assert!(pages.max().unwrap() as usize <= most + 3);
}
