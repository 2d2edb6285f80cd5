//! Compiles the MLX primitive that launches an emulated kernel.

use std::env::var;

fn main() {
    println!("cargo::rerun-if-changed=src/primitive.cpp");
    println!("cargo::rerun-if-env-changed=MLX_INCLUDE_DIR");
    if var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        let headers = var("MLX_INCLUDE_DIR").expect("MLX_INCLUDE_DIR is set by `make setup`");
        cc::Build::new()
            .cpp(true)
            .std("c++20")
            .flag(format!("-isystem{headers}"))
            .file("src/primitive.cpp")
            .compile("perch_emulator");
    }
}
