//! Runs the built binaries, on real sockets, devices and filesystems.

mod admin;
mod capture;
mod config;
#[cfg(feature = "rows")]
mod conformance;
mod devices;
mod disk;
mod disk_faults;
#[cfg(feature = "rows")]
mod foreign;
mod host;
mod incident;
#[cfg(feature = "rows")]
mod inline;
#[cfg(feature = "rows")]
mod loader;
#[cfg(feature = "rows")]
mod market;
mod offline;
mod reload;
mod rig;
mod runtime;
#[cfg(feature = "rows")]
mod schema;
#[cfg(feature = "rows")]
mod shipping;
mod silence;
mod spill;
#[cfg(feature = "rows")]
mod venue;
#[cfg(feature = "rows")]
mod view;
