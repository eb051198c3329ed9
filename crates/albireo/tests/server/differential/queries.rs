//! Random queries that have one right answer.
//!
//! A query that sorts does so by all its columns, or by its rows' ids. Where a server may keep any of
//! several equal values, as under GROUP BY, the column is marked loose and no further expression reads
//! it.

use super::answer::Statement;
use super::domains::{AGGREGATES, CHOOSING_AGGREGATES, Domain, RISKY, SORTING_AGGREGATES, domain};
use super::generator::{Column, DIRECTIONS, Generator, list};
use super::sources::Source;

/// Each must occur in a query that gives rows.
pub const CONSTRUCTS: &str = "\
    JOIN; LEFT JOIN; RIGHT JOIN; FULL JOIN; CROSS JOIN; USING; LATERAL; view; derived table; WITH; \
    WITH RECURSIVE; EXISTS; NOT EXISTS; IN; NOT IN; ANY; ALL; scalar subquery; correlated subquery; \
    UNION; UNION ALL; INTERSECT; INTERSECT ALL; EXCEPT; EXCEPT ALL; DISTINCT; DISTINCT ON; GROUP BY; \
    HAVING; FILTER; ROLLUP; CUBE; GROUPING SETS; ranking; ROWS; RANGE; GROUPS; EXCLUDE; ORDER BY; \
    LIMIT; WITH TIES; VALUES; comma join; nested join; generate_series; unnest; risky";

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
        let Select { mut sql, columns } = match self.below(23) {
            0..5 => self.projection(),
            5..10 => self.aggregation(),
            10 | 11 => self.grouping_sets(),
            12..15 => self.windows(),
            15 => self.set_operation(),
            16 => self.distinct_on(),
            17 => self.common_table(),
            18 | 19 => return self.top_rows(),
            20 => self.windows_over_groups(),
            _ => return self.risky(),
        };
        // Before release 18, PostgreSQL may skip sorting by a column that WHERE fixes, even though
        // grouping sets make it null in some rows.
        let ordered = self.chance(35) && !sql.contains("grouping(");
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

    fn projection(&mut self) -> Select {
        let source = self.source();
        self.projection_of(&source)
    }

    fn projection_of(&mut self, source: &Source) -> Select {
        let depth = if source.ids.len() == 1 { 3 } else { 2 };
        let mut items = self.several(4, |generator| {
            generator.any_expression(&source.columns, depth)
        });
        if self.chance(15) {
            let sql = format!("({})", self.condition(&source.columns, 2));
            items.push(Column {
                sql,
                domain: domain("bool"),
            });
        }
        if self.chance(5) {
            let template = self.one_of("unnest({ints}); generate_series({small} % 3, 2)");
            let domain = domain("small");
            items.push(Column {
                sql: self.fill(template, domain, &source.columns, 0),
                domain,
            });
        }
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

    /// Sorts by what an index may give, and by columns that it does not return.
    fn top_rows(&mut self) -> Statement {
        let source = self.source();
        let items = list(self.some_of(&source.columns, 3));
        let select = format!("SELECT {items} {}", self.clauses(&source));
        let direction = self.one_of(DIRECTIONS);
        let key = format!("{} {direction}", self.pick(&source.columns).sql);
        let count = self.below(12);
        if self.chance(20) {
            let limit = format!("FETCH FIRST {count} ROWS {}", self.uses("WITH TIES"));
            return Statement::new(format!(
                "{select} ORDER BY {key}, {} % 3 {limit}",
                source.ids[0]
            ));
        }
        let ids = source.ids.iter().map(|id| format!("{id} {direction}"));
        let keys = list(self.chance(70).then_some(key).into_iter().chain(ids));
        Statement {
            ordered: true,
            ..Statement::new(format!("{select} ORDER BY {keys} LIMIT {count}"))
        }
    }

    fn windows_over_groups(&mut self) -> Select {
        let source = self.source();
        let key = self.column_of(domain("small"), &source.columns).unwrap();
        let groups = Source {
            sql: String::new(),
            columns: self.several(3, |generator| generator.aggregate(&source.columns, 0)),
            ids: vec![key.clone()],
        };
        let items = [self.window_call(&groups), groups.columns[0].clone()];
        Select {
            sql: format!(
                "SELECT {} {} GROUP BY {key}",
                list(&items),
                self.clauses(&source)
            ),
            columns: outputs(&items, false),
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

    pub fn aggregate(&mut self, scope: &[Column], depth: usize) -> Column {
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
            self.simple_source(2)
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

    fn set_operation(&mut self) -> Select {
        let domains = self.several(2, |generator| generator.any_domain());
        let side = |generator: &mut Self| {
            let source = generator.simple_source(2);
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
            let (query, columns) = self.table_query(1);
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
