//! Memory as macOS and Metal report it.

use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;

use objc2::rc::Retained;
use objc2::runtime::{NSObjectProtocol, ProtocolObject};
use objc2_foundation::{NSActivityOptions, NSProcessInfo, ns_string};
use objc2_metal::{MTLCreateSystemDefaultDevice, MTLDevice};
use sysinfo::System;

use super::ceiling::SystemReading;

// There is no default Metal device unless Core Graphics is linked.
#[link(name = "CoreGraphics", kind = "framework")]
unsafe extern "C" {
    fn malloc_zone_pressure_relief(zone: *mut libc::c_void, goal: libc::size_t) -> libc::size_t;
}

/// `DISPATCH_MEMORYPRESSURE_CRITICAL`.
const CRITICAL: c_int = 4;

/// While one exists, App Nap does not throttle the process.
struct Activity(Retained<ProtocolObject<dyn NSObjectProtocol>>);

// SAFETY: the token is only ever handed back to `NSProcessInfo`, which is thread-safe.
unsafe impl Send for Activity {}

impl Drop for Activity {
    fn drop(&mut self) {
        // SAFETY: the token came from `beginActivityWithOptions:reason:`.
        unsafe { NSProcessInfo::processInfo().endActivity(&self.0) };
    }
}

pub(super) struct Probe {
    system: System,
    working_set: Option<u64>,
    activity: Option<Activity>,
}

impl Probe {
    pub fn new() -> io::Result<Self> {
        let working_set =
            MTLCreateSystemDefaultDevice().map(|device| device.recommendedMaxWorkingSetSize());
        Ok(Self { system: System::new().map_err(io::Error::other)?, working_set, activity: None })
    }

    pub fn read(&mut self) -> SystemReading {
        self.system.refresh_memory();
        SystemReading {
            footprint: physical_footprint().unwrap_or(0),
            total: self.system.total_memory(),
            available: self.system.available_memory(),
            working_set: self.working_set,
            group_limit: None,
            is_critical: pressure_level() == Some(CRITICAL),
        }
    }

    pub fn keep_awake(&mut self, is_busy: bool) {
        self.activity.take_if(|_| !is_busy);
        if is_busy && self.activity.is_none() {
            let (options, reason) =
                (NSActivityOptions::UserInitiated, ns_string!("Running a model"));
            self.activity = Some(Activity(
                NSProcessInfo::processInfo().beginActivityWithOptions_reason(options, reason),
            ));
        }
    }

    /// Hands freed heap pages back to the system.
    pub fn trim(&self) {
        // SAFETY: a null zone means every zone, and a goal of zero means as much as possible.
        unsafe { malloc_zone_pressure_relief(std::ptr::null_mut(), 0) };
    }
}

/// What Activity Monitor shows. Unlike the resident size, it includes Metal's buffers.
fn physical_footprint() -> Option<u64> {
    let mut usage = MaybeUninit::<libc::rusage_info_v2>::uninit();
    // SAFETY: the buffer has the layout that this flavour fills, and is read only after success.
    unsafe {
        let status =
            libc::proc_pid_rusage(libc::getpid(), libc::RUSAGE_INFO_V2, usage.as_mut_ptr().cast());
        (status == 0).then(|| usage.assume_init().ri_phys_footprint)
    }
}

fn pressure_level() -> Option<c_int> {
    let (mut level, mut size) = (0 as c_int, size_of::<c_int>());
    let name = c"kern.memorystatus_vm_pressure_level";
    // SAFETY: `size` is that of `level`, and nothing is set.
    let status = unsafe {
        libc::sysctlbyname(
            name.as_ptr(),
            (&raw mut level).cast(),
            &raw mut size,
            std::ptr::null_mut(),
            0,
        )
    };
    (status == 0).then_some(level)
}
