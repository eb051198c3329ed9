//! Typed expressions and the one registry of operators, casts, functions and aggregates.
