fn main() {
    // Where `make install` and the Debian package put MLX.
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        println!("cargo:rustc-link-arg-bins=-Wl,-rpath,$ORIGIN/../lib/perch/mlx/lib");
    }
    tauri_build::build();
}
