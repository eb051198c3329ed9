//! Random sharding rules, which only Albireo gets, and which must change no answer.

use super::domains::domain;
use super::generator::{Column, Generator, Table, list};

impl Generator {
    pub fn reshard(&mut self, table: &Table) -> String {
        let id = Column {
            sql: "id".to_owned(),
            domain: domain("small"),
        };
        // Queries most often have conditions on the first two.
        let (key, other) = (table.columns[0].clone(), self.pick(&table.columns));
        let columns = self.some_of(&[id, key, other], 2);
        let first = &columns[0];
        let names = match &columns[..] {
            [one, other] if one.sql == other.sql => one.sql.clone(),
            _ => list(&columns),
        };
        let is_listable =
            |value: &&str| !value.contains([',', ';', '\'']) && value.trim() == *value;
        let values: Vec<_> = first.domain.values.split('|').filter(is_listable).collect();
        let options = match self.below(4) {
            0 if !values.is_empty() => {
                format!("'range({names})', split_at = '{}'", self.pick(&values))
            }
            1 if !values.is_empty() => format!(
                "'list({})', shard_values = '{}'",
                first.sql,
                self.pick(&values)
            ),
            _ => format!("'hash({names})', shards = {}", 1 + self.below(4)),
        };
        format!("ALTER TABLE {} SET (shard_by = {options})", table.name)
    }
}
