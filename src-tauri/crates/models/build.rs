//! Sets `cfg(cpu_kernels)` on x86 Linux, the one target that has CPU kernels.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(cpu_kernels)");
    if std::env::var("TARGET")
        .is_ok_and(|target| target.starts_with("x86_64") && target.contains("linux"))
    {
        println!("cargo::rustc-cfg=cpu_kernels");
    }
}
