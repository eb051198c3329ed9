//! What flows between operators, and what is known about it before the first row does.

pub mod bits;
mod chunk;
mod integers;
mod shape;

pub use chunk::{CHUNK_ROWS, Chunk, Column, Picks, concatenate, gather};
pub use integers::Lane;
pub(crate) use integers::with_integers;
pub use shape::{Range, Shape, power_of_ten};
