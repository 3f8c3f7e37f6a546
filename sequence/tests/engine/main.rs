//! The engine against what a simulated publisher really sent. `SEED` and `SCENARIOS` vary the runs.

mod cases;
mod properties;
mod vantage;
mod world;
