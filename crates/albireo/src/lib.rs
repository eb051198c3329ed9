//! A PostgreSQL-compatible hybrid row/column database.
