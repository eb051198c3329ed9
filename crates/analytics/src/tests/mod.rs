//! Seeded tests that hold the kernels to `Expr::eval`, and the operators to naive evaluation.

mod generate;
mod host;
mod kernels;
mod limits;
mod naive;
mod operators;
