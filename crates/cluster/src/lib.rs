//! The master: membership, timestamps and the route table.
