//! The fuzzers' checks, on their seeds and on all that they have found.

#[path = "../fuzz/checks.rs"]
mod checks;

use std::fs;

macro_rules! replay {
    ($($target:ident),*) => {$(
        #[test]
        fn $target() {
            let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/fuzz/seeds/", stringify!($target));
            let seeds = Vec::from_iter(fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()));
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
