//! Tables as keys and values: how rows and index entries are laid out, read and written.

mod access;
mod check;
mod layout;
mod writer;

pub(crate) use access::{Access, FIRST_BATCH_ROWS, LARGEST_BATCH_ROWS, is_transient};
pub(crate) use check::check_table;
pub(crate) use layout::{decode_row, index_key, index_space, row_key, row_space, table_spaces};
pub(crate) use writer::{TableWriter, describe_key, describe_row};
