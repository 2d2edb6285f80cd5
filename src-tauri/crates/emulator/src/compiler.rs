//! Compiles C++ to a shared library and loads it. Libraries are kept in the temporary folder, as
//! MLX keeps its own.

use std::collections::HashMap;
use std::ffi::c_void;
use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex, PoisonError};

const PRELUDE: &str = include_str!("metal.h");

/// The address of the program's function `launch`, which stays loaded.
pub(crate) fn entry(program: &str) -> io::Result<*const c_void> {
    static LOADED: LazyLock<Mutex<HashMap<String, usize>>> = LazyLock::new(Mutex::default);
    let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
    if !loaded.contains_key(program) {
        let library = compile(&[PRELUDE, program].concat())?;
        loaded.insert(program.to_owned(), load(&library).map_err(io::Error::other)?);
    }
    Ok(loaded[program] as *const c_void)
}

/// The folder for compiled kernels. Its files get loaded, so only this user may have access.
fn folder() -> io::Result<PathBuf> {
    // SAFETY: it takes no arguments and cannot fail.
    let user = unsafe { libc::geteuid() };
    let folder = std::env::temp_dir().join(format!("perch-kernels-{user}"));
    DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    match folder.symlink_metadata()? {
        found if found.uid() == user && found.mode() & 0o077 == 0 => Ok(folder),
        _ => Err(io::Error::other(format!("others can write to {}", folder.display()))),
    }
}

fn compile(source: &str) -> io::Result<PathBuf> {
    let folder = folder()?;
    let library = folder.join(format!("{}.so", blake3::hash(source.as_bytes()).to_hex()));
    if library.exists() {
        return Ok(library);
    }
    let scratch = tempfile::tempdir_in(folder)?;
    std::fs::write(scratch.path().join("kernel.cpp"), source)?;
    let compiled = Command::new("g++")
        .args(["-std=c++20", "-O2", "-shared", "-fPIC", "kernel.cpp", "-o", "kernel.so"])
        .current_dir(&scratch)
        .output()
        .map_err(|error| io::Error::other(format!("g++ cannot be run: {error}")))?;
    if !compiled.status.success() {
        return Err(io::Error::other(String::from_utf8_lossy(&compiled.stderr)));
    }
    std::fs::rename(scratch.path().join("kernel.so"), &library)?;
    Ok(library)
}

fn load(path: &Path) -> Result<usize, libloading::Error> {
    // SAFETY: the library is one that `compile` made, and is never unloaded.
    unsafe {
        let library = Box::leak(Box::new(libloading::Library::new(path)?));
        Ok(*library.get::<*const c_void>(b"launch")? as usize)
    }
}
