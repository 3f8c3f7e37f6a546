//! What ships: examples, units, alerts and dashboards.
