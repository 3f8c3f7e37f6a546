//! Hears whatever is sent to some groups, on any port.
