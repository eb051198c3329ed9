//! The options that say where a table's rows lie.

use std::sync::Arc;

use albireo_schema::{Column, Relation, ShardBy, ShardMethod, Table, TableOptions};
use albireo_types::{Kind, Result, Value, text};
use itertools::Itertools;

use super::Binder;
use super::options::{Options, option_columns};
use crate::parser::parse_qualified_name;
use crate::parser::syntax::QualifiedName;
use crate::position::{Position, bail, error, unlocated};

const MAX_SHARDS: usize = 4096;
/// They split by themselves as they grow.
const DEFAULT_HASH_SHARDS: u32 = 4;

/// Each option that describes the first shards, and the method that it is for.
const SHARD_OPTIONS: [(&str, &str); 3] = [
    ("shards", "hash"),
    ("split_at", "range"),
    ("shard_values", "list"),
];

/// Whether setting the option `new` on a table ends what its option `old` said.
pub(super) fn supersedes(new: &str, old: &str) -> bool {
    let describes_shards = |option| SHARD_OPTIONS.iter().any(|(name, _)| *name == option);
    match (new, old) {
        _ if new == old => true,
        ("shard_by", _) => describes_shards(old) || old == "colocate_with",
        ("colocate_with", _) => TableOptions::INHERITED.contains(&old),
        (_, "colocate_with") => TableOptions::INHERITED.contains(&new),
        _ => false,
    }
}

pub(super) fn places_rows(option: &str) -> bool {
    matches!(option, "shard_by" | "colocate_with") || TableOptions::INHERITED.contains(&option)
}

impl Binder<'_> {
    /// The default options, but for those that place rows.
    pub(super) fn placement(
        &mut self,
        options: &Options,
        columns: &[Column],
    ) -> Result<TableOptions> {
        let shard_by = self.shard_by(options, columns)?;
        let exclusive = options.choice("dataspace", &[("shared", false), ("exclusive", true)])?;
        let replicas = options.choice("replicas", &[("3", 3), ("5", 5)])?;
        let Some(name) = options.text("colocate_with") else {
            return Ok(TableOptions {
                shard_by,
                exclusive_dataspace: exclusive == Some(true),
                replicas,
                ..TableOptions::default()
            });
        };
        let (rule, other) = self.colocated_table(name, shard_by, columns)?;
        if exclusive.is_some_and(|exclusive| exclusive != other.options.exclusive_dataspace)
            || replicas.is_some_and(|replicas| Some(replicas) != other.options.replicas)
        {
            bail!(
                INVALID_PARAMETER_VALUE,
                "options \"dataspace\" and \"replicas\" must be those of table \"{}\"",
                other.name
            );
        }
        Ok(TableOptions {
            shard_by: Some(rule),
            colocate_with: Some(other.oid),
            exclusive_dataspace: other.options.exclusive_dataspace,
            replicas: other.options.replicas,
            ..TableOptions::default()
        })
    }

    fn shard_by(&self, options: &Options, columns: &[Column]) -> Result<Option<ShardBy>> {
        let rule = options.text("shard_by");
        let parts = rule.and_then(|rule| rule.trim().strip_suffix(')')?.split_once('('));
        let (method, names) = parts.map_or((String::new(), ""), |(method, names)| {
            (method.trim().to_lowercase(), names)
        });
        if let Some(rule) = rule.filter(|_| !matches!(method.as_str(), "hash" | "range" | "list")) {
            return Err(error!(
                INVALID_PARAMETER_VALUE,
                "invalid value for option \"shard_by\": {rule}"
            )
            .with_hint("Write hash(columns), range(columns) or list(column)."));
        }
        for (name, needed) in SHARD_OPTIONS {
            if options.text(name).is_some() && method != needed {
                bail!(
                    INVALID_PARAMETER_VALUE,
                    "option \"{name}\" needs shard_by = '{needed}(...)'"
                );
            }
            if options.text(name).is_some() && options.text("colocate_with").is_some() {
                bail!(
                    INVALID_PARAMETER_VALUE,
                    "option \"{name}\" cannot be used with \"colocate_with\""
                );
            }
        }
        if rule.is_none() {
            return Ok(None);
        }
        let keys = option_columns("shard_by", names, columns)?;
        let method = match method.as_str() {
            "hash" => {
                let shards = options.bounded("shards", 1, MAX_SHARDS as i64)?;
                ShardMethod::Hash {
                    shards: shards.map_or(DEFAULT_HASH_SHARDS, |count| count as u32),
                }
            }
            "range" => self.ranges(options.text("split_at"), keys[0])?,
            _ if keys.len() == 1 => self.lists(options.text("shard_values"), keys[0])?,
            _ => bail!(
                INVALID_PARAMETER_VALUE,
                "shard_by = 'list(...)' takes one column"
            ),
        };
        Ok(Some(ShardBy {
            columns: keys.iter().map(|column| column.id).collect(),
            method,
        }))
    }

    fn ranges(&self, list: Option<&str>, column: &Column) -> Result<ShardMethod> {
        let split_at = list.map_or(Ok(Vec::new()), |list| self.listed_values(list, column))?;
        check_shard_count(split_at.len() + 1)?;
        if !split_at.is_sorted_by(|left, right| left < right) {
            bail!(
                INVALID_PARAMETER_VALUE,
                "the values of option \"split_at\" must rise"
            );
        }
        Ok(ShardMethod::Range { split_at })
    }

    fn lists(&self, groups: Option<&str>, column: &Column) -> Result<ShardMethod> {
        let groups = groups
            .iter()
            .flat_map(|groups| groups.split(';'))
            .collect_vec();
        check_shard_count(groups.len() + 1)?;
        let mut values = Vec::new();
        for (number, group) in (0..).zip(&groups) {
            let listed = self.listed_values(group, column)?;
            values.extend(listed.into_iter().map(|value| (value, number)));
        }
        values.sort();
        if !values.is_sorted_by(|(left, _), (right, _)| left < right) {
            bail!(
                INVALID_PARAMETER_VALUE,
                "option \"shard_values\" has a value more than once"
            );
        }
        Ok(ShardMethod::List {
            values,
            rest: groups.len() as u16,
        })
    }

    fn listed_values(&self, list: &str, column: &Column) -> Result<Vec<Value>> {
        list.split(',')
            .map(|value| text::parse(value.trim(), column.ty, &self.format))
            .collect()
    }

    /// Equal keys fall in the same shard only if the two rules have one method and the same types.
    fn colocated_table(
        &mut self,
        name: &str,
        rule: Option<ShardBy>,
        columns: &[Column],
    ) -> Result<(ShardBy, Arc<Table>)> {
        let name = QualifiedName::from_parts(parse_qualified_name(name)?, Position::default());
        let name = name.ok_or_else(|| error!(INVALID_NAME, "invalid name syntax"))?;
        let Relation::Table(other) = self.relation(&name).map_err(unlocated)? else {
            bail!(WRONG_OBJECT_TYPE, "\"{}\" is not a table", name.name);
        };
        let (Some(ours), Some(theirs)) = (rule, &other.options.shard_by) else {
            bail!(
                INVALID_PARAMETER_VALUE,
                "option \"colocate_with\" needs \"shard_by\" on both tables"
            );
        };
        if std::mem::discriminant(&ours.method) != std::mem::discriminant(&theirs.method)
            || key_kinds(&ours, columns) != key_kinds(theirs, &other.columns)
        {
            bail!(
                INVALID_PARAMETER_VALUE,
                "table \"{}\" is sharded by another method or by other types",
                other.name
            );
        }
        let rule = ShardBy {
            columns: ours.columns,
            method: theirs.method.clone(),
        };
        Ok((rule, other.clone()))
    }
}

fn check_shard_count(shards: usize) -> Result<()> {
    if shards > MAX_SHARDS {
        bail!(
            INVALID_PARAMETER_VALUE,
            "a table can start with at most {MAX_SHARDS} shards"
        );
    }
    Ok(())
}

/// All integers encode alike, and so do `text` and `varchar`.
fn key_kinds(rule: &ShardBy, columns: &[Column]) -> Vec<(Kind, bool)> {
    let types = (rule.columns.iter())
        .filter_map(|id| columns.iter().find(|column| column.id == *id))
        .map(|column| column.ty);
    types
        .map(|ty| match ty.kind {
            kind if kind.is_integer() => (Kind::Int8, ty.array),
            Kind::Varchar => (Kind::Text, ty.array),
            kind => (kind, ty.array),
        })
        .collect()
}
