//! Thin shells that own state and do I/O, and the graphs that wire them.
//!
//! [`Recorder`] is the whole record path. [`LiveCapture`] is capture and health alone, as a
//! [`dz_wire::Source`].

mod archive;
mod board;
mod capture;
mod dir_lock;
pub mod health;
mod http;
#[cfg(feature = "rows")]
pub mod inline;
pub mod listen;
#[cfg(feature = "rows")]
pub mod load;
mod placement;
pub mod preflight;
mod recorder;
pub mod replay;
mod sender;
mod settings;
mod store;
pub mod venue;

pub use capture::{LiveCapture, ring_bytes};
/// Opens recordings and derives their rows, for the loader and for inline mode.
pub use dz_query as derive;
pub use placement::Placement;
pub use recorder::{FeedSummary, Recorder, Reloaded};
pub use sender::Sender;
pub use settings::{
    AdminSettings, ArchiveSettings, CaptureMode, CaptureSettings, FeedSettings, Settings,
};

/// A poisoned lock still holds the last thing written, and its writer is being restarted.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Tries for half a second, since the kernel releases a killed process's locks and ports late.
fn patiently<T, E>(mut attempt: impl FnMut() -> Result<T, E>) -> Result<T, E> {
    for _ in 0..100 {
        if let Ok(done) = attempt() {
            return Ok(done);
        }
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    attempt()
}
