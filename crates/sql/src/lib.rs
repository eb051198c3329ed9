//! From SQL text to an optimized, typed plan: `parse`, then `bind`, then `optimize`. Nothing here does I/O.

mod binder;
pub mod explain;
mod limits;
pub mod optimizer;
mod parser;
pub mod plan;
mod position;
pub mod statement;

pub use albireo_expr::quote_identifier;
pub use binder::{BindContext, Bound, bind, table_rules};
pub use explain::explain;
pub use optimizer::{OptimizeContext, optimize};
pub use parser::{Fingerprint, Literal, Parsed, parse, parse_qualified_name};
pub use statement::*;
