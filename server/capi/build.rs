//! Writes despina.h beside the library.

use std::{env, path::PathBuf};

fn main() {
    println!("cargo::rerun-if-changed=src/ffi.rs");
    let config = cbindgen::Config {
        language: cbindgen::Language::C,
        header: Some(
            "/* Despina's C API. Generated from server/capi/src/ffi.rs by each build. */".into(),
        ),
        include_guard: Some("DESPINA_H".into()),
        cpp_compat: true,
        no_includes: true,
        sys_includes: vec!["stdbool.h".into()],
        style: cbindgen::Style::Type,
        ..Default::default()
    };
    let header = cbindgen::Builder::new().with_config(config).with_src("src/ffi.rs").generate();
    let scratch = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    let build = scratch.ancestors().find(|folder| folder.ends_with("build"));
    let folder = build.and_then(|build| build.parent()).unwrap_or(&scratch);
    header.expect("ffi.rs parses").write_to_file(folder.join("despina.h"));
}
