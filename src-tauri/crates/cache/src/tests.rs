//! Tests with a fake state: a block's bytes are its symbols, and a checkpoint's are its position.

use std::fs;
use std::ops::Range;
use std::path::Path;

use perch_ledger::Ceiling;
use proptest::prelude::*;

use super::*;

const MODEL: Key = Key([7; 32]);
const PLENTY: Budgets = Budgets { prefix_ram: GIB, image_ram: GIB, disk: GIB, disk_floor: 0 };

fn chain(symbols: &[u8]) -> Chain {
    Chain::new(MODEL, symbols.iter().map(|&symbol| symbol.into()))
}

struct Symbols(Vec<u8>, [u8; 8]);

impl Symbols {
    fn new(symbols: &[u8]) -> Self {
        Self(symbols.to_vec(), symbols.len().to_le_bytes())
    }
}

impl State for Symbols {
    fn block(&self, tokens: Range<usize>) -> Option<Vec<&[u8]>> {
        Some(self.0[tokens].chunks(100).collect())
    }

    fn checkpoint(&self) -> Option<Vec<&[u8]>> {
        Some(vec![&self.1])
    }
}

fn save(cache: &Cache, symbols: &[u8]) {
    let (chain, state) = (chain(symbols), Symbols::new(symbols));
    if cache.put_blocks(&chain, 0..symbols.len(), &state) {
        cache.put_checkpoint(&chain, symbols.len(), 4, &state);
    }
}

fn hold(cache: &Cache, ledger: &Ledger, symbols: &[u8]) {
    let finished = Finished { chain: chain(symbols), has_checkpoint: true, restored: 0 };
    if let Ok(reservation) = ledger.reserve(symbols.len() as u64) {
        cache.hold(finished, Symbols::new(symbols), reservation);
    }
}

/// Takes over a held state if it can, as a request does. Returns the symbols that it can reuse.
fn take_over(cache: &Cache, symbols: &[u8]) -> Vec<u8> {
    let tokens: Vec<u32> = symbols.iter().map(|&symbol| symbol.into()).collect();
    let taken =
        cache.claim(MODEL, &tokens).and_then(|claim| claim.take::<Symbols>(&chain(symbols)));
    taken.map_or(Vec::new(), |(state, _, finished)| {
        state.0[..finished.chain.shared_with(&chain(symbols))].to_vec()
    })
}

fn restore(cache: &Cache, symbols: &[u8], needs_checkpoint: bool) -> usize {
    restore_after(cache, Vec::new(), symbols, needs_checkpoint)
}

/// How many symbols come back, after checking that they are the right ones.
fn restore_after(
    cache: &Cache,
    mut restored: Vec<u8>,
    symbols: &[u8],
    needs_checkpoint: bool,
) -> usize {
    let chain = &chain(symbols);
    let query = Query { chain, limit: symbols.len(), needs_checkpoint, own: restored.len() };
    cache.branch_from_held(query);
    let hit = cache.find(query);
    restored.truncate(hit.start);
    for piece in hit.pieces {
        let (sender, receiver) = mpsc::channel();
        cache.fetch(piece.key, move |blob| sender.send(blob).unwrap());
        let Some(blob) = receiver.recv().unwrap() else { return 0 };
        match piece.kind {
            Kind::Block => restored.extend(&blob.bytes[..piece.used]),
            _ => assert_eq!(blob.bytes, restored.len().to_le_bytes()),
        }
    }
    assert_eq!(restored, symbols[..hit.tokens]);
    hit.tokens
}

fn files(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir).into_iter().flatten().map(|file| file.unwrap().path()).collect()
}

/// Long runs of few symbols, so that chains share their starts.
fn symbols() -> impl Strategy<Value = Vec<u8>> {
    let run = (0..2u8, prop::sample::select(&[1, 100, 156, 256][..]));
    prop::collection::vec(run, 1..6).prop_map(|runs| {
        runs.into_iter().flat_map(|(symbol, length)| vec![symbol; length]).collect()
    })
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn with_room_the_longest_stored_prefix_is_found_before_and_after_a_restart(
        stored in prop::collection::vec(symbols(), 1..8),
        query in symbols(),
    ) {
        let dir = tempfile::tempdir().unwrap();
        let open = || Cache::open(dir.path().into(), PLENTY, Ledger::unlimited()).unwrap();
        let cache = open();
        stored.iter().for_each(|symbols| save(&cache, symbols));
        cache.flush();
        let shared = stored.iter().map(|symbols| chain(symbols).shared_with(&chain(&query))).max().unwrap();
        let whole = stored.iter().filter(|symbols| query.starts_with(symbols)).map(Vec::len).max().unwrap_or(0);
        for cache in [cache, open()] {
            prop_assert_eq!((restore(&cache, &query, false), restore(&cache, &query, true)), (shared, whole));
        }
    }

    #[test]
    fn taking_states_over_loses_no_prefix_before_or_after_a_restart(
        requests in prop::collection::vec((symbols(), any::<bool>()), 1..10),
    ) {
        let (dir, ledger) = (tempfile::tempdir().unwrap(), Ledger::unlimited());
        let open = || Cache::open(dir.path().into(), PLENTY, ledger.clone()).unwrap();
        let cache = open();
        for (index, (symbols, goes_idle)) in requests.iter().enumerate() {
            let earlier = requests[..index].iter().map(|(own, _)| chain(own).shared_with(&chain(symbols)));
            let restored = restore_after(&cache, take_over(&cache, symbols), symbols, false);
            prop_assert_eq!(restored, earlier.max().unwrap_or(0));
            hold(&cache, &ledger, symbols);
            if *goes_idle { cache.flush() }
        }
        cache.flush();
        let cache = open();
        for (symbols, _) in &requests {
            prop_assert_eq!(restore(&cache, symbols, false), symbols.len());
        }
    }

    #[test]
    fn budgets_hold_and_nothing_leaks(
        (prefix_ram, disk, memory) in (0..12_000u64, prop_oneof![Just(0), 0..40_000u64], 0..20_000u64),
        moves in prop::collection::vec((0..9u8, symbols()), 1..25),
    ) {
        let (dir, ledger) = (tempfile::tempdir().unwrap(), Ledger::new(Ceiling { bytes: memory, source: "the test" }));
        let cache = Cache::open(dir.path().into(), Budgets { prefix_ram, disk, ..PLENTY }, ledger.clone()).unwrap();
        for (kind, symbols) in moves {
            match kind {
                0 => drop(restore(&cache, &symbols, symbols[0] == 0)),
                1 => drop(cache.shed(10 * symbols.len() as u64)),
                2 => cache.flush(),
                3 | 4 => hold(&cache, &ledger, &symbols),
                5 => drop(restore_after(&cache, take_over(&cache, &symbols), &symbols, false)),
                _ => save(&cache, &symbols),
            }
            prop_assert!(cache.usage().prefix_ram <= prefix_ram && cache.usage().disk <= disk);
        }
        cache.flush();
        prop_assert!(files(dir.path()).iter().map(|file| file.metadata().unwrap().len()).sum::<u64>() <= disk);
        prop_assert_eq!(ledger.reserved(), cache.ram_bytes());
        cache.clear();
        prop_assert_eq!((ledger.reserved(), files(dir.path()).len()), (0, 0));
    }

    #[test]
    fn any_damage_to_a_file_is_a_miss(symbols in symbols(), (file, place, cut) in any::<(prop::sample::Index, prop::sample::Index, bool)>()) {
        let dir = tempfile::tempdir().unwrap();
        let open = || Cache::open(dir.path().into(), PLENTY, Ledger::unlimited()).unwrap();
        let cache = open();
        save(&cache, &symbols);
        cache.flush();
        let path = file.get(&files(dir.path())).clone();
        let mut bytes = fs::read(&path).unwrap();
        if cut { bytes.truncate(place.index(bytes.len())) } else { *place.get_mut(&mut bytes) ^= 1 }
        fs::write(path, bytes).unwrap();
        prop_assert_eq!(restore(&open(), &symbols, true), 0);
    }
}

#[test]
fn a_chain_longer_than_the_budget_keeps_its_start() {
    let dir = tempfile::tempdir().unwrap();
    let cache = Cache::open(
        dir.path().into(),
        Budgets { prefix_ram: 6000, disk: 0, ..PLENTY },
        Ledger::unlimited(),
    )
    .unwrap();
    save(&cache, &[1; 2000]);
    assert_eq!(restore(&cache, &[1; 2000], false), 2 * BLOCK_TOKENS);
}

#[test]
fn a_chats_checkpoints_are_thinned_but_the_first_and_the_latest_stay() {
    let dir = tempfile::tempdir().unwrap();
    let cache =
        Cache::open(dir.path().into(), Budgets { disk: 0, ..PLENTY }, Ledger::unlimited()).unwrap();
    let ends = [10, 20, 200, 210, 400, 410, 420];
    ends.iter().for_each(|&end| save(&cache, &vec![1; end]));
    let kept: Vec<_> =
        ends.into_iter().filter(|&end| restore(&cache, &vec![1; end], true) == end).collect();
    assert_eq!(kept, [10, 400, 410, 420]);
}

#[test]
fn a_finished_state_is_held_once_and_a_dropped_claim_gives_it_back() {
    let (dir, ledger) = (tempfile::tempdir().unwrap(), Ledger::unlimited());
    let cache = Cache::open(dir.path().into(), PLENTY, ledger.clone()).unwrap();
    hold(&cache, &ledger, &[1; 2000]);
    cache.flush();
    assert_eq!((ledger.reserved(), cache.entry_bytes(), files(dir.path()).len()), (2000, 0, 9));
    assert!(
        cache.claim(MODEL, &[1; 999]).is_none() && cache.claim(Key([8; 32]), &[1; 2000]).is_none()
    );
    drop(cache.claim(MODEL, &[1; 1000]).unwrap());
    assert_eq!(take_over(&cache, &[1; 2100]).len(), 2000);
    assert_eq!(ledger.reserved(), 0);
}
