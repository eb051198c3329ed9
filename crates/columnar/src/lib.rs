//! The column copy: tail, segments, delete marks and statistics.
