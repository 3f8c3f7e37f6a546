//! Tells systemd that we are ready, and alive.
