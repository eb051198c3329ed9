//! `CREATE`, `ALTER`, `DROP` and `TRUNCATE`.

use albireo_types::{Error, Result};
use sqlparser::tokenizer::Token;

use super::reader::Reader;
use super::syntax::{
    AlterAction, Column, ColumnProperty, Constraint, ConstraintKind, CreateIndex, CreateTable, Ddl,
    Name, ObjectKind, Setting, SettingValue, TableContents,
};
use super::words::Words;
use crate::position::bail;

/// What may follow `CREATE`, `ALTER` or `DROP` in PostgreSQL, apart from the kinds that we have.
#[rustfmt::skip]
const OTHER_OBJECTS: &[&str] = &[
    "access method", "aggregate", "cast", "collation", "constraint trigger", "conversion", "database",
    "default conversion", "default privileges", "domain", "event trigger", "extension",
    "foreign data wrapper", "foreign table", "function", "global temp", "global temporary", "group",
    "language", "large object", "local temp", "local temporary", "materialized view", "operator",
    "owned", "policy", "procedural language", "procedure", "property graph", "publication",
    "recursive view", "role", "routine", "rule", "server", "statistics", "subscription", "system",
    "tablespace", "temp", "temporary", "text search", "transform", "trigger", "trusted", "type",
    "unlogged", "user",
];

#[rustfmt::skip]
const OTHER_TABLE_ACTIONS: &[&str] = &[
    "alter constraint", "attach partition", "cluster on", "detach partition", "disable", "enable",
    "force row level security", "inherit", "no force", "no inherit", "not of", "of", "owner to",
    "rename", "replica identity", "set", "validate constraint",
];

impl Reader<'_> {
    pub fn ddl(&mut self) -> Result<Ddl> {
        if self.eat("create") {
            self.create()
        } else if self.eat("alter") {
            self.refuse("ALTER", OTHER_OBJECTS)?;
            self.refuse(
                "ALTER",
                &["index", "schema", "sequence", "view", "table all in"],
            )?;
            self.require("table")?;
            let (if_exists, name) = (self.eat("if exists"), self.table_name()?);
            Ok(Ddl::AlterTable {
                name,
                if_exists,
                actions: self.list(Self::alter_action)?,
            })
        } else if self.eat("drop") {
            self.drop_objects()
        } else {
            self.require("truncate")?;
            self.eat("table");
            let tables = self.list(Self::table_name)?;
            let restart = self.choose(&[("restart identity", true), ("continue identity", false)]);
            // It cascades only along foreign keys, and there are none.
            self.cascade();
            Ok(Ddl::Truncate {
                tables,
                restart_identity: restart == Some(true),
            })
        }
    }

    fn cascade(&mut self) -> bool {
        self.choose(&[("cascade", true), ("restrict", false)]) == Some(true)
    }

    fn drop_objects(&mut self) -> Result<Ddl> {
        self.refuse("DROP", OTHER_OBJECTS)?;
        self.refuse("DROP", &["index concurrently"])?;
        let kind = self.choose(&[
            ("schema", ObjectKind::Schema),
            ("table", ObjectKind::Table),
            ("index", ObjectKind::Index),
            ("view", ObjectKind::View),
            ("sequence", ObjectKind::Sequence),
        ]);
        Ok(Ddl::Drop {
            kind: kind.ok_or_else(|| self.unexpected())?,
            if_exists: self.eat("if exists"),
            names: self.list(Self::qualified_name)?,
            cascade: self.cascade(),
        })
    }

    fn create(&mut self) -> Result<Ddl> {
        let or_replace = self.eat("or replace");
        self.refuse("CREATE", OTHER_OBJECTS)?;
        if or_replace || self.sees("view") {
            self.require("view")?;
            let (name, columns) = (self.qualified_name()?, self.optional_list(Self::name)?);
            self.refuse("CREATE VIEW ...", &["with"])?;
            self.require("as")?;
            let query = self.stored(Self::query)?;
            self.refuse(
                "",
                &[
                    "with check option",
                    "with local check option",
                    "with cascaded check option",
                ],
            )?;
            Ok(Ddl::CreateView {
                name,
                columns,
                query,
                or_replace,
            })
        } else if self.eat("table") {
            self.create_table().map(Ddl::CreateTable)
        } else if let Some(unique) = self.choose(&[("index", false), ("unique index", true)]) {
            self.create_index(unique).map(Ddl::CreateIndex)
        } else if self.eat("sequence") {
            let (if_not_exists, name) = (self.eat("if not exists"), self.qualified_name()?);
            Ok(Ddl::CreateSequence {
                name,
                options: self.sequence_options()?,
                if_not_exists,
            })
        } else {
            self.require("schema")?;
            let if_not_exists = self.eat("if not exists");
            self.refuse("CREATE SCHEMA", &["authorization"])?;
            let name = self.name()?;
            self.refuse("CREATE SCHEMA ...", &["authorization", "create", "grant"])?;
            Ok(Ddl::CreateSchema {
                name,
                if_not_exists,
            })
        }
    }

    fn create_table(&mut self) -> Result<CreateTable> {
        let (if_not_exists, name) = (self.eat("if not exists"), self.qualified_name()?);
        self.refuse("CREATE TABLE ...", &["of", "partition of"])?;
        let only_names = matches!(self.parser.token(1), Token::Word(_))
            && matches!(self.parser.token(2), Token::Comma | Token::RParen);
        if self.sees_token(&Token::LParen) && !only_names {
            let contents = self.parenthesized(Self::table_elements)?;
            let options = self.table_options()?;
            return Ok(CreateTable {
                name,
                if_not_exists,
                contents,
                options,
            });
        }
        let names = self.optional_list(Self::name)?;
        let options = self.table_options()?;
        self.require("as")?;
        self.refuse("CREATE TABLE AS", &["execute"])?;
        let query = Box::new(self.query()?);
        let with_data = self.choose(&[("with data", true), ("with no data", false)]) != Some(false);
        let contents = TableContents::Query {
            names,
            query,
            with_data,
        };
        Ok(CreateTable {
            name,
            if_not_exists,
            contents,
            options,
        })
    }

    fn table_options(&mut self) -> Result<Vec<Setting>> {
        self.refuse("CREATE TABLE ...", &["inherits", "partition by", "using"])?;
        let options = if self.eat("without oids") {
            Vec::new()
        } else {
            self.storage_options()?
        };
        self.refuse("CREATE TABLE ...", &["on commit", "tablespace"])?;
        Ok(options)
    }

    fn table_elements(&mut self) -> Result<TableContents> {
        let (mut columns, mut constraints) = (Vec::new(), Vec::new());
        if !self.sees_token(&Token::RParen) {
            self.list(|reader| {
                reader.refuse("CREATE TABLE ...", &["like"])?;
                match reader.table_constraint()? {
                    Some(constraint) => constraints.push(constraint),
                    None => columns.push(reader.column(&mut constraints)?),
                }
                Ok(())
            })?;
        }
        Ok(TableContents::Defined {
            columns,
            constraints,
        })
    }

    fn column(&mut self, constraints: &mut Vec<Constraint>) -> Result<Column> {
        let (name, ty) = (self.name()?, self.type_name()?);
        self.refuse("a column's", &["storage", "compression", "options"])?;
        let mut properties = Vec::new();
        loop {
            let at = self.position();
            let label = self.constraint_name()?;
            if let Some(kind) = self.constraint_kind(Some(&name))? {
                constraints.push(Constraint {
                    name: label,
                    kind,
                    at,
                });
            } else if let Some(property) = self.column_property()? {
                properties.push((property, at));
            } else if label.is_some() {
                return Err(self.unexpected());
            } else {
                return Ok(Column {
                    name,
                    ty,
                    properties,
                });
            }
        }
    }

    fn column_property(&mut self) -> Result<Option<ColumnProperty>> {
        let generated = [("generated always", true), ("generated by default", false)];
        let property = if let Some(not_null) = self.choose(&[("not null", true), ("null", false)]) {
            self.refuse("", &["no inherit"])?;
            ColumnProperty::NotNull(not_null)
        } else if self.eat("default") {
            ColumnProperty::Default(self.stored(Self::expr)?)
        } else if self.eat("collate") {
            ColumnProperty::Collate(self.qualified_name()?)
        } else if let Some(always) = self.choose(&generated) {
            self.require("as")?;
            if self.sees_token(&Token::LParen) {
                return Err(self.unsupported("a generated column"));
            }
            self.require("identity")?;
            let mut options = Vec::new();
            if self.sees_token(&Token::LParen) {
                options = self.parenthesized(Self::sequence_options)?;
            }
            ColumnProperty::Identity { always, options }
        } else {
            return Ok(None);
        };
        Ok(Some(property))
    }

    fn constraint_name(&mut self) -> Result<Option<String>> {
        self.eat("constraint")
            .then(|| Ok(self.name()?.text))
            .transpose()
    }

    fn table_constraint(&mut self) -> Result<Option<Constraint>> {
        let at = self.position();
        let name = self.constraint_name()?;
        if self.sees("exclude using")
            || (self.sees("exclude") && self.parser.token(1) == &Token::LParen)
        {
            return Err(self.unsupported("an exclusion constraint"));
        }
        self.refuse("the table constraint", &["not null"])?;
        match self.constraint_kind(None)? {
            Some(kind) => Ok(Some(Constraint { name, kind, at })),
            None if name.is_some() => Err(self.unexpected()),
            None => Ok(None),
        }
    }

    /// A check or a key, of one column or of the table.
    fn constraint_kind(&mut self, column: Option<&Name>) -> Result<Option<ConstraintKind>> {
        if self.sees("references") || self.sees("foreign key") {
            return Err(self.unsupported("a foreign key"));
        }
        let kind = if self.eat("check") {
            ConstraintKind::Check(self.parenthesized(|reader| reader.stored(Self::expr))?)
        } else if let Some(primary) = self.choose(&[("primary key", true), ("unique", false)]) {
            let nulls_distinct = primary || self.nulls_distinct();
            self.refuse("", &["using index"])?;
            let columns = match column {
                Some(column) => vec![column.clone()],
                None => self.parenthesized(|reader| {
                    let columns = reader.list(Self::name)?;
                    reader.refuse("", &["without overlaps"]).map(|()| columns)
                })?,
            };
            self.refuse("", &["include"])?;
            ConstraintKind::Key {
                primary,
                columns,
                nulls_distinct,
                options: self.storage_options()?,
            }
        } else {
            return Ok(None);
        };
        while self.eat_any(&["not deferrable", "initially immediate", "enforced"]) {}
        self.refuse(
            "a constraint with",
            &[
                "deferrable",
                "initially deferred",
                "not valid",
                "not enforced",
                "no inherit",
                "using index",
            ],
        )?;
        Ok(Some(kind))
    }

    fn nulls_distinct(&mut self) -> bool {
        self.choose(&[("nulls distinct", true), ("nulls not distinct", false)]) != Some(false)
    }

    fn sequence_options(&mut self) -> Result<Vec<Setting>> {
        let valued = [
            ("increment by", "increment"),
            ("increment", "increment"),
            ("start with", "start"),
            ("start", "start"),
            ("minvalue", "minvalue"),
            ("maxvalue", "maxvalue"),
            ("cache", "cache"),
        ];
        let mut options = Vec::new();
        loop {
            let at = self.position();
            self.refuse(
                "the sequence option",
                &["owned by", "restart", "sequence name", "logged", "unlogged"],
            )?;
            let (name, value) = if let Some(name) = self.choose(&valued) {
                (
                    name,
                    SettingValue::Text(self.signed_number().ok_or_else(|| self.unexpected())?),
                )
            } else if let Some(name) =
                self.choose(&[("no minvalue", "minvalue"), ("no maxvalue", "maxvalue")])
            {
                (name, SettingValue::Absent)
            } else if let Some(cycle) = self.choose(&[("cycle", true), ("no cycle", false)]) {
                ("cycle", SettingValue::Text(cycle.to_string()))
            } else if self.eat("as") {
                ("as", SettingValue::Type(self.type_name()?))
            } else {
                return Ok(options);
            };
            options.push(Setting {
                name: Name {
                    text: name.to_owned(),
                    at,
                },
                value,
            });
        }
    }

    fn create_index(&mut self, unique: bool) -> Result<CreateIndex> {
        self.refuse("CREATE INDEX", &["concurrently"])?;
        let if_not_exists = self.eat("if not exists");
        let name = (if_not_exists || !self.sees("on"))
            .then(|| self.name())
            .transpose()?;
        self.require("on")?;
        let table = self.table_name()?;
        let method = self.eat("using").then(|| self.name()).transpose()?;
        let keys = self.parenthesized(|reader| {
            reader.list(|reader| {
                let key = reader.sort_item()?;
                match reader.parser.token(0) {
                    Token::Word(_) => Err(reader.unsupported("an operator class")),
                    _ => Ok(key),
                }
            })
        })?;
        self.refuse("CREATE INDEX ...", &["include"])?;
        let (nulls_distinct, options) = (self.nulls_distinct(), self.storage_options()?);
        self.refuse("CREATE INDEX ...", &["tablespace", "where"])?;
        Ok(CreateIndex {
            name,
            if_not_exists,
            table,
            method,
            keys,
            unique,
            nulls_distinct,
            options,
        })
    }

    fn alter_action(&mut self) -> Result<AlterAction> {
        if self.parser.token(1) == &Token::LParen && matches!(self.word(), "set" | "reset") {
            let (mut set, mut reset) = (Vec::new(), Vec::new());
            if self.eat("set") {
                set = self.optional_list(Self::storage_option)?;
            } else {
                self.require("reset")?;
                reset = self.optional_list(Self::option_name)?;
            }
            return Ok(AlterAction::Options { set, reset });
        }
        self.refuse("ALTER TABLE ...", OTHER_TABLE_ACTIONS)?;
        if self.eat("add") {
            if let Some(constraint) = self.table_constraint()? {
                return Ok(AlterAction::AddConstraint(constraint));
            }
            self.eat("column");
            let if_not_exists = self.eat("if not exists");
            let mut constraints = Vec::new();
            let column = self.column(&mut constraints)?;
            return Ok(AlterAction::AddColumn {
                column,
                constraints,
                if_not_exists,
            });
        }
        if self.eat("drop constraint") {
            let (if_exists, name) = (self.eat("if exists"), self.name()?);
            // Only a foreign key could depend on it.
            self.cascade();
            return Ok(AlterAction::DropConstraint { name, if_exists });
        }
        if self.sees("drop") {
            return Err(Error::unsupported("ALTER TABLE ... DROP COLUMN"));
        }
        self.require("alter")?;
        self.eat("column");
        let column = self.name()?;
        if let Some(not_null) = self.choose(&[("set not null", true), ("drop not null", false)]) {
            Ok(AlterAction::SetNotNull(column, not_null))
        } else if self.eat("set default") {
            Ok(AlterAction::SetDefault(
                column,
                Some(self.stored(Self::expr)?),
            ))
        } else if self.eat("drop default") {
            Ok(AlterAction::SetDefault(column, None))
        } else if matches!(
            self.word(),
            "type" | "set" | "drop" | "add" | "reset" | "restart" | "options"
        ) {
            bail!(
                FEATURE_NOT_SUPPORTED,
                self.position(),
                "ALTER COLUMN can only set or drop a default or NOT NULL"
            )
        } else {
            Err(self.unexpected())
        }
    }
}
