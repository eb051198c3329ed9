//! Random tables, and random changes to their rows and their schema.

use super::answer::Statement;
use super::domains::{DOMAINS, domain};
use super::generator::{Column, Generator, Table, list};

/// Each must occur in a statement that succeeds.
pub const CONSTRUCTS: &str = "\
    INSERT; INSERT SELECT; ON CONFLICT; RETURNING; UPDATE; UPDATE FROM; DELETE; TRUNCATE; ADD COLUMN; \
    CREATE INDEX; DROP INDEX; CREATE TABLE AS; ANALYZE";

/// The first table has every domain, and the last has no primary key.
const TABLES: [(&str, usize); 3] = [("alpha", 90), ("extra.beta", 50), ("gamma", 25)];
const MAX_COLUMNS: usize = 50;

impl Generator {
    pub fn set_up(&mut self) -> Vec<String> {
        let mut statements = vec!["CREATE SCHEMA extra".to_owned()];
        for (position, (name, rows)) in TABLES.into_iter().enumerate() {
            let domains = DOMAINS.iter().filter(|_| position == 0 || self.chance(60));
            let mut columns: Vec<Column> = domains
                .map(|domain| Column {
                    sql: format!("{}_", domain.name),
                    domain,
                })
                .collect();
            columns.insert(
                0,
                Column {
                    sql: "k".to_owned(),
                    domain: domain("small"),
                },
            );
            let definitions = columns.iter().map(|column| self.column_definition(column));
            let definitions = list(definitions);
            let table = Table {
                name: name.to_owned(),
                columns,
                has_primary_key: position < 2,
            };

            let id = ["integer PRIMARY KEY", "integer", "integer NOT NULL UNIQUE"][position];
            statements.push(format!(
                "CREATE TABLE {name} (id {id}, {definitions}, CHECK (k <> 13))"
            ));
            statements.push(self.insert_values(&table, rows));
            self.schema.tables.push(table);
        }
        statements.push("ALTER TABLE extra.beta ADD PRIMARY KEY (id)".to_owned());

        let base = self.schema.tables[0].clone();
        let columns = [&base.columns[..1], &self.some_of(&base.columns[1..], 12)].concat();
        statements.push(format!(
            "CREATE VIEW odd AS SELECT id, {} FROM alpha WHERE id % 2 = 1",
            list(&columns)
        ));
        self.schema.views.push(Table {
            name: "odd".to_owned(),
            columns,
            has_primary_key: false,
        });

        let counters = "n serial, m bigint GENERATED ALWAYS AS IDENTITY, note text NOT NULL";
        statements.push(format!("CREATE TABLE journal ({counters})"));
        statements
    }

    fn column_definition(&mut self, column: &Column) -> String {
        let default = self.value(column.domain, 50);
        format!(
            "{} {} DEFAULT {default}",
            column.sql, column.domain.sql_type
        )
    }

    /// A row id that has been given out, though not always in the table at hand.
    pub fn some_id(&mut self) -> usize {
        1 + self.below(self.last_id)
    }

    fn values(&mut self, table: &Table, ids: impl Iterator<Item = usize>) -> String {
        // Runs without nulls give segments without a null mask.
        let null_percent = self.pick(&[0, 10, 10, 30]);
        let rows = ids.map(|id| {
            let values = table.columns.iter().map(|column| match self.chance(5) {
                true => "DEFAULT".to_owned(),
                false => self.value(column.domain, null_percent),
            });
            format!("({id}, {})", list(values))
        });
        format!("INSERT INTO {} AS t VALUES {}", table.name, list(rows))
    }

    fn insert_values(&mut self, table: &Table, rows: usize) -> String {
        self.last_id += rows;
        self.values(table, self.last_id + 1 - rows..=self.last_id)
    }

    pub fn change(&mut self) -> Statement {
        let position = self.below(self.schema.tables.len());
        let table = self.schema.tables[position].clone();
        let sql = match self.below(40) {
            0..28 => self.row_change(&table),
            28 | 29 if table.columns.len() < MAX_COLUMNS => {
                let column = Column {
                    sql: self.fresh_name("added"),
                    domain: self.any_domain(),
                };
                let definition = self.column_definition(&column);
                self.schema.tables[position].columns.push(column);
                format!(
                    "ALTER TABLE {} {} {definition}",
                    table.name,
                    self.uses("ADD COLUMN")
                )
            }
            30..34 => self.create_index(&table),
            34 | 35 if !self.schema.indexes.is_empty() => {
                format!(
                    "{} {}",
                    self.uses("DROP INDEX"),
                    self.schema.indexes.remove(0)
                )
            }
            36 => {
                let last = self.schema.tables[2].clone();
                format!(
                    "{} {}; {}",
                    self.uses("TRUNCATE"),
                    last.name,
                    self.insert_values(&last, 20)
                )
            }
            37 => self.create_table_as(),
            38 => format!(
                "SET TimeZone = '{}'",
                self.one_of("UTC; America/New_York; Asia/Kolkata")
            ),
            _ => format!("{} {}", self.uses("ANALYZE"), table.name),
        };
        Statement::new(sql)
    }

    fn row_change(&mut self, table: &Table) -> String {
        let (name, scope) = (&table.name, table.columns_as("t"));
        let sql = match self.below(14) {
            0..3 => {
                self.uses("INSERT");
                let rows = 1 + self.below(8);
                self.insert_values(table, rows)
            }
            3 => self.insert_select(table),
            4 | 5 if table.has_primary_key => self.upsert(table),
            6 => {
                let note = self.value(domain("text"), 20);
                return format!("INSERT INTO journal (note) VALUES ({note}) RETURNING *");
            }
            7..10 => {
                let (condition, share) = (self.condition(&scope, 2), self.below(6));
                let delete = self.uses("DELETE");
                format!("{delete} FROM {name} t WHERE t.id % 6 = {share} AND {condition}")
            }
            11 if self.chance(50) => {
                let (id, other) = (self.some_id(), self.pick(&self.schema.tables.clone()).name);
                let moved = format!(
                    "UPDATE {name} t SET id = {} WHERE t.id = {id}",
                    self.last_id + 1
                );
                self.last_id += 1;
                let join = format!("o.k = t.k AND t.id BETWEEN {id} AND {id} + 3");
                self.pick(&[
                    moved,
                    format!("DELETE FROM {name} t USING {other} o WHERE {join}"),
                ])
            }
            12 if self.chance(30) => {
                let (assignments, id) = (self.assignments(table, &scope), self.some_id());
                let update = format!("UPDATE {name} t SET {assignments} WHERE t.id % 9 = {id} % 9");
                let read = format!("SELECT * FROM changed JOIN {name} USING (id)");
                return format!("WITH changed AS ({update} RETURNING t.id, t.k) {read}");
            }
            10 => {
                self.uses("UPDATE FROM");
                let other = self.pick(&self.schema.tables.clone());
                let assignments = self.assignments(table, &other.columns_as("o"));
                let join = format!("o.id = t.id + {}", self.below(100));
                format!(
                    "UPDATE {name} t SET {assignments} FROM {} o WHERE {join}",
                    other.name
                )
            }
            _ => {
                let (assignments, condition) =
                    (self.assignments(table, &scope), self.condition(&scope, 2));
                let limit = format!("t.id % 4 = {}", self.below(4));
                format!(
                    "{} {name} t SET {assignments} WHERE {limit} AND {condition}",
                    self.uses("UPDATE")
                )
            }
        };
        if !self.chance(40) {
            return sql;
        }
        format!(
            "{sql} {} t.id, {}",
            self.uses("RETURNING"),
            self.any_expression(&scope, 1).sql
        )
    }

    /// Copies and constants, so that values stay within their domains.
    fn assignments(&mut self, table: &Table, scope: &[Column]) -> String {
        let columns = self.some_of(&table.columns, 4);
        list(columns.iter().map(|column| match column.domain.name {
            "small" => format!(
                "{} = {} % 14",
                column.sql,
                self.expression(column.domain, scope, 1)
            ),
            _ => format!(
                "{} = {}",
                column.sql,
                self.expression(column.domain, scope, 0)
            ),
        }))
    }

    fn insert_select(&mut self, table: &Table) -> String {
        const ROWS: usize = 6;
        self.uses("INSERT SELECT");
        let source = self.pick(&self.schema.tables.clone());
        let scope = source.columns_as("s");
        let items = list(
            table
                .columns
                .iter()
                .map(|column| self.expression(column.domain, &scope, 0)),
        );
        let id = format!("{} + row_number() OVER (ORDER BY s.id)", self.last_id);
        self.last_id += ROWS;
        let clauses = format!("FROM {} s WHERE {}", source.name, self.condition(&scope, 1));
        format!(
            "INSERT INTO {} AS t SELECT {id}, {items} {clauses} ORDER BY 1 LIMIT {ROWS}",
            table.name
        )
    }

    fn upsert(&mut self, table: &Table) -> String {
        let first = self.some_id();
        let insert = self.values(table, first..=self.last_id.min(first + 3));
        let both = [table.columns_as("t"), table.columns_as("excluded")].concat();
        let action = match self.below(5) {
            // Breaks the primary key if an id is taken.
            0 => return insert,
            1 => "DO NOTHING".to_owned(),
            _ => format!(
                "(id) DO UPDATE SET {} WHERE {}",
                self.assignments(table, &both),
                self.condition(&both, 1)
            ),
        };
        format!("{insert} {} {action}", self.uses("ON CONFLICT"))
    }

    fn create_index(&mut self, table: &Table) -> String {
        self.uses("CREATE INDEX");
        let columns = self.some_of(&table.columns[..table.columns.len().min(22)], 3);
        let mut keys = list(
            columns
                .iter()
                .map(|key| format!("{} {}", key.sql, self.one_of("; ; DESC"))),
        );
        let unique = if self.chance(25) { "UNIQUE" } else { "" };
        if !unique.is_empty() {
            keys += ", id";
        }
        let name = self.fresh_name("index");
        let schema = table
            .name
            .split_once('.')
            .map_or("public", |(schema, _)| schema);
        self.schema.indexes.push(format!("{schema}.{name}"));
        format!("CREATE {unique} INDEX {name} ON {} ({keys})", table.name)
    }

    /// Replaces the one table that is a copy of another.
    fn create_table_as(&mut self) -> String {
        self.uses("CREATE TABLE AS");
        self.schema.tables.truncate(TABLES.len());
        let source = self.pick(&self.schema.tables.clone());
        let name = self.fresh_name("copy");
        let sql = format!(
            "CREATE TABLE {name} AS SELECT * FROM {} ORDER BY id DESC LIMIT 30",
            source.name
        );
        self.schema.tables.push(Table {
            name,
            has_primary_key: false,
            ..source
        });
        sql
    }
}
