//! The limits that a worker process puts on itself, and its note of which template it is at.
//!
//! The kernel enforces each limit by ending the process, so a template needs no cooperation to be stopped. The parent
//! then reads the note to say where that happened. Outside a worker, these functions do nothing.

use std::cell::RefCell;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigEvent, SigevNotify, Signal};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use stoker_model::problem::Location;

/// The processor time for compiling a stack, and for rendering one task.
pub const TIME: Duration = Duration::from_secs(20);

/// In bytes.
pub const MEMORY: u64 = 1 << 30;
pub const STACK: usize = 16 << 20;

/// What ends a worker that has used up its time.
pub const OUT_OF_TIME: Signal = Signal::SIGXCPU;

/// A worker's standard error is a file. So many bytes at its start hold the note, which a NUL ends.
pub const NOTE_SIZE: usize = 4096;

struct Limited {
    timer: Timer,
    noted: Location,
}

thread_local!(static LIMITED: RefCell<Option<Limited>> = const { RefCell::new(None) });

/// To be called on the thread that does the work.
pub fn impose() -> anyhow::Result<()> {
    // If the machine runs out of memory first, the kernel ends a worker and not the server. It is only a preference.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    // A core dump would hold secrets.
    nix::sys::prctl::set_dumpable(false)?;
    let memory = MEMORY.min(getrlimit(Resource::RLIMIT_DATA)?.0);
    setrlimit(Resource::RLIMIT_DATA, memory, memory)?;
    let expiry = SigEvent::new(SigevNotify::SigevSignal { signal: OUT_OF_TIME, si_value: 0 });
    let timer = Timer::new(ClockId::CLOCK_PROCESS_CPUTIME_ID, expiry)?;
    LIMITED.set(Some(Limited { timer, noted: Location::default() }));
    Ok(())
}

/// Gives the next piece of work its whole [`TIME`].
pub fn restart_clock() {
    LIMITED.with_borrow_mut(|limited| {
        if let Some(limited) = limited {
            // It fails only for a time that is out of range.
            let _ = limited.timer.set(Expiration::OneShot(TIME.into()), TimerSetTimeFlags::empty());
        }
    });
}

/// Says which part of the user's files is being worked on.
pub fn note(at: &Location) {
    LIMITED.with_borrow_mut(|limited| {
        if let Some(limited) = limited.as_mut().filter(|limited| limited.noted != *at) {
            limited.noted = at.clone();
            let note = format!("{} {}\0", at.line, at.file);
            // Without the note, a message names the stack's main file.
            let _ = nix::sys::uio::pwrite(std::io::stderr(), &note.as_bytes()[..note.len().min(NOTE_SIZE)], 0);
        }
    });
}

/// The reverse of [`note`], for the parent.
pub fn read_note(note: &[u8]) -> Option<Location> {
    let note = std::ffi::CStr::from_bytes_until_nul(note).ok()?.to_str().ok()?;
    let (line, file) = note.split_once(' ')?;
    Some(Location::new(file, line.parse().ok()?))
}

/// About how many bytes the value takes in a message.
pub(crate) fn encoded_size(value: &impl serde::Serialize) -> usize {
    struct Counter(usize);
    impl std::io::Write for Counter {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.0 += bytes.len();
            Ok(bytes.len())
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    let mut counter = Counter(0);
    rmp_serde::encode::write(&mut counter, value).map_or(usize::MAX, |()| counter.0)
}
