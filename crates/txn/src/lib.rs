//! The client side of a transaction: snapshot, write buffer, routing and commit.
