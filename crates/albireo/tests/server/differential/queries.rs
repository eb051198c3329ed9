//! Random queries that have one right answer.
//!
//! A query that sorts does so by all its columns, and a window whose result depends on the order of
//! peers sorts by the rows' ids too. Where a server may keep any of several equal values, as under
//! GROUP BY, the column is marked loose and no further expression reads it.

use super::answer::Statement;
use super::domains::{AGGREGATES, CHOOSING_AGGREGATES, Domain, RISKY, SORTING_AGGREGATES, domain};
use super::generator::{Column, Generator, list};

/// Each must occur in a query that gives rows.
pub const CONSTRUCTS: &str = "\
    JOIN; LEFT JOIN; RIGHT JOIN; FULL JOIN; CROSS JOIN; USING; LATERAL; view; derived table; WITH; \
    WITH RECURSIVE; EXISTS; NOT EXISTS; IN; NOT IN; ANY; ALL; scalar subquery; correlated subquery; \
    UNION; UNION ALL; INTERSECT; INTERSECT ALL; EXCEPT; EXCEPT ALL; DISTINCT; DISTINCT ON; GROUP BY; \
    HAVING; FILTER; ROLLUP; CUBE; GROUPING SETS; ranking; ROWS; RANGE; GROUPS; EXCLUDE; ORDER BY; \
    LIMIT; generate_series; unnest; risky";

const DIRECTIONS: &str = "; ; DESC; NULLS FIRST; DESC NULLS LAST";

/// A FROM clause.
struct Source {
    sql: String,
    columns: Vec<Column>,
    /// Together they tell its rows apart.
    ids: Vec<String>,
}

/// A query without ORDER BY and LIMIT.
struct Select {
    sql: String,
    columns: Vec<Output>,
}

#[derive(Clone, Copy)]
struct Output {
    /// Whether it has equal values that are written differently.
    ambiguous: bool,
    /// Whether the query chooses among those.
    loose: bool,
}

impl Output {
    fn of(domain: &Domain, chosen: bool) -> Self {
        Self {
            ambiguous: domain.loose,
            loose: domain.loose && chosen,
        }
    }
}

fn outputs(columns: &[Column], chosen: bool) -> Vec<Output> {
    columns
        .iter()
        .map(|column| Output::of(column.domain, chosen))
        .collect()
}

impl Generator {
    pub fn query(&mut self) -> Statement {
        let Select { mut sql, columns } = match self.below(20) {
            0..5 => self.projection(),
            5..10 => self.aggregation(),
            10 | 11 => self.grouping_sets(),
            12..15 => self.windows(),
            15 => self.set_operation(),
            16 => self.distinct_on(),
            17 => self.common_table(),
            _ => return self.risky(),
        };
        let ordered = self.chance(35);
        if ordered {
            let keys = (1..=columns.len()).map(|key| format!("{key} {}", self.one_of(DIRECTIONS)));
            sql += &format!(" ORDER BY {}", list(keys));
            self.uses("ORDER BY");
            if self.chance(60) {
                sql += &format!(
                    " {} {} OFFSET {}",
                    self.uses("LIMIT"),
                    self.below(20),
                    self.below(3)
                );
            }
        }
        let loose = |column: &Output| column.loose || ordered && column.ambiguous;
        Statement {
            sql,
            ordered,
            loose_columns: columns.iter().map(loose).collect(),
        }
    }

    fn table_source(&mut self) -> Source {
        let table = if self.chance(10) {
            self.uses("view");
            self.pick(&self.schema.views.clone())
        } else {
            self.pick(&self.schema.tables.clone())
        };
        let alias = self.fresh_name("r");
        Source {
            sql: format!("{} {alias}", table.name),
            columns: table.columns_as(&alias),
            ids: vec![format!("{alias}.id")],
        }
    }

    /// A query that can stand for a table, and the names of its columns after `id`.
    fn table_query(&mut self) -> (String, Vec<Column>) {
        let source = self.table_source();
        let filter = self.filter(&source, 1);
        let small = self.column_of(domain("small"), &source.columns).unwrap();
        let (id, mut items, tail) = if self.chance(40) {
            let item = |generator: &mut Self| generator.aggregate(&source.columns, 0);
            (
                small.clone(),
                self.several(3, item),
                format!(" GROUP BY {small}"),
            )
        } else {
            let items = self.several(4, |generator| generator.any_expression(&source.columns, 1));
            let tail = if self.chance(30) {
                " ORDER BY 1 LIMIT 15"
            } else {
                ""
            };
            (source.ids[0].clone(), items, tail.to_owned())
        };
        items.push(Column {
            sql: small,
            domain: domain("small"),
        });
        let names = (0..items.len()).map(|position| Column {
            sql: format!("c{position}"),
            ..items[position]
        });
        let names: Vec<Column> = names.collect();
        let named = std::iter::zip(&items, &names)
            .map(|(item, name)| format!("{} AS {}", item.sql, name.sql));
        (
            format!(
                "SELECT {id} AS id, {} FROM {}{filter}{tail}",
                list(named),
                source.sql
            ),
            names,
        )
    }

    fn aliased(&mut self, relation: &str, columns: &[Column]) -> Source {
        let alias = self.fresh_name("d");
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

    fn simple_source(&mut self) -> Source {
        if !self.chance(15) {
            return self.table_source();
        }
        self.uses("derived table");
        let (query, columns) = self.table_query();
        self.aliased(&format!("({query})"), &columns)
    }

    fn source(&mut self) -> Source {
        let mut source = self.simple_source();
        for joined in 0..self.pick(&[0, 0, 0, 0, 1, 1, 1, 2]) {
            source = match self.below(10) {
                0 => self.lateral(source),
                1 => self.set_returning(source),
                _ => {
                    let right = self.simple_source();
                    self.join(source, right, joined == 0)
                }
            };
        }
        source
    }

    /// Only the first join of a query may multiply the rows by much.
    fn join(&mut self, left: Source, right: Source, first: bool) -> Source {
        let both = [&left.columns[..], &right.columns].concat();
        let (left_id, right_id) = (self.pick(&left.ids), &right.ids[0]);
        if first && self.chance(6) {
            let sample = format!("(SELECT * FROM {} ORDER BY id LIMIT 3)", right.sql);
            let alias = right_id.trim_end_matches(".id");
            let sql = format!("{} {sample} {alias}", self.uses("CROSS JOIN"));
            return left.extended(&sql, right);
        }
        let kind = self.uses_one_of("JOIN; JOIN; LEFT JOIN; LEFT JOIN; RIGHT JOIN; FULL JOIN");
        let mut condition = match self.below(10) {
            0 if first => {
                return left.extended(
                    &format!("{kind} {} {} (id)", right.sql, self.uses("USING")),
                    right,
                );
            }
            1..6 if first => self.equality(&left.columns, &right.columns),
            // PostgreSQL has no FULL JOIN without an equality.
            6 if kind != "FULL JOIN" => {
                format!("{left_id} BETWEEN {right_id} - 1 AND {right_id} + 1")
            }
            _ => format!("{left_id} % 97 = {right_id} % 97"),
        };
        if self.chance(50) {
            condition += &format!(" AND {}", self.condition(&both, 1));
        }
        left.extended(&format!("{kind} {} ON {condition}", right.sql), right)
    }

    fn lateral(&mut self, left: Source) -> Source {
        let (clauses, inner, alias) = self.inner_query(&left.columns, 2);
        let item = self.any_expression(&inner, 1);
        let query = format!(
            "SELECT {alias}.id, {} AS c {clauses} ORDER BY 1 LIMIT 2",
            item.sql
        );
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
    fn clauses(&mut self, source: &Source) -> String {
        let depth = if source.ids.len() == 1 && self.chance(20) {
            3
        } else {
            2
        };
        format!("FROM {}{}", source.sql, self.filter(source, depth))
    }

    fn projection(&mut self) -> Select {
        let source = self.source();
        self.projection_of(&source)
    }

    fn projection_of(&mut self, source: &Source) -> Select {
        let depth = if source.ids.len() == 1 { 3 } else { 2 };
        let items = self.several(4, |generator| {
            generator.any_expression(&source.columns, depth)
        });
        let distinct = self.chance(15);
        let keyword = if distinct {
            self.uses("DISTINCT")
        } else {
            "ALL"
        };
        Select {
            sql: format!("SELECT {keyword} {} {}", list(&items), self.clauses(source)),
            columns: outputs(&items, distinct),
        }
    }

    fn distinct_on(&mut self) -> Select {
        let source = self.source();
        let key = self.pick(&source.columns).sql;
        let items = self.some_of(&source.columns, 3);
        let (keyword, clauses) = (self.uses("DISTINCT ON"), self.clauses(&source));
        let order = format!("ORDER BY {key}, {}", list(&source.ids));
        Select {
            sql: format!(
                "SELECT * FROM (SELECT {keyword} ({key}) {} {clauses} {order}) kept",
                list(&items)
            ),
            columns: outputs(&items, false),
        }
    }

    fn aggregate(&mut self, scope: &[Column], depth: usize) -> Column {
        let (name, templates) = self.pick(AGGREGATES);
        let template = self.one_of(templates);
        let mut sql = self.fill(template, domain(name), scope, depth);
        if self.chance(20) {
            sql += &format!(
                " {} (WHERE {})",
                self.uses("FILTER"),
                self.condition(scope, 1)
            );
        }
        Column {
            sql,
            domain: domain(name),
        }
    }

    fn aggregates(&mut self, scope: &[Column]) -> (Vec<String>, Vec<Output>) {
        let one = |generator: &mut Self| {
            let (templates, chosen) = match generator.below(6) {
                0 => (CHOOSING_AGGREGATES, true),
                1 => (SORTING_AGGREGATES, false),
                _ => {
                    let call = generator.aggregate(scope, 1);
                    return (call.sql, Output::of(call.domain, false));
                }
            };
            let (template, domain) = (generator.one_of(templates), domain("numeric"));
            (
                generator.fill(template, domain, scope, 1),
                Output::of(domain, chosen),
            )
        };
        self.several(4, one).into_iter().unzip()
    }

    fn aggregation(&mut self) -> Select {
        let source = self.source();
        let (calls, results) = self.aggregates(&source.columns);
        let mut clauses = self.clauses(&source);
        let mut keys = Vec::new();
        if self.chance(75) {
            keys = self.several(2, |generator| generator.any_expression(&source.columns, 1));
            let positions = (1..=keys.len()).map(|position| position.to_string());
            clauses += &format!(" {} {}", self.uses("GROUP BY"), list(positions));
        }
        if self.chance(20) {
            let template =
                self.one_of("count(*) > 2; sum({small}) >= 3; min({text}) <> max({text})");
            let condition = self.fill(template, domain("bool"), &source.columns, 1);
            clauses += &format!(" {} {condition}", self.uses("HAVING"));
        }
        let items = keys.iter().map(|key| &key.sql).chain(&calls);
        Select {
            sql: format!("SELECT {} {clauses}", list(items)),
            columns: [outputs(&keys, true), results].concat(),
        }
    }

    fn grouping_sets(&mut self) -> Select {
        let source = self.source();
        let keys = self.some_of(&source.columns, 3);
        let all = list(&keys);
        let sets = match self.uses_one_of("ROLLUP; CUBE; GROUPING SETS") {
            "GROUPING SETS" => format!("GROUPING SETS (({all}), ({}), ())", self.pick(&keys).sql),
            keyword => format!("{keyword} ({all})"),
        };
        let (calls, results) = self.aggregates(&source.columns);
        let clauses = self.clauses(&source);
        Select {
            sql: format!(
                "SELECT {all}, {}, grouping({all}) {clauses} GROUP BY {sets}",
                list(calls)
            ),
            columns: [
                outputs(&keys, true),
                results,
                vec![Output::of(domain("int4"), false)],
            ]
            .concat(),
        }
    }

    fn windows(&mut self) -> Select {
        let source = if self.chance(75) {
            self.simple_source()
        } else {
            self.source()
        };
        let mut items = self.several(3, |generator| generator.window_call(&source));
        items.push(Column {
            sql: source.ids[0].clone(),
            domain: domain("int4"),
        });
        Select {
            sql: format!("SELECT {} {}", list(&items), self.clauses(&source)),
            columns: outputs(&items, false),
        }
    }

    fn window_call(&mut self, source: &Source) -> Column {
        let scope = &source.columns;
        let partition = match self.chance(60) {
            true => format!("PARTITION BY {} ", self.pick(scope).sql),
            false => String::new(),
        };
        let key = self.pick(scope);
        let by_key = format!("ORDER BY {} {}", key.sql, self.one_of(DIRECTIONS));
        let by_row = format!("{by_key}, {}", list(&source.ids));
        let filled = |generator: &mut Self, templates, domain| {
            let template = generator.one_of(templates);
            Column {
                sql: generator.fill(template, domain, scope, 1),
                domain,
            }
        };
        let (call, window) = match self.below(10) {
            0 => {
                self.uses("ranking");
                (
                    filled(
                        self,
                        "rank(); dense_rank(); percent_rank(); cume_dist()",
                        domain("int8"),
                    ),
                    by_key,
                )
            }
            1 => (
                filled(self, "row_number(); ntile(3)", domain("int8")),
                by_row,
            ),
            2 => (
                filled(self, "lag({T}); lead({T}, 2); lag({T}, 1, {T})", key.domain),
                by_row,
            ),
            3 => {
                let call = filled(
                    self,
                    "first_value({T}); last_value({T}); nth_value({T}, 2)",
                    key.domain,
                );
                (call, format!("{by_row} {}", self.frame("ROWS", "1; 2")))
            }
            4 => (
                self.aggregate(scope, 1),
                self.pick(&[String::new(), by_key]),
            ),
            5 | 6 => (
                self.aggregate(scope, 1),
                format!("{by_row} {}", self.frame("ROWS", "0; 1; 3")),
            ),
            _ => {
                let frame = match key.domain.name {
                    "small" | "int8" | "float" | "money" | "numeric" => {
                        self.frame("RANGE", "0; 1; 5")
                    }
                    "day" | "moment" | "timestamptz" | "interval" => {
                        self.frame("RANGE", "interval '1 day'; interval '2 months'")
                    }
                    _ => self.frame("GROUPS", "0; 1; 2"),
                };
                (self.aggregate(scope, 1), format!("{by_key} {frame}"))
            }
        };
        Column {
            sql: format!("{} OVER ({partition}{window})", call.sql),
            ..call
        }
    }

    fn frame(&mut self, units: &'static str, offsets: &'static str) -> String {
        const BOUNDS: [&str; 5] = [
            "UNBOUNDED PRECEDING",
            "@ PRECEDING",
            "CURRENT ROW",
            "@ FOLLOWING",
            "UNBOUNDED FOLLOWING",
        ];
        let first = self.below(4);
        let last = first.max(1 + self.below(4));
        let [start, end] =
            [first, last].map(|bound| BOUNDS[bound].replace('@', self.one_of(offsets)));
        let mut frame = format!("{} BETWEEN {start} AND {end}", self.uses(units));
        if self.chance(15) {
            frame += &format!(
                " {} {}",
                self.uses("EXCLUDE"),
                self.one_of("CURRENT ROW; GROUP; TIES")
            );
        }
        frame
    }

    fn set_operation(&mut self) -> Select {
        let domains = self.several(2, |generator| generator.any_domain());
        let side = |generator: &mut Self| {
            let source = generator.simple_source();
            let items = domains
                .iter()
                .map(|domain| generator.expression(domain, &source.columns, 1));
            format!("SELECT {} {}", list(items), generator.clauses(&source))
        };
        let mut sql = side(self);
        for _ in 0..=self.below(2) {
            let operator =
                self.uses_one_of("UNION; UNION ALL; INTERSECT; INTERSECT ALL; EXCEPT; EXCEPT ALL");
            sql = format!("{sql} {operator} {}", side(self));
        }
        Select {
            sql,
            columns: domains
                .iter()
                .map(|domain| Output::of(domain, true))
                .collect(),
        }
    }

    fn common_table(&mut self) -> Select {
        let name = self.fresh_name("w");
        let (definition, source) = if self.chance(40) {
            let table = self.table_source();
            let [from, to] =
                [(); 2].map(|()| self.column_of(domain("small"), &table.columns).unwrap());
            let seed = format!("SELECT 0, {}", self.below(4));
            let step = format!(
                "SELECT {name}.id + 1, {to} FROM {name} JOIN {} ON {from} = {name}.c",
                table.sql
            );
            let union = self.one_of("UNION; UNION ALL");
            let definition = format!(
                "{} {name} (id, c) AS ({seed} {union} {step} WHERE {name}.id < 2)",
                self.uses("WITH RECURSIVE"),
            );
            (
                definition,
                self.aliased(
                    &name,
                    &[Column {
                        sql: "c".to_owned(),
                        domain: domain("small"),
                    }],
                ),
            )
        } else {
            let (query, columns) = self.table_query();
            let hint = self.one_of("; ; MATERIALIZED; NOT MATERIALIZED");
            let mut source = self.aliased(&name, &columns);
            if self.chance(60) {
                let again = self.aliased(&name, &columns);
                source = self.join(source, again, true);
            }
            (
                format!("{} {name} AS {hint} ({query})", self.uses("WITH")),
                source,
            )
        };
        let body = self.projection_of(&source);
        Select {
            sql: format!("{definition} {}", body.sql),
            ..body
        }
    }

    /// Every plan evaluates the expression for exactly the rows that pass the filter.
    fn risky(&mut self) -> Statement {
        self.uses("risky");
        let table = self.schema.tables[0].clone();
        let scope = table.columns_as("r");
        let (name, templates) = self.pick(RISKY);
        let column = self.column_of(domain(name), &scope).unwrap();
        let template = self.one_of(templates).replace('@', &column);
        let mut item = self.fill(&template, domain(name), &scope, 0);
        if self.chance(30) {
            item = format!("CASE WHEN {} THEN {item} END", self.condition(&scope, 1));
        }
        let filter = match self.below(3) {
            0 => self.condition(&scope, 1),
            1 => format!("{column} = {}", self.value(domain(name), 0)),
            _ => format!("r.id % 40 = {}", self.below(40)),
        };
        Statement::new(format!(
            "SELECT r.id, {item} FROM {} r WHERE {filter}",
            table.name
        ))
    }
}

impl Source {
    fn extended(mut self, join: &str, right: Source) -> Self {
        self.sql = format!("{} {join}", self.sql);
        self.columns.extend(right.columns);
        self.ids.extend(right.ids);
        self
    }
}
