//! A stretch of time.

/// The least and greatest of some times.
pub type Span = (u64, u64);

pub fn hull(spans: impl IntoIterator<Item = Span>) -> Option<Span> {
    spans.into_iter().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
}
