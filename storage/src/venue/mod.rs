//! Upstream-message objects.
