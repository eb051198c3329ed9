//! The options of tables, indexes and sequences.

use albireo_schema::{Column, Compression, TableOptions};
use albireo_types::{Error, Result, Type, text};
use itertools::Itertools;

use super::Binder;
use super::catalog::first_repeated;
use super::sharding::{places_rows, supersedes};
use crate::parser::parse_names;
use crate::parser::syntax::{Name, Setting, SettingValue};
use crate::position::{Position, bail, error};
use crate::statement::SequenceOptions;

#[rustfmt::skip]
const TABLE_OPTIONS: &[&str] = &[
    "storage", "compression", "order_by",
    "dataspace", "replicas", "shard_by", "shards", "split_at", "shard_values", "colocate_with",
];

/// Ours that are yet to come, and PostgreSQL's that steer machinery which we do not have.
#[rustfmt::skip]
const UNSUPPORTED_OPTIONS: &[&str] = &[
    "families", "versions", "ttl", "ttl_column", "history",
    "autovacuum_", "toast", "vacuum_", "parallel_workers", "log_autovacuum_min_duration", "oids",
    "user_catalog_table", "deduplicate_items",
];

/// The options of one statement, each named once.
pub(super) struct Options<'a>(&'a [Setting]);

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

    pub fn text(&self, name: &str) -> Option<&'a str> {
        self.find(name).map(written)
    }

    pub fn bounded(&self, name: &str, min: i64, max: i64) -> Result<Option<i64>> {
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

    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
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

    /// Adds to `placement` what these options say of the column copy.
    fn with_column_copy(
        &self,
        placement: TableOptions,
        columns: &[Column],
    ) -> Result<TableOptions> {
        let compressions = [
            ("zstd", Compression::Zstd),
            ("lz4", Compression::Lz4),
            ("snappy", Compression::Snappy),
            ("gzip", Compression::Gzip),
            ("none", Compression::None),
        ];
        let column_copy = self
            .choice("storage", &[("hybrid", true), ("row", false)])?
            .unwrap_or(true);
        if let Some(name) = ["compression", "order_by"]
            .into_iter()
            .find(|name| !column_copy && self.find(name).is_some())
        {
            bail!(
                INVALID_PARAMETER_VALUE,
                "option \"{name}\" needs a column copy, which storage = 'row' turns off"
            );
        }
        let order_by = self
            .text("order_by")
            .map(|names| option_columns("order_by", names, columns))
            .transpose()?;
        Ok(TableOptions {
            column_copy,
            compression: self
                .choice("compression", &compressions)?
                .unwrap_or_default(),
            order_by: order_by
                .into_iter()
                .flatten()
                .map(|column| column.id)
                .collect(),
            written: (self.0.iter())
                .map(|option| (option.name.text.clone(), written(option).to_owned()))
                .collect(),
            ..placement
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
        let options = Options::storage(list, TABLE_OPTIONS)?;
        let placement = self.placement(&options, columns)?;
        options.with_column_copy(placement, columns)
    }

    /// A table's options after `SET` of some and `RESET` of others.
    pub(super) fn altered_options(
        &mut self,
        old: &TableOptions,
        (set, reset): (&[Setting], &[Name]),
        columns: &[Column],
    ) -> Result<TableOptions> {
        let changed = || set.iter().map(|option| &option.name).chain(reset);
        let kept = (old.written.iter())
            .filter(|(name, _)| !changed().any(|new| supersedes(&new.text, name)))
            .map(|(name, value)| (name.as_str(), value.as_str()));
        let new = set
            .iter()
            .map(|option| (option.name.text.as_str(), written(option)));
        let list = kept.chain(new).map(|(name, value)| Setting {
            name: Name {
                text: name.to_owned(),
                at: Position::default(),
            },
            value: SettingValue::Text(value.to_owned()),
        });
        let list = list.collect_vec();
        if changed().any(|name| places_rows(&name.text)) {
            return self.table_options(&list, columns);
        }
        // Names and values in the old text may mean something else under this session's settings.
        Options::storage(&list, TABLE_OPTIONS)?.with_column_copy(old.clone(), columns)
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

pub(super) fn option_columns<'c>(
    option: &str,
    names: &str,
    columns: &'c [Column],
) -> Result<Vec<&'c Column>> {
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
