//! Parsing and binding against a small catalog. What the plans compute is tested in SQL.

mod fuzz;
mod limits;
mod names;
mod refusals;
mod statements;

use std::sync::Arc;

use albireo_schema::{Catalog, Check, Database, Index, Namespace, Relation, Role, Table, View};
use albireo_types::{DataspaceId, FormatSettings, Oid, Result, StorageId, Type};
use itertools::Itertools;

use crate::plan::Query;
use crate::{BindContext, Bound, CreateTable, Ddl, Statement};

struct Fixture {
    catalog: Catalog,
    next_oid: Oid,
}

impl Fixture {
    fn new() -> Self {
        let owner = Role::SUPERUSER;
        let mut catalog = Catalog::new(Database {
            oid: 5,
            name: "postgres".to_owned(),
            owner,
            dataspace: DataspaceId(1),
        });
        for (oid, name) in [
            (Namespace::PG_CATALOG, "pg_catalog"),
            (Namespace::PUBLIC, "public"),
        ] {
            catalog.put_namespace(Namespace {
                oid,
                name: name.to_owned(),
                owner,
            });
        }
        let mut fixture = Self {
            catalog,
            next_oid: 20_000,
        };
        fixture.create(
            "CREATE TABLE t (id int PRIMARY KEY, a int, b text, c varchar(5),
               d numeric(6,2), e date, g int[])",
        );
        fixture.create(
            "CREATE TABLE u (id bigint PRIMARY KEY, a int DEFAULT 7 CHECK (a > 0), z text UNIQUE)",
        );
        fixture
    }

    fn bind_with(&self, sql: &str, parameter_types: &[Option<Type>]) -> Result<Bound> {
        let context = BindContext {
            catalog: &self.catalog,
            search_path: &["public".to_owned()],
            user: "postgres",
            format: &FormatSettings::default(),
            parameter_types,
        };
        crate::bind(&crate::parse(sql)?[0], &context)
    }

    fn bind(&self, sql: &str) -> Result<Bound> {
        self.bind_with(sql, &[])
    }

    #[track_caller]
    fn statement(&self, sql: &str) -> Statement {
        self.bind(sql)
            .unwrap_or_else(|error| panic!("{sql}: {error:?}"))
            .statement
    }

    #[track_caller]
    fn query(&self, sql: &str) -> Query {
        match self.statement(sql) {
            Statement::Query(query) => *query,
            other => panic!("not a query: {other:?}"),
        }
    }

    #[track_caller]
    fn ddl(&self, sql: &str) -> Ddl {
        match self.statement(sql) {
            Statement::Ddl(ddl) => *ddl,
            other => panic!("not DDL: {other:?}"),
        }
    }

    /// The result's columns, as `name type`.
    #[track_caller]
    fn columns(&self, sql: &str) -> String {
        let columns = self.query(sql).columns.unwrap();
        columns
            .iter()
            .map(|column| format!("{} {}", column.name, column.ty))
            .join(", ")
    }

    /// The SQLSTATE, or "ok".
    fn outcome(&self, sql: &str) -> String {
        self.bind(sql)
            .map_or_else(|error| error.state.as_str().to_owned(), |_| "ok".to_owned())
    }

    fn oid(&mut self) -> Oid {
        self.next_oid += 1;
        self.next_oid
    }

    #[track_caller]
    fn create(&mut self, sql: &str) {
        let ddl = self.ddl(sql);
        self.apply(ddl);
    }

    fn apply(&mut self, ddl: Ddl) {
        let relation = match ddl {
            Ddl::CreateTable(table) => Relation::Table(Arc::new(self.table(*table))),
            Ddl::CreateView {
                name,
                columns,
                query,
                ..
            } => Relation::View(Arc::new(View {
                oid: self.oid(),
                namespace: name.namespace,
                name: name.name,
                owner: Role::SUPERUSER,
                version: 1,
                columns,
                query,
            })),
            other => panic!("the fixture cannot apply {other:?}"),
        };
        self.catalog.put_relation(relation);
    }

    fn table(&mut self, create: CreateTable) -> Table {
        let name = create.name.name;
        let indexes = create
            .indexes
            .into_iter()
            .enumerate()
            .map(|(number, index)| Index {
                oid: self.oid(),
                name: format!("{name}_{number}"),
                storage: StorageId(0),
                keys: index.keys,
                role: index.role,
                nulls_distinct: index.nulls_distinct,
                global: index.global,
            });
        let indexes = indexes.collect();
        let checks = create.checks.into_iter().map(|check| Check {
            oid: self.oid(),
            name: format!("{name}_check"),
            condition: check.condition,
        });
        Table {
            checks: checks.collect(),
            oid: self.oid(),
            namespace: create.name.namespace,
            name,
            owner: Role::SUPERUSER,
            version: 1,
            dataspace: DataspaceId(1),
            storage: StorageId(0),
            width: create.columns.len() as u16,
            columns: create.columns.into_iter().map(|new| new.column).collect(),
            indexes,
            options: create.options,
        }
    }
}

/// Each line is an outcome and a statement. A `^` marks where the error must point.
#[track_caller]
fn check_outcomes(cases: &str) {
    let fixture = Fixture::new();
    for case in cases.trim().lines() {
        let (expected, marked) = case.trim().split_once(' ').unwrap();
        let sql = marked.replace('^', "");
        assert_eq!(fixture.outcome(&sql), expected, "{sql}");
        if let Some(mark) = marked.chars().position(|character| character == '^') {
            assert_eq!(
                fixture.bind(&sql).unwrap_err().position,
                Some(mark + 1),
                "{sql}"
            );
        }
    }
}
