//! Runs each fuzzer's check on its seeds, which include every input that has ever made it fail.

#[path = "../fuzz/checks.rs"]
mod checks;

use std::fs;

macro_rules! replay {
    ($($target:ident),*) => {$(
        #[test]
        fn $target() {
            let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/fuzz/seeds/", stringify!($target));
            let entries = fs::read_dir(folder).unwrap();
            let seeds: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
            assert!(!seeds.is_empty());
            for seed in seeds {
                println!("{}", seed.display());
                checks::$target(&fs::read(seed).unwrap());
            }
        }
    )*};
}

replay!(
    config_text,
    http_tensors,
    bytes_framing,
    gguf,
    tool_calls,
    python_channel,
    cluster_messages
);
