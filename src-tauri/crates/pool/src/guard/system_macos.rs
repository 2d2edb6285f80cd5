//! Memory as macOS and Metal report it.

use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::time::Duration;

use objc2::rc::Retained;
use objc2::runtime::{NSObjectProtocol, ProtocolObject};
use objc2_foundation::{NSActivityOptions, NSProcessInfo, ns_string};
use objc2_metal::{MTLCreateSystemDefaultDevice, MTLDevice};
use perch_residency::SystemReading;
use sysinfo::System;

// There is no default Metal device unless Core Graphics is linked.
#[link(name = "CoreGraphics", kind = "framework")]
unsafe extern "C" {
    fn mach_host_self() -> libc::mach_port_t;
    fn malloc_zone_pressure_relief(zone: *mut libc::c_void, goal: libc::size_t) -> libc::size_t;
}

/// The footprint falls late after an unload, and the kernel refreshes `host_statistics64` only about
/// once a second.
pub(super) const LAG: Duration = Duration::from_millis(2500);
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
    host: libc::mach_port_t,
    working_set: Option<u64>,
    activity: Option<Activity>,
}

impl Probe {
    pub fn new() -> io::Result<Self> {
        let working_set =
            MTLCreateSystemDefaultDevice().map(|device| device.recommendedMaxWorkingSetSize());
        // SAFETY: it takes no arguments. The port is kept for the life of the process.
        let host = unsafe { mach_host_self() };
        Ok(Self {
            system: System::new().map_err(io::Error::other)?,
            host,
            working_set,
            activity: None,
        })
    }

    pub fn read(&mut self) -> SystemReading {
        self.system.refresh_memory();
        SystemReading {
            footprint: physical_footprint().unwrap_or(0),
            total: self.system.total_memory(),
            available: available(self.host).unwrap_or_else(|| self.system.free_memory()),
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

/// Pages that macOS can hand over without touching what other programs are using: free and purgeable
/// ones, and the inactive or the file-backed ones. Those two overlap, so the larger counts.
fn available(host: libc::mach_port_t) -> Option<u64> {
    let mut statistics = MaybeUninit::<libc::vm_statistics64>::zeroed();
    let mut count = libc::HOST_VM_INFO64_COUNT;
    // SAFETY: `count` is the buffer's size in integers, and all zeros is a valid value of it.
    let (status, pages, page_bytes) = unsafe {
        let buffer = statistics.as_mut_ptr().cast();
        let status = libc::host_statistics64(host, libc::HOST_VM_INFO64, buffer, &raw mut count);
        (status, statistics.assume_init(), libc::sysconf(libc::_SC_PAGESIZE))
    };
    let reclaimable = { pages.inactive_count }.max(pages.external_page_count);
    let count: u64 =
        [pages.free_count, pages.purgeable_count, reclaimable].map(u64::from).iter().sum();
    (status == libc::KERN_SUCCESS).then(|| count * page_bytes as u64)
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
