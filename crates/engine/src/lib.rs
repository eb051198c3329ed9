//! Sessions, DDL, the row executor, system catalogs and COPY.
