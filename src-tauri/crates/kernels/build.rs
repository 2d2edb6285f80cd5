//! Compiles the bridge to MLX, on the one target that has kernels.

use std::env::var;

fn main() {
    println!("cargo::rerun-if-changed=src/bridge.cpp");
    println!("cargo::rerun-if-env-changed=MLX_INCLUDE_DIR");
    if var("TARGET").is_ok_and(|target| target.starts_with("x86_64") && target.contains("linux")) {
        let headers = var("MLX_INCLUDE_DIR").expect("MLX_INCLUDE_DIR is set by `make setup`");
        cc::Build::new()
            .cpp(true)
            .std("c++20")
            .opt_level(2)
            .flag("-isystem")
            .flag(headers)
            .file("src/bridge.cpp")
            .compile("perch_bridge");
    }
}
