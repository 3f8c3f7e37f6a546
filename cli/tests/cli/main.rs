//! Runs the built binaries, on real sockets, devices and filesystems.

mod admin;
mod capture;
mod config;
mod devices;
mod disk;
mod offline;
mod rig;
mod runtime;
