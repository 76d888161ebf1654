//! `include/commitllm.h` is what cbindgen makes of this crate.

use std::path::Path;

#[test]
fn the_committed_header_is_current() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut config = cbindgen::Config::from_file(folder.join("cbindgen.toml")).unwrap();
    config.header = Some(std::fs::read_to_string(folder.join("preamble.h")).unwrap().trim_end().into());
    let mut header = Vec::new();
    cbindgen::Builder::new()
        .with_config(config)
        .with_src(folder.join("src/lib.rs"))
        .generate()
        .unwrap()
        .write(&mut header);

    let path = folder.join("../include/commitllm.h");
    if std::env::var_os("UPDATE_HEADER").is_some() {
        std::fs::write(&path, &header).unwrap();
    }
    assert!(std::fs::read(path).unwrap() == header, "the header is stale: run `make header`");
}
