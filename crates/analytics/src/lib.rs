//! Lowering of plans to DataFusion, and our own column operators.
