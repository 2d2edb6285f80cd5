//! Checks that this machine computes correctly. Exact answers are checked on small bundled
//! checkpoints in float32. The user's model gets only the checks that hold in any precision.

mod bundle;
mod reference;
mod user_model;

use std::process::Stdio;

use perch_pool::{Bytes, DeviceKind, Result};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use crate::report::{Check, CheckStatus};
use crate::target::Target;
use crate::{Report, Reporter};

/// Set for the child process, to the folder that it may work in.
const CHILD_VARIABLE: &str = "PERCH_SELF_CHECK_DIR";
const STEPS: usize = reference::CHECKS + user_model::CHECKS;

/// A check's status, and the detail that is printed beside it.
type CheckResult = Result<(CheckStatus, String)>;

fn pass_if(holds: bool, detail: String) -> CheckResult {
    Ok((if holds { CheckStatus::Pass } else { CheckStatus::Fail }, detail))
}

fn check(name: impl Into<String>, finding: CheckResult) -> Check {
    let (status, detail) = finding.unwrap_or_else(|failure| (CheckStatus::Fail, failure.message));
    Check { name: name.into(), status, detail }
}

pub(crate) async fn run(target: &Target, reporter: Reporter<'_>) -> Report {
    let mut checks = Vec::new();
    let mut add = |check: Check| {
        reporter.step(&check.name, checks.len() + 1, STEPS);
        checks.push(check);
    };
    reporter.step("Starting", 0, STEPS);
    if let Err(error) = run_child(&mut add).await {
        add(check("The bundled checkpoints run", pass_if(false, error.to_string())));
    }
    user_model::run_checks(target, &mut add).await;
    Report::Doctor { system: describe(target).await, checks }
}

/// MLX reads its TF32 switch once, and a fault of the device must not end the app, so the exact
/// checks have a process of their own.
async fn run_child(add: &mut (impl FnMut(Check) + Send)) -> std::io::Result<()> {
    let dir = tempfile::tempdir()?;
    let mut child = Command::new(std::env::current_exe()?)
        .env(CHILD_VARIABLE, dir.path())
        .env("MLX_ENABLE_TF32", "0")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    if let Some(output) = child.stdout.take() {
        let mut lines = BufReader::new(output).lines();
        while let Some(line) = lines.next_line().await? {
            serde_json::from_str(&line).into_iter().for_each(&mut *add);
        }
    }
    match child.wait().await? {
        status if status.success() => Ok(()),
        status => Err(std::io::Error::other(format!("their process ended with {status}"))),
    }
}

/// Call first in `main`. In the doctor's child process, it does not return.
pub fn self_check_if_asked() {
    let Some(dir) = std::env::var_os(CHILD_VARIABLE) else { return };
    let print = |check: Check| println!("{}", serde_json::json!(check));
    let outcome = tokio::runtime::Runtime::new()
        .and_then(|runtime| runtime.block_on(reference::run_checks(dir.as_ref(), print)));
    std::process::exit(i32::from(
        outcome.inspect_err(|error| eprintln!("error: {error}")).is_err(),
    ));
}

async fn output_of(program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program).args(arguments).output().await;
    output
        .map(|output| String::from_utf8_lossy(&output.stdout).trim().to_owned())
        .unwrap_or_default()
}

async fn describe(Target { pool, info, .. }: &Target) -> Vec<String> {
    let machine = match DeviceKind::current() {
        DeviceKind::Metal => format!(
            "macOS {}, {}, on Metal",
            output_of("/usr/bin/sw_vers", &["-productVersion"]).await,
            output_of("/usr/sbin/sysctl", &["-n", "machdep.cpu.brand_string"]).await
        ),
        DeviceKind::Cpu => format!("{}, on the CPU", output_of("uname", &["-srm"]).await),
        DeviceKind::MetalOnCpu => {
            format!("{}, on the CPU as if on Metal", output_of("uname", &["-srm"]).await)
        }
    };
    let memory = pool.read_memory();
    vec![
        format!("Perch {} on {machine}", env!("CARGO_PKG_VERSION")),
        format!(
            "Memory: {}, with a ceiling of {} set by {}",
            Bytes(memory.system_total_bytes),
            Bytes(memory.ceiling_bytes),
            memory.ceiling_source
        ),
        format!(
            "Model: {}, {}, {} on disk, treated as {}",
            info.family,
            info.quantization.as_deref().unwrap_or("not quantized"),
            Bytes(info.size_bytes),
            format!("{:?}", info.kind).to_uppercase()
        ),
    ]
}
