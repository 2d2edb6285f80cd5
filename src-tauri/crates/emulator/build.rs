//! Compiles the MLX primitives that stand in for Metal's.

use std::env::var;

fn main() {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rerun-if-env-changed=MLX_INCLUDE_DIR");
    if var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        let headers = var("MLX_INCLUDE_DIR").expect("MLX_INCLUDE_DIR is set by `make setup`");
        cc::Build::new()
            .cpp(true)
            .std("c++20")
            .flag(format!("-isystem{headers}"))
            .files(["src/primitive.cpp", "src/matmul.cpp"])
            .compile("perch_emulator");
    }
}
