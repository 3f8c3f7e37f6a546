//! Recording a venue, deriving its rows, racing it, and re-lowering it.

mod compare;
mod record;
mod rows;
mod world;
