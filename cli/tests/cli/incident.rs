//! `report`, `extract`, `replay` and `init`.
