//! Random FROM clauses: tables, views, derived tables and joins of them.

use super::domains::domain;
use super::generator::{Column, Generator, list};

pub struct Source {
    pub sql: String,
    /// At least one is `small`.
    pub columns: Vec<Column>,
    /// Together they tell its rows apart.
    pub ids: Vec<String>,
}

impl Source {
    fn extended(mut self, join: &str, right: Source) -> Self {
        self.sql = format!("{} {join}", self.sql);
        self.columns.extend(right.columns);
        self.ids.extend(right.ids);
        self
    }
}

fn small(sql: impl Into<String>) -> Column {
    Column {
        sql: sql.into(),
        domain: domain("small"),
    }
}

impl Generator {
    pub fn table_source(&mut self) -> Source {
        let table = if self.chance(10) {
            self.uses("view");
            self.pick(&self.schema.views.clone())
        } else {
            self.pick(&self.schema.tables.clone())
        };
        self.aliased(&table.name, &table.columns)
    }

    pub fn aliased(&mut self, relation: &str, columns: &[Column]) -> Source {
        let alias = self.fresh_name("r");
        let qualify = |column: &Column| Column {
            sql: format!("{alias}.{}", column.sql),
            ..*column
        };
        Source {
            sql: format!("{relation} {alias}"),
            columns: columns.iter().map(qualify).collect(),
            ids: vec![format!("{alias}.id")],
        }
    }

    /// A query that can stand for a table, and its columns after `id`. Derived tables nest inside it up
    /// to `depth`.
    pub fn table_query(&mut self, depth: usize) -> (String, Vec<Column>) {
        let shape = self.below(10);
        let grouped = shape < 4;
        let source = if grouped {
            self.source_within(depth)
        } else {
            self.simple_source(depth)
        };
        let key = small(self.column_of(domain("small"), &source.columns).unwrap());
        let mut items = self.several(3, |generator| match shape {
            _ if grouped => generator.aggregate(&source.columns, 0),
            4 => generator.window_call(&source),
            _ => generator.any_expression(&source.columns, 2),
        });
        items.push(key.clone());
        let columns = items.iter().enumerate();
        let columns = columns.map(|(position, item)| Column {
            sql: format!("c{position}"),
            ..*item
        });
        let columns: Vec<Column> = columns.collect();
        let named = std::iter::zip(&items, &columns)
            .map(|(item, name)| format!("{} AS {}", item.sql, name.sql));
        let tail = match shape {
            0 => format!(" GROUP BY {} HAVING count(*) > 1", key.sql),
            _ if grouped => format!(" GROUP BY {}", key.sql),
            5 => " ORDER BY 1 LIMIT 15".to_owned(),
            6 => {
                let other = self.table_source();
                let items = items
                    .iter()
                    .map(|item| self.expression(item.domain, &other.columns, 0));
                let id = format!("{} + {}", other.ids[0], 100_000 * (depth + 1));
                format!(" UNION ALL SELECT {id}, {} FROM {}", list(items), other.sql)
            }
            _ => String::new(),
        };
        let id = if grouped {
            format!("coalesce({}, 99)", key.sql)
        } else {
            source.ids[0].clone()
        };
        let clauses = format!("FROM {}{}{tail}", source.sql, self.filter(&source, 1));
        (
            format!("SELECT {id} AS id, {} {clauses}", list(named)),
            columns,
        )
    }

    pub fn simple_source(&mut self, depth: usize) -> Source {
        match self.below(25) {
            0..5 if depth > 0 => {
                self.uses("derived table");
                let (query, columns) = self.table_query(depth - 1);
                self.aliased(&format!("({query})"), &columns)
            }
            5 => {
                let other = Column {
                    sql: "v".to_owned(),
                    domain: self.any_domain(),
                };
                let rows = (0..=self.below(5)).map(|row| {
                    let values = [domain("small"), other.domain]
                        .map(|domain| self.expression(domain, &[], 0));
                    format!("({}, {})", row * 20, list(values))
                });
                let rows = list(rows);
                let relation = format!(
                    "(SELECT * FROM ({} {rows}) listed (id, k, v))",
                    self.uses("VALUES")
                );
                self.aliased(&relation, &[small("k"), other])
            }
            _ => self.table_source(),
        }
    }

    pub fn source(&mut self) -> Source {
        self.source_within(2)
    }

    pub fn source_within(&mut self, depth: usize) -> Source {
        let mut source = self.simple_source(depth);
        let outermost = depth == 2;
        for joined in 0..self.pick(&[0, 0, 0, 0, 0, 1, 1, 1, 2, 3]).min(depth + 1) {
            source = match self.below(12) {
                0 if outermost => self.lateral(source),
                1 if outermost => self.set_returning(source),
                2 if outermost => {
                    self.uses("nested join");
                    let [first, second] = [(); 2].map(|()| self.simple_source(1));
                    let mut right = self.join(first, second, false);
                    right.sql = format!("({})", right.sql);
                    self.join(source, right, false)
                }
                _ => {
                    let right = self.simple_source(depth);
                    self.join(source, right, outermost && joined == 0)
                }
            };
        }
        source
    }

    /// Only the `first` join of a query may multiply the rows by much.
    pub fn join(&mut self, left: Source, right: Source, first: bool) -> Source {
        let both = [&left.columns[..], &right.columns].concat();
        let (left_id, right_id) = (self.pick(&left.ids), self.pick(&right.ids));
        if first && self.chance(6) {
            let sample = format!("(SELECT * FROM {} ORDER BY id LIMIT 3)", right.sql);
            let alias = right_id.trim_end_matches(".id");
            let sql = format!("{} {sample} {alias}", self.uses("CROSS JOIN"));
            return left.extended(&sql, right);
        }
        let kind = self.uses_one_of("JOIN; JOIN; LEFT JOIN; LEFT JOIN; RIGHT JOIN; FULL JOIN");
        let mut condition = match self.below(12) {
            0 if first => {
                let sql = format!("{kind} {} {} (id)", right.sql, self.uses("USING"));
                return left.extended(&sql, right);
            }
            1..6 if first => self.equality(&left.columns, &right.columns),
            // PostgreSQL has no FULL JOIN without an equality.
            6 if first && kind != "FULL JOIN" => {
                format!("{left_id} BETWEEN {right_id} - 1 AND {right_id} + 1")
            }
            7 | 8 => format!(
                "{} = {right_id}",
                self.column_of(domain("small"), &left.columns).unwrap()
            ),
            9 => format!("{left_id} = {right_id}"),
            _ => format!("{left_id} % 97 = {right_id} % 97"),
        };
        if self.chance(50) {
            let depth = if first && self.chance(15) { 2 } else { 1 };
            condition += &format!(" AND {}", self.condition(&both, depth));
        }
        left.extended(&format!("{kind} {} ON {condition}", right.sql), right)
    }

    fn lateral(&mut self, left: Source) -> Source {
        let (clauses, inner, ids) = self.inner_query(&left.columns, 2);
        let (item, query) = if self.chance(50) {
            let argument = self.column_of(domain("small"), &inner).unwrap();
            let sql = self
                .one_of("count(*); sum(@); coalesce(sum(@), 0)")
                .replace('@', &argument);
            let item = Column {
                sql,
                domain: domain("int8"),
            };
            let query = format!("SELECT 1 AS id, {} AS c {clauses}", item.sql);
            (item, query)
        } else {
            let item = self.any_expression(&inner, 1);
            let id = format!("row_number() OVER (ORDER BY {ids}) AS id");
            let query = format!(
                "SELECT {id}, {} AS c {clauses} ORDER BY 1 LIMIT 2",
                item.sql
            );
            (item, query)
        };
        let relation = format!("{} ({query})", self.uses("LATERAL"));
        let right = self.aliased(
            &relation,
            &[Column {
                sql: "c".to_owned(),
                ..item
            }],
        );
        left.extended(
            &format!("{} {} ON true", self.one_of("JOIN; LEFT JOIN"), right.sql),
            right,
        )
    }

    fn set_returning(&mut self, left: Source) -> Source {
        let (construct, name, template) = self.pick(&[
            (
                "generate_series",
                "small",
                "generate_series(1, {small} % 4)",
            ),
            (
                "generate_series",
                "moment",
                "generate_series({moment}, {1} + interval '2 days', '1 day')",
            ),
            ("unnest", "small", "unnest({ints})"),
            ("unnest", "text", "unnest({texts})"),
        ]);
        self.uses(construct);
        let call = self.fill(template, domain(name), &left.columns, 0) + " WITH ORDINALITY";
        let right = self.aliased(
            &call,
            &[Column {
                sql: "c".to_owned(),
                domain: domain(name),
            }],
        );
        left.extended(
            &format!(
                "{} {} (c, id) ON true",
                self.one_of("JOIN; LEFT JOIN"),
                right.sql
            ),
            right,
        )
    }

    fn filter(&mut self, source: &Source, depth: usize) -> String {
        let id = self.pick(&source.ids);
        match self.below(10) {
            0..3 => String::new(),
            3 => format!(
                " WHERE {id} {} {}",
                self.one_of("=; <; <=; >; >="),
                self.some_id()
            ),
            _ => format!(" WHERE {}", self.condition(&source.columns, depth)),
        }
    }

    /// The FROM and WHERE clauses. Subqueries nest deeper where there are few rows.
    pub fn clauses(&mut self, source: &Source) -> String {
        if source.ids.len() == 1 && self.chance(8) {
            self.uses("comma join");
            let other = self.table_source();
            let equality = self.equality(&source.columns, &other.columns);
            let condition = self.condition(&[&source.columns[..], &other.columns].concat(), 2);
            // At most one row of it matches, so the ids still tell the rows apart.
            let link = format!("{} = {} + {}", other.ids[0], source.ids[0], self.below(3));
            return format!(
                "FROM {}, {} WHERE {link} AND ({equality} OR {condition})",
                source.sql, other.sql
            );
        }
        let depth = if source.ids.len() == 1 && self.chance(20) {
            3
        } else {
            2
        };
        format!("FROM {}{}", source.sql, self.filter(source, depth))
    }
}
