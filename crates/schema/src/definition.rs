//! SQL text that is stored in the catalog and bound again on each use.

use albireo_types::{ColumnId, Oid};
use serde::{Deserialize, Serialize};

/// A default, a check or a view's query, with all that is needed to give it the same meaning later:
/// in another session, or after the relations it names have gained columns or changed names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    pub sql: String,
    /// The zone in which its `timestamptz` literals were written.
    pub time_zone: String,
    /// What each relation name in the text meant, sequences in `nextval('...')` included.
    pub relations: Vec<NamedRelation>,
    /// What each column name in a check meant.
    pub columns: Vec<(String, ColumnId)>,
}

/// A relation as a definition saw it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NamedRelation {
    /// The parts of the name, as written.
    pub name: Vec<String>,
    pub oid: Oid,
    /// The columns that it had, if it is a table. `*` keeps meaning these.
    pub columns: Vec<(String, ColumnId)>,
}

impl Definition {
    pub fn uses(&self, relation: Oid) -> bool {
        self.relations.iter().any(|named| named.oid == relation)
    }
}
