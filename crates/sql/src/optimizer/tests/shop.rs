//! A catalog with statistics and no rows.

use std::collections::BTreeMap;
use std::sync::Arc;

use albireo_schema::{
    Catalog, Column, ColumnStatistics, Database, Index, IndexKey, IndexRole, Namespace, Relation,
    Role, ShardBy, ShardMethod, Table, TableOptions, TableStatistics,
};
use albireo_types::{ColumnId, DataspaceId, Oid, StorageId, Type, Value};

use crate::optimizer::Statistics;

pub struct Shop {
    pub catalog: Catalog,
    statistics: BTreeMap<Oid, Arc<TableStatistics>>,
}

impl Shop {
    pub fn new() -> Self {
        let mut catalog = Catalog::new(Database {
            oid: 5,
            name: "shop".into(),
            owner: Role::SUPERUSER,
            dataspace: DataspaceId(1),
        });
        catalog.put_namespace(Namespace {
            oid: Namespace::PUBLIC,
            name: "public".into(),
            owner: Role::SUPERUSER,
        });
        let mut shop = Self {
            catalog,
            statistics: BTreeMap::new(),
        };
        shop.add("regions", 25, &[("id", 25), ("name", 25)], &[&[0]]);
        shop.add(
            "customers",
            150_000,
            &[
                ("id", 150_000),
                ("region", 25),
                ("name", 150_000),
                ("referrer", 1_000),
            ],
            &[&[0], &[2]],
        );
        shop.add(
            "products",
            200_000,
            &[("id", 200_000), ("brand", 1_000), ("name", 200_000)],
            &[&[0]],
        );
        shop.add(
            "orders",
            1_500_000,
            &[
                ("id", 1_500_000),
                ("customer", 100_000),
                ("day", 2_400),
                ("total", 500_000),
            ],
            &[&[0], &[1, 2]],
        );
        shop.add(
            "items",
            6_000_000,
            &[
                ("order_id", 1_500_000),
                ("line", 7),
                ("product", 200_000),
                ("amount", 50),
            ],
            &[&[0, 1]],
        );
        for (name, column) in [("hashed", 0), ("by_line", 1), ("by_product", 2)] {
            let columns = [("order_id", 1_500_000), ("line", 7), ("product", 200_000)];
            let indexes: &[&[u16]] = if column == 0 {
                &[&[0, 1], &[2]]
            } else {
                &[&[0, 1]]
            };
            shop.add(name, 6_000_000, &columns, indexes);
            shop.hash(name, ColumnId(column));
        }
        shop
    }

    fn hash(&mut self, name: &str, column: ColumnId) {
        let mut table = Table::clone(
            self.catalog
                .tables()
                .find(|table| table.name == name)
                .unwrap(),
        );
        table.options.shard_by = Some(ShardBy {
            columns: vec![column],
            method: ShardMethod::Hash { shards: 8 },
        });
        self.catalog.put_relation(Relation::Table(Arc::new(table)));
    }

    /// Each column has this many values, evenly spread. `name` is text, the others are integers from zero,
    /// and only `referrer` can be null. The first index is the primary key.
    fn add(&mut self, name: &str, rows: u32, columns: &[(&str, i64)], indexes: &[&[u16]]) {
        let oid = 20_000 + 10 * self.statistics.len() as Oid;
        let mut statistics = TableStatistics {
            rows: rows.into(),
            columns: BTreeMap::new(),
        };
        let columns = (0..)
            .map(ColumnId)
            .zip(columns)
            .map(|(id, (name, distinct))| {
                let bounds = (0..=100).map(|bucket| (distinct - 1) * bucket / 100);
                let is_text = *name == "name";
                let value = |number| {
                    if is_text {
                        Value::text(format!("n{number:06}"))
                    } else {
                        Value::Int(number)
                    }
                };
                let histogram = bounds.map(value).collect();
                let distinct = *distinct as f64;
                statistics.columns.insert(
                    id,
                    ColumnStatistics {
                        distinct,
                        histogram,
                        ..ColumnStatistics::default()
                    },
                );
                Column {
                    id,
                    name: name.to_string(),
                    ty: if is_text { Type::TEXT } else { Type::INT4 },
                    not_null: *name != "referrer",
                    default: None,
                    missing: Value::Null,
                }
            });
        let columns: Vec<_> = columns.collect();
        let indexes = (0..).zip(indexes).map(|(number, keys)| Index {
            oid: oid + 1 + number,
            name: format!("{name}_{number}"),
            storage: StorageId((oid + number).into()),
            keys: keys
                .iter()
                .map(|key| IndexKey::ascending(ColumnId(*key)))
                .collect(),
            role: if number == 0 {
                IndexRole::PrimaryKey
            } else {
                IndexRole::Plain
            },
            nulls_distinct: true,
            global: false,
        });
        self.catalog.put_relation(Relation::Table(Arc::new(Table {
            oid,
            namespace: Namespace::PUBLIC,
            name: name.into(),
            owner: Role::SUPERUSER,
            version: 1,
            dataspace: DataspaceId(1),
            storage: StorageId(oid.into()),
            width: columns.len() as u16,
            columns,
            indexes: indexes.collect(),
            checks: Vec::new(),
            options: TableOptions::default(),
        })));
        self.statistics.insert(oid, Arc::new(statistics));
    }
}

impl Statistics for Shop {
    fn table(&self, table: &Table) -> Option<Arc<TableStatistics>> {
        self.statistics.get(&table.oid).cloned()
    }

    fn rows(&self, table: &Table) -> f64 {
        self.statistics[&table.oid].rows
    }
}
