//! Disk stores: versioned rows, index families and garbage collection.
