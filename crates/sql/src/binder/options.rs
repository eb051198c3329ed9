//! The options of tables, indexes and sequences.

use albireo_schema::{Column, Compression, Relation, ShardBy, TableOptions};
use albireo_types::{ColumnId, Error, Kind, Result, Type, Value, text};
use itertools::Itertools;

use super::Binder;
use super::catalog::first_repeated;
use crate::parser::syntax::{QualifiedName, Setting, SettingValue};
use crate::parser::{parse_names, parse_qualified_name};
use crate::position::{Position, bail, error, unlocated};
use crate::statement::SequenceOptions;

const MAX_SHARDS: i64 = 4096;

/// Ours that are yet to come, and PostgreSQL's that steer machinery which we do not have.
#[rustfmt::skip]
const UNSUPPORTED_OPTIONS: &[&str] = &[
    "families", "versions", "ttl", "ttl_column", "history",
    "autovacuum_", "toast", "vacuum_", "parallel_workers", "log_autovacuum_min_duration", "oids",
    "user_catalog_table", "deduplicate_items",
];

/// The options of one statement, each named once.
struct Options<'a>(&'a [Setting]);

impl<'a> Options<'a> {
    /// Options of a table or an index, of which only `known` and `fillfactor` are allowed.
    fn storage(options: &'a [Setting], known: &[&str]) -> Result<Self> {
        if let Some(option) = first_repeated(options, |option| &option.name.text) {
            bail!(
                INVALID_PARAMETER_VALUE,
                "parameter \"{}\" specified more than once",
                option.name.text
            );
        }
        for name in options.iter().map(|option| option.name.text.as_str()) {
            if UNSUPPORTED_OPTIONS
                .iter()
                .any(|prefix| name.starts_with(prefix))
            {
                return Err(Error::unsupported(format!("the option \"{name}\"")));
            }
            if name != "fillfactor" && !known.contains(&name) {
                bail!(INVALID_PARAMETER_VALUE, "unrecognized parameter \"{name}\"");
            }
        }
        let options = Self(options);
        // It leaves room in a page for updates in place. Nothing is updated in place, so any value holds.
        options.bounded("fillfactor", 10, 100)?;
        Ok(options)
    }

    fn find(&self, name: &str) -> Option<&'a Setting> {
        self.0.iter().find(|option| option.name.text == name)
    }

    fn text(&self, name: &str) -> Option<&'a str> {
        self.find(name).map(written)
    }

    fn bounded(&self, name: &str, min: i64, max: i64) -> Result<Option<i64>> {
        let Some(text) = self.text(name) else {
            return Ok(None);
        };
        match text.trim().parse() {
            Ok(value) if (min..=max).contains(&value) => Ok(Some(value)),
            Ok(_) => Err(error!(
                INVALID_PARAMETER_VALUE,
                "value {text} out of bounds for option \"{name}\""
            )
            .with_detail(format!("Valid values are between \"{min}\" and \"{max}\"."))),
            Err(_) => bail!(
                INVALID_PARAMETER_VALUE,
                "invalid value for integer option \"{name}\": {text}"
            ),
        }
    }

    fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let Some(text) = self.text(name) else {
            return Ok(None);
        };
        let found = choices
            .iter()
            .find(|(choice, _)| choice.eq_ignore_ascii_case(text));
        found.map(|(_, value)| Some(*value)).ok_or_else(|| {
            let valid = choices
                .iter()
                .map(|(choice, _)| format!("\"{choice}\""))
                .join(", ");
            error!(
                INVALID_PARAMETER_VALUE,
                "invalid value for enum option \"{name}\": {text}"
            )
            .with_detail(format!("Valid values are {valid}."))
        })
    }
}

fn written(option: &Setting) -> &str {
    option.text().unwrap_or("true")
}

pub(super) fn index_is_global(options: &[Setting]) -> Result<bool> {
    let Some(text) = Options::storage(options, &["global"])?.text("global") else {
        return Ok(false);
    };
    text::parse_bool(text).ok_or_else(|| {
        error!(
            INVALID_PARAMETER_VALUE,
            "invalid value for boolean option \"global\": {text}"
        )
    })
}

impl Binder<'_> {
    pub(super) fn table_options(
        &mut self,
        list: &[Setting],
        columns: &[Column],
    ) -> Result<TableOptions> {
        let known = [
            "storage",
            "compression",
            "order_by",
            "dataspace",
            "shard_by",
            "shards",
            "split_at",
            "shard_values",
            "colocate_with",
        ];
        let options = Options::storage(list, &known)?;
        let compressions = [
            ("zstd", Compression::Zstd),
            ("lz4", Compression::Lz4),
            ("snappy", Compression::Snappy),
            ("gzip", Compression::Gzip),
            ("none", Compression::None),
        ];
        let column_copy = options
            .choice("storage", &[("hybrid", true), ("row", false)])?
            .unwrap_or(true);
        if let Some(name) = ["compression", "order_by"]
            .into_iter()
            .find(|name| !column_copy && options.find(name).is_some())
        {
            bail!(
                INVALID_PARAMETER_VALUE,
                "option \"{name}\" needs a column copy, which storage = 'row' turns off"
            );
        }
        let order_by = options
            .text("order_by")
            .map(|names| option_columns("order_by", names, columns))
            .transpose()?;
        let shard_by = self.shard_by(&options, columns)?;
        let colocated = options
            .text("colocate_with")
            .map(|name| self.colocated_table(name, shard_by.as_ref(), columns));
        Ok(TableOptions {
            column_copy,
            compression: options
                .choice("compression", &compressions)?
                .unwrap_or_default(),
            order_by: order_by
                .into_iter()
                .flatten()
                .map(|column| column.id)
                .collect(),
            colocate_with: colocated.transpose()?,
            shard_by,
            exclusive_dataspace: options
                .choice("dataspace", &[("shared", false), ("exclusive", true)])?
                == Some(true),
            written: list
                .iter()
                .map(|option| (option.name.text.clone(), written(option).to_owned()))
                .collect(),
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
        for (name, needed) in [
            ("shards", "hash"),
            ("split_at", "range"),
            ("shard_values", "list"),
        ] {
            if options.find(name).is_some() && method != needed {
                bail!(
                    INVALID_PARAMETER_VALUE,
                    "option \"{name}\" needs shard_by = '{needed}(...)'"
                );
            }
            if options.find(name).is_some() && options.find("colocate_with").is_some() {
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
        let ids = keys.iter().map(|column| column.id).collect();
        let values = |list: &str| -> Result<Vec<Value>> {
            list.split(',')
                .map(|value| text::parse(value.trim(), keys[0].ty, &self.format))
                .collect()
        };
        Ok(Some(match method.as_str() {
            "hash" => ShardBy::Hash {
                columns: ids,
                shards: options
                    .bounded("shards", 1, MAX_SHARDS)?
                    .map(|count| count as u32),
            },
            "range" => {
                let split_at = options
                    .text("split_at")
                    .map(values)
                    .transpose()?
                    .unwrap_or_default();
                if !split_at.is_sorted_by(|left, right| left < right) {
                    bail!(
                        INVALID_PARAMETER_VALUE,
                        "the values of option \"split_at\" must rise"
                    );
                }
                ShardBy::Range {
                    columns: ids,
                    split_at,
                }
            }
            _ => {
                let [column] = keys.as_slice() else {
                    bail!(
                        INVALID_PARAMETER_VALUE,
                        "shard_by = 'list(...)' takes one column"
                    );
                };
                let groups = options
                    .text("shard_values")
                    .into_iter()
                    .flat_map(|groups| groups.split(';'));
                let groups: Vec<_> = groups.map(values).collect::<Result<_>>()?;
                if !groups.iter().flatten().all_unique() {
                    bail!(
                        INVALID_PARAMETER_VALUE,
                        "option \"shard_values\" has a value more than once"
                    );
                }
                ShardBy::List {
                    column: column.id,
                    groups,
                }
            }
        }))
    }

    /// Equal keys fall in the same shard only if the two rules have one method and the same types.
    fn colocated_table(
        &mut self,
        name: &str,
        rule: Option<&ShardBy>,
        columns: &[Column],
    ) -> Result<u32> {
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
        if std::mem::discriminant(ours) != std::mem::discriminant(theirs)
            || key_kinds(ours, columns) != key_kinds(theirs, &other.columns)
        {
            bail!(
                INVALID_PARAMETER_VALUE,
                "table \"{}\" is sharded by another method or by other types",
                other.name
            );
        }
        Ok(other.oid)
    }

    /// `column` is the type of the serial or identity column that the sequence is for.
    pub(super) fn sequence_options(
        &self,
        list: &[Setting],
        column: Option<Type>,
    ) -> Result<SequenceOptions> {
        let options = Options(list);
        let conflict =
            first_repeated(list, |option| &option.name.text).or(column.and(options.find("as")));
        if let Some(option) = conflict {
            bail!(
                SYNTAX_ERROR,
                option.name.at,
                "conflicting or redundant options"
            );
        }
        let ty = match options.find("as").map(|option| &option.value) {
            Some(SettingValue::Type(name)) => self.named_type(name)?,
            _ => column.unwrap_or(Type::INT8),
        };
        let highest = match ty {
            Type::INT2 => i16::MAX.into(),
            Type::INT4 => i32::MAX.into(),
            Type::INT8 => i64::MAX,
            _ => {
                let noun = if column.is_some() {
                    "identity column"
                } else {
                    "sequence"
                };
                bail!(
                    INVALID_PARAMETER_VALUE,
                    "{noun} type must be smallint, integer, or bigint"
                );
            }
        };
        let lowest = -highest - 1;
        let number = |name| match options.find(name).map(|option| &option.value) {
            Some(SettingValue::Text(digits)) => {
                text::parse(digits, Type::INT8, &self.format).map(|value| value.as_int())
            }
            _ => Ok(None),
        };
        let increment = number("increment")?.unwrap_or(1);
        let min = number("minvalue")?.unwrap_or(if increment > 0 { 1 } else { lowest });
        let max = number("maxvalue")?.unwrap_or(if increment > 0 { highest } else { -1 });
        let start = number("start")?.unwrap_or(if increment > 0 { min } else { max });
        // Values are reserved in blocks whatever the cache, which promises nothing that this would break.
        let cache = number("cache")?.unwrap_or(1);
        let problem = if increment == 0 {
            "INCREMENT must not be zero".to_owned()
        } else if !(lowest..=highest).contains(&max) {
            format!("MAXVALUE ({max}) is out of range for sequence data type {ty}")
        } else if !(lowest..=highest).contains(&min) {
            format!("MINVALUE ({min}) is out of range for sequence data type {ty}")
        } else if min >= max {
            format!("MINVALUE ({min}) must be less than MAXVALUE ({max})")
        } else if start < min {
            format!("START value ({start}) cannot be less than MINVALUE ({min})")
        } else if start > max {
            format!("START value ({start}) cannot be greater than MAXVALUE ({max})")
        } else if cache < 1 {
            format!("CACHE ({cache}) must be greater than zero")
        } else {
            return Ok(SequenceOptions {
                ty,
                start,
                increment,
                min,
                max,
                cycle: options.text("cycle") == Some("true"),
            });
        };
        bail!(INVALID_PARAMETER_VALUE, "{problem}")
    }
}

fn option_columns<'c>(option: &str, names: &str, columns: &'c [Column]) -> Result<Vec<&'c Column>> {
    let names = parse_names(names).map_err(|_| {
        error!(
            INVALID_PARAMETER_VALUE,
            "option \"{option}\" must list columns, not \"{names}\""
        )
    })?;
    if let Some(name) = first_repeated(&names, |name| &name.text) {
        bail!(
            DUPLICATE_COLUMN,
            "column \"{}\" appears twice in option \"{option}\"",
            name.text
        );
    }
    let found = names.iter().map(|name| {
        let column = columns.iter().find(|column| column.name == name.text);
        column.ok_or_else(|| {
            error!(
                UNDEFINED_COLUMN,
                "column \"{}\" named in option \"{option}\" does not exist", name.text
            )
        })
    });
    found.collect()
}

/// All integers encode alike, and so do `text` and `varchar`.
fn key_kinds(rule: &ShardBy, columns: &[Column]) -> Vec<(Kind, bool)> {
    let ids: &[ColumnId] = match rule {
        ShardBy::Hash { columns, .. } | ShardBy::Range { columns, .. } => columns,
        ShardBy::List { column, .. } => std::slice::from_ref(column),
    };
    let types = ids
        .iter()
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
