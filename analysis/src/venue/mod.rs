//! What a venue said, as books and as wire messages.
