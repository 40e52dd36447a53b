//! Generates the C header, despina.h, from src/ffi.rs, and writes it beside the library.

use std::{
    env,
    path::{Path, PathBuf},
};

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
    // Cargo does not tell a build script where the library goes. That folder, such as
    // target/release, is the parent of the `build` folder that holds OUT_DIR.
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let build_dir = out_dir.ancestors().find(|folder| folder.ends_with("build"));
    let library_dir = build_dir.and_then(Path::parent).unwrap_or(&out_dir);
    header.expect("ffi.rs parses").write_to_file(library_dir.join("despina.h"));
}
