//! Binds and links the ggml whose header and static library `GGML_INCLUDE` and `GGML_LIBRARY` hold.

use std::env::var;

fn main() {
    let [include, library] = ["GGML_INCLUDE", "GGML_LIBRARY"].map(|name| {
        println!("cargo::rerun-if-env-changed={name}");
        var(name).unwrap_or_else(|_| panic!("{name} is not set: run `make test`"))
    });
    let bindings = bindgen::builder().header(format!("{include}/ggml.h")).allowlist_function("ggml_get_type_traits");
    bindings.generate().unwrap().write_to_file(format!("{}/ggml.rs", var("OUT_DIR").unwrap())).unwrap();
    println!("cargo::rustc-link-search={library}\ncargo::rustc-link-lib=static=ggml-base");
    println!("cargo::rustc-link-lib=stdc++\ncargo::rustc-link-lib=gomp");
}
