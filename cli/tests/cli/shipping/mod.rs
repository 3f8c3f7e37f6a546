//! What is shipped around the binaries: the package, the units, the dashboards and the manual.

mod service;
mod soak;
mod stored;
